#include "bootstrap/rendezvous/server.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/socket.h"
#include "base/tls.h"
#include "bootstrap/rendezvous/arrivals.h"
#include "bootstrap/rendezvous/runs.h"

enum {
    SPARE_STRANGERS = 256, /* beyond the job's size; past that, the oldest is dropped */
    EVENTS_AT_ONCE = 64,
};

static const double linger_seconds = 2.5;
static const double keyless_seconds = 1.0; /* of silence, where a client with a key speaks first */
static const double updates_per_second = 5000; /* WAITING messages, to all ranks together */

enum phase { GATHERING, DELIVERING, FAILED };
enum list { STRANGERS, RANKS, CLOSED, LISTS };

struct connection {
    TAILQ_ENTRY(connection) link;
    enum list list;
    int fd;
    int rank;        /* LP_NO_RANK unless it counts as present */
    bool is_foreign; /* of another size or version than rank 0 */
    bool is_stale;   /* it has yet to be sent the latest WAITING */
    bool is_ending;  /* its last message is posted */
    bool is_keyless; /* it has been sent KEY_NEEDED, so it can never count */
    double accepted_at;
    struct lp_rendezvous_reader reader;
    struct lp_rendezvous_writer writer;
};

/* Who need not be told of a failure any more. */
struct told {
    bool ranks[LPCOLL_MAX_RANKS];
    int size; /* the largest that any has given */
    uint64_t senders[LPCOLL_MAX_RANKS];
    int sender_count;
};

struct lp_server {
    enum phase phase;
    struct lp_listeners listeners;
    const struct lp_key *key;
    char refusal[32 + LP_ADDRESS_TEXT_BYTES];
    int epoll; /* an event's data is a connection, or NULL for the listeners */
    TAILQ_HEAD(, connection) lists[LISTS]; /* oldest first */
    int counts[LISTS];
    char *all;
    size_t bytes; /* of each rank */
    struct lp_arrivals arrivals;
    struct lp_rendezvous_header waiting;
    bool has_news;
    double next_update;
    char *result;
    size_t result_bytes;
    bool progressed;
    struct lp_error error;
    double linger_until;
    struct told told;
};

/* ---- Connections ---- */

static void move(struct lp_server *server, struct connection *connection, enum list list)
{
    TAILQ_REMOVE(&server->lists[connection->list], connection, link);
    server->counts[connection->list]--;
    connection->list = list;
    TAILQ_INSERT_TAIL(&server->lists[list], connection, link);
    server->counts[list]++;
}

/* The struct is freed later, since an event may still point to it. */
static void drop(struct lp_server *server, struct connection *connection)
{
    if (server->phase == GATHERING && connection->rank != LP_NO_RANK) {
        lp_arrivals_remove(&server->arrivals, connection->rank);
        server->has_news = true;
    }
    epoll_ctl(server->epoll, EPOLL_CTL_DEL, connection->fd, NULL);
    lp_socket_close(&connection->fd);
    move(server, connection, CLOSED);
}

static void drop_all(struct lp_server *server, enum list list)
{
    while (!TAILQ_EMPTY(&server->lists[list]))
        drop(server, TAILQ_FIRST(&server->lists[list]));
}

static void sweep(struct lp_server *server)
{
    struct connection *next = NULL;
    for (struct connection *each = TAILQ_FIRST(&server->lists[CLOSED]); each; each = next) {
        next = TAILQ_NEXT(each, link);
        free(each->reader.body);
        free(each);
    }
    TAILQ_INIT(&server->lists[CLOSED]);
    server->counts[CLOSED] = 0;
}

/* ---- Sending ---- */

/* Rank 0's own trouble is a peer's to the others. */
static struct lp_rendezvous_header failure_for(const struct lp_server *server,
                                               const struct connection *connection)
{
    struct lp_error error = server->error;
    if (error.code == LPCOLL_ERROR_ABORTED || error.code == LPCOLL_ERROR_SYSTEM) {
        error = (struct lp_error){LPCOLL_ERROR_PEER, 0, ""};
        snprintf(error.message, sizeof error.message, "rank 0 has left the rendezvous: %.900s",
                 server->error.message);
    } else if (error.code == LPCOLL_ERROR_MISMATCH && connection->is_foreign) {
        error.rank = 0;
    }
    return lp_rendezvous_failure(&error);
}

/* False if there is nothing to say. */
static bool post_next(struct lp_server *server, struct connection *connection)
{
    struct lp_rendezvous_writer *writer = &connection->writer;
    if (connection->list != RANKS || (server->phase == GATHERING && !connection->is_stale))
        return false;
    if (server->phase == GATHERING)
        lp_rendezvous_post(writer, server->waiting, (struct lp_bytes){0});
    else if (server->phase == DELIVERING)
        lp_rendezvous_post(writer, (struct lp_rendezvous_header){.kind = LP_RENDEZVOUS_RESULT},
                           (struct lp_bytes){server->result, server->result_bytes});
    else
        lp_rendezvous_post(writer, failure_for(server, connection), (struct lp_bytes){0});
    connection->is_stale = false;
    connection->is_ending = server->phase != GATHERING;
    return true;
}

static void send_to(struct lp_server *server, struct connection *connection)
{
    int status = 0;
    do {
        size_t unsent = connection->writer.unsent;
        status = lp_rendezvous_flush(connection->fd, &connection->writer);
        server->progressed |= server->phase == DELIVERING && connection->writer.unsent < unsent;
    } while (status == 0 && !connection->is_ending && post_next(server, connection));
    if (status == 0 ? connection->is_ending : status != EAGAIN)
        drop(server, connection);
}

static void send_to_ranks(struct lp_server *server)
{
    struct connection *next = NULL;
    for (struct connection *each = TAILQ_FIRST(&server->lists[RANKS]); each; each = next) {
        next = TAILQ_NEXT(each, link);
        each->is_stale = true;
        send_to(server, each);
    }
}

static int describe_missing(const struct lp_server *server, char *text, size_t bytes)
{
    size_t note_bytes = *server->refusal ? strlen(server->refusal) + strlen(" ()") : 0;
    int rank = lp_arrivals_describe_missing(&server->arrivals, text, bytes - note_bytes);
    if (note_bytes)
        snprintf(text + strlen(text), note_bytes + 1, " (%s)", server->refusal);
    return rank;
}

static void write_waiting(struct lp_server *server)
{
    struct lp_rendezvous_header *waiting = &server->waiting;
    *waiting = (struct lp_rendezvous_header){.kind = LP_RENDEZVOUS_WAITING};
    waiting->rank = describe_missing(server, waiting->text, sizeof waiting->text);
}

/* ---- Failing ---- */

static void note_told(struct told *told, int rank, int size, uint64_t sender)
{
    told->ranks[rank] = true;
    told->size = LP_MAX(told->size, size);
    if (told->sender_count < LPCOLL_MAX_RANKS)
        told->senders[told->sender_count++] = sender;
}

static bool was_told(const struct told *told, uint64_t sender)
{
    for (int i = 0; i < told->sender_count; i++) {
        if (told->senders[i] == sender)
            return true;
    }
    return false;
}

lpcoll_result lp_server_fail(struct lp_server *server)
{
    if (server->phase != FAILED) {
        server->phase = FAILED;
        server->error = *lp_error_last();
        server->linger_until = lp_running_time() + linger_seconds;
        const struct lp_arrivals *arrivals = &server->arrivals;
        for (int rank = 0; rank < arrivals->size; rank++) {
            const struct lp_arrival *arrival = &arrivals->by_rank[rank];
            if (arrival->is_present || arrival->lost_at > 0)
                note_told(&server->told, rank, arrivals->size, arrival->sender);
        }
        send_to_ranks(server);
    }
    return lp_error_raise(&server->error);
}

static bool is_lingering(const struct lp_server *server)
{
    bool has_untold = memchr(server->told.ranks, false, (size_t)server->told.size) != NULL;
    return (has_untold || server->counts[RANKS] > 0) && lp_running_time() < server->linger_until;
}

/* ---- Receiving ---- */

/* A rank may be back before the end of its last connection has been noticed. */
static void drop_predecessor(struct lp_server *server, const struct lp_rendezvous_header *join)
{
    if (join->rank >= server->arrivals.size || !server->arrivals.by_rank[join->rank].is_present)
        return;
    bool is_same = server->arrivals.by_rank[join->rank].sender == join->sender;
    struct connection *each = NULL;
    TAILQ_FOREACH (each, &server->lists[RANKS], link) {
        if (each->rank == join->rank && (is_same || lp_socket_has_hung_up(each->fd))) {
            drop(server, each);
            return;
        }
    }
}

/* False if the connection is to be dropped. */
static bool take_join(struct lp_server *server, struct connection *connection)
{
    const struct lp_rendezvous_header *join = &connection->reader.header;
    bool is_readable = join->version == LP_RENDEZVOUS_VERSION;
    if (!lp_arrivals_is_plausible(join) ||
        (is_readable && (join->kind != LP_RENDEZVOUS_JOIN || join->body_bytes != server->bytes)))
        return false;
    /* One that knows of the failure has come for the next rendezvous, and keeps trying. */
    if (server->phase == FAILED && was_told(&server->told, join->sender))
        return false;

    connection->is_foreign = !is_readable || join->size != server->arrivals.size;
    if (server->phase == GATHERING) {
        drop_predecessor(server, join);
        if (lp_arrivals_add(&server->arrivals, join) != LPCOLL_SUCCESS)
            lp_server_fail(server);
    }
    move(server, connection, RANKS);
    if (server->phase == FAILED) {
        note_told(&server->told, join->rank, join->size, join->sender);
        return true;
    }
    connection->rank = join->rank;
    memcpy(server->all + (size_t)join->rank * server->bytes, connection->reader.body,
           server->bytes);
    server->has_news = true;
    connection->is_stale = server->arrivals.missing > 0;
    if (connection->is_stale)
        write_waiting(server);
    return true;
}

/* All that a rank may say after its JOIN is that it gives up. */
static void take_farewell(struct lp_server *server, const struct connection *connection)
{
    const struct lp_rendezvous_header *farewell = &connection->reader.header;
    if (server->phase != GATHERING || farewell->kind != LP_RENDEZVOUS_FAILURE)
        return;
    if (farewell->result == LPCOLL_ERROR_TIMEOUT && server->arrivals.missing > 0) {
        write_waiting(server);
        lp_fail(LPCOLL_ERROR_TIMEOUT, server->waiting.rank,
                "timed out: rank %d has stopped waiting in the rendezvous for %s", connection->rank,
                server->waiting.text);
    } else {
        lp_fail(LPCOLL_ERROR_PEER, connection->rank, "rank %d has left the rendezvous: %s",
                connection->rank, farewell->text);
    }
    lp_server_fail(server);
}

static void note_refusal(struct lp_server *server, int fd, const char *how)
{
    struct sockaddr_storage from;
    char host[INET6_ADDRSTRLEN] = "a process";
    socklen_t length = sizeof from;
    if (getpeername(fd, (struct sockaddr *)&from, &length) == 0)
        getnameinfo((struct sockaddr *)&from, length, host, sizeof host, NULL, 0, NI_NUMERICHOST);
    snprintf(server->refusal, sizeof server->refusal, "%s came with %s key", host, how);
    server->has_news = true;
}

/* Without a key, any rank can end the rendezvous, and so may one that has a key. Its hello must not
 * come between this look and a read. */
static int check_for_no_key(struct lp_server *server, struct connection *connection)
{
    lp_rendezvous_flush(connection->fd, &connection->writer); /* a plain WELCOME shows it why */
    if (poll(&(struct pollfd){connection->fd, POLLIN, 0}, 1, 0) == 0)
        return EAGAIN;
    if (!lp_tls_is_offered(connection->fd))
        return 0;
    lp_rendezvous_fail_key("rank 0 has none, and another rank has one");
    lp_server_fail(server);
    return ENOKEY;
}

/* Returns 0 if a stranger holds this server's key, or neither has one; EAGAIN; or why not. */
static int check_key(struct lp_server *server, struct connection *connection)
{
    int fd = connection->fd;
    if (connection->is_keyless) {
        int status = lp_rendezvous_receive(fd, &connection->reader, 0);
        if (status == 0)
            note_refusal(server, fd, "no");
        return status == 0 ? ENOKEY : status;
    }
    if (!server->key->is_set)
        return connection->reader.received == 0 ? check_for_no_key(server, connection) : 0;
    int status = lp_tls_handshake(fd);
    if (status == EKEYREJECTED)
        note_refusal(server, fd, "another");
    return status;
}

static void tell_keyless_strangers(struct lp_server *server)
{
    struct connection *each = NULL;
    TAILQ_FOREACH (each, &server->lists[STRANGERS], link) {
        if (lp_running_time() > each->accepted_at + keyless_seconds && lp_tls_abandon(each->fd)) {
            each->is_keyless = true;
            lp_rendezvous_send_bare(each->fd, LP_RENDEZVOUS_KEY_NEEDED);
        }
    }
}

static void serve(struct lp_server *server, struct connection *connection)
{
    int problem = connection->list == STRANGERS ? check_key(server, connection) : 0;
    if (problem != 0) {
        if (problem != EAGAIN)
            drop(server, connection);
        return;
    }
    int status = lp_rendezvous_receive(connection->fd, &connection->reader, server->bytes);
    if (status == 0 && connection->list == STRANGERS && take_join(server, connection))
        status = lp_rendezvous_receive(connection->fd, &connection->reader, server->bytes);
    if (status == 0 && connection->list == RANKS)
        take_farewell(server, connection);
    if (status == EAGAIN)
        send_to(server, connection);
    else if (connection->list != CLOSED)
        drop(server, connection);
}

/* ---- Accepting ---- */

static lpcoll_result welcome(struct lp_server *server, int fd)
{
    struct connection *connection = lp_allocate(1, sizeof *connection);
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {.ptr = connection}};
    if (!connection || lp_tls_begin(fd, server->key, LP_TLS_SERVER) != 0 ||
        epoll_ctl(server->epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        lpcoll_result result = lp_fail_errno("cannot watch for ranks");
        free(connection);
        lp_fd_close(&fd);
        return result;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    *connection = (struct connection){
        .list = STRANGERS, .fd = fd, .rank = LP_NO_RANK, .accepted_at = lp_running_time()};
    TAILQ_INSERT_TAIL(&server->lists[STRANGERS], connection, link);
    server->counts[STRANGERS]++;
    lp_rendezvous_post(&connection->writer,
                       lp_rendezvous_greeting(LP_RENDEZVOUS_WELCOME, 0, server->arrivals.size),
                       (struct lp_bytes){0});
    return LPCOLL_SUCCESS;
}

/* If that is a rank, it dials again. */
static void drop_oldest_stranger(struct lp_server *server)
{
    struct connection *oldest = TAILQ_FIRST(&server->lists[STRANGERS]);
    serve(server, oldest);
    if (oldest->list == STRANGERS)
        drop(server, oldest);
}

static lpcoll_result accept_from(struct lp_server *server, int listener)
{
    if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0) <= 0)
        return LPCOLL_SUCCESS; /* accept() would report a lack of descriptors all the same */
    int fd = lp_fd_adopt(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    bool is_at_limit = fd < 0 && lp_socket_is_own_limit(errno);
    if (is_at_limit && server->counts[STRANGERS] == 0)
        return lp_fail_errno("rank 0 needs a connection to each of %d ranks, but cannot accept one",
                             server->arrivals.size - 1);
    if (fd >= 0)
        LP_TRY(welcome(server, fd));
    if (is_at_limit || server->counts[STRANGERS] > server->arrivals.size + SPARE_STRANGERS)
        drop_oldest_stranger(server);
    return LPCOLL_SUCCESS;
}

/* ---- The server ---- */

static void handle_events(struct lp_server *server)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(server->epoll, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++) {
        struct connection *connection = events[i].data.ptr;
        if (connection && connection->list != CLOSED)
            serve(server, connection);
        for (uint32_t number = 0; !connection && number < server->listeners.count; number++) {
            if (accept_from(server, server->listeners.fds[number]) != LPCOLL_SUCCESS)
                lp_server_fail(server);
        }
    }
}

/* The port is given up first, so a rank that has the result may use it at once for anything. */
static lpcoll_result start_delivering(struct lp_server *server)
{
    struct lp_bytes all = {server->all, (size_t)server->arrivals.size * server->bytes};
    server->result = lp_allocate(lp_runs_bound(all.size), 1);
    if (!server->result)
        return LPCOLL_ERROR_SYSTEM;
    server->result_bytes = lp_runs_pack(all, server->result);
    server->phase = DELIVERING;
    lp_listeners_close(&server->listeners);
    drop_all(server, STRANGERS);
    send_to_ranks(server);
    return LPCOLL_SUCCESS;
}

static lpcoll_result gather(struct lp_server *server)
{
    if (server->arrivals.missing == 0)
        return start_delivering(server);
    if (server->has_news && lp_now() >= server->next_update) {
        server->has_news = false;
        server->next_update = lp_now() + server->counts[RANKS] / updates_per_second;
        write_waiting(server);
        send_to_ranks(server);
    }
    return lp_arrivals_check_losses(&server->arrivals);
}

lpcoll_result lp_server_advance(struct lp_server *server, bool *progressed)
{
    server->progressed = false;
    handle_events(server);
    if (server->key->is_set)
        tell_keyless_strangers(server);
    if (server->phase == GATHERING && gather(server) != LPCOLL_SUCCESS)
        lp_server_fail(server);
    sweep(server);
    *progressed = server->progressed;
    if (server->phase == FAILED && !is_lingering(server))
        return lp_error_raise(&server->error);
    bool is_done = server->phase == DELIVERING && server->counts[RANKS] == 0;
    return is_done ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

int lp_server_describe_awaited(const struct lp_server *server, char *text, size_t bytes)
{
    if (server->arrivals.missing > 0)
        return describe_missing(server, text, bytes);
    const struct connection *slow = TAILQ_FIRST(&server->lists[RANKS]);
    int rank = slow ? slow->rank : LP_NO_RANK;
    snprintf(text, bytes, "rank %d, which does not answer (stopped, or cut off)", rank);
    return rank;
}

const char *lp_server_refusal(const struct lp_server *server)
{
    return server->refusal;
}

int lp_server_fd(const struct lp_server *server)
{
    return server->epoll;
}

lpcoll_result lp_server_create(struct lp_listeners *listeners, const struct lp_key *key, int size,
                               void *all, size_t bytes, struct lp_server **server)
{
    struct lp_server *created = *server = lp_allocate(1, sizeof *created);
    if (!created)
        return LPCOLL_ERROR_SYSTEM;
    created->listeners = *listeners;
    listeners->count = 0;
    created->key = key;
    created->all = all;
    created->bytes = bytes;
    for (int list = 0; list < LISTS; list++)
        TAILQ_INIT(&created->lists[list]);
    created->epoll = lp_fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    if (created->epoll < 0)
        return lp_fail_errno("cannot watch for ranks");
    for (uint32_t i = 0; i < created->listeners.count; i++) {
        struct epoll_event event = {.events = EPOLLIN};
        if (epoll_ctl(created->epoll, EPOLL_CTL_ADD, created->listeners.fds[i], &event) != 0)
            return lp_fail_errno("cannot watch for ranks");
    }
    return lp_arrivals_init(&created->arrivals, size);
}

void lp_server_destroy(struct lp_server *server)
{
    if (!server)
        return;
    lp_listeners_close(&server->listeners);
    drop_all(server, STRANGERS);
    drop_all(server, RANKS);
    sweep(server);
    lp_fd_close(&server->epoll);
    free(server->arrivals.by_rank);
    free(server->result);
    free(server);
}
