#include "bootstrap/connector.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/socket.h"
#include "base/util.h"
#include "bootstrap/hello.h"

/* How long an address has to itself before the next is tried as well. A peer that accepted the
 * connection is most likely the right one and merely busy, so it gets longer. */
static const double connect_delay = 0.3;
static const double answer_delay = 3.0;
static const double retry_delay = 0.25;
static const double longest_silence = 120; /* as for a blocking connect() */

enum {
    SPARE_CLIENTS = 64, /* beyond the job's own; past that, the oldest silent one is dropped */
    EVENTS_AT_ONCE = 64,
    /* TCP's own pauses would grow to a minute, and so outlast an outage. */
    ATTEMPT_SECONDS = 4,
};

enum phase { CONNECTING, AWAITING_ANSWER, AWAITING_CHOICE, AWAITING_NAME, AWAITING_KEY };

struct route {
    struct handshake *handshake; /* or NULL */
    int outcome;                 /* the errno of the latest attempt to fail; or 0 */
    double next_attempt;
};

struct lp_dial {
    LIST_ENTRY(lp_dial) link;
    struct lp_connector *connector;
    struct lp_connection connection;
    struct lp_address source; /* of a rail */
    struct lp_addresses addresses;
    struct route routes[LP_MAX_ADDRESSES];
    uint32_t started; /* routes */
    double began, next_start;
    bool sent_key; /* so no other route may */
};

struct handshake {
    TAILQ_ENTRY(handshake) link;
    int fd; /* -1 once it has ended */
    enum phase phase;
    struct lp_connection connection; /* of a client */
    struct lp_dial *dial;            /* NULL if it is cancelled, or the other end dialled */
    struct route *route;
    struct lp_hello_reader reader;
};

struct lp_connector {
    const struct lp_peers *peers;
    int keepalive;
    struct lp_connector_handler handler;
    int epoll; /* an event's data is a handshake, or NULL for the listeners */
    LIST_HEAD(, lp_dial) dials;
    TAILQ_HEAD(, handshake) handshakes; /* oldest first */
    uint32_t serial;
    uint8_t taken[]; /* by peer: a bit for each channel */
};

static bool is_own_limit(int cause)
{
    return cause == EMFILE || cause == ENFILE || cause == ENOMEM;
}

/* ---- Handshakes ---- */

/* NULL, with errno set and the socket closed, if it cannot. */
static struct handshake *handshake_begin(struct lp_connector *connector, int fd, enum phase phase)
{
    struct handshake *handshake = lp_allocate(1, sizeof *handshake);
    struct epoll_event event = {phase == CONNECTING ? EPOLLOUT : EPOLLIN, {.ptr = handshake}};
    if (!handshake || epoll_ctl(connector->epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        free(handshake);
        lp_fd_close(&fd);
        errno = ENOMEM;
        return NULL;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    *handshake = (struct handshake){.fd = fd, .phase = phase};
    TAILQ_INSERT_TAIL(&connector->handshakes, handshake, link);
    return handshake;
}

static void handshake_leave_dial(struct handshake *handshake)
{
    if (handshake->dial)
        handshake->route->handshake = NULL;
    handshake->dial = NULL;
}

/* Hands over the socket. The struct is freed later, since an event may still point to it. */
static int handshake_end(struct lp_connector *connector, struct handshake *handshake)
{
    int fd = handshake->fd;
    epoll_ctl(connector->epoll, EPOLL_CTL_DEL, fd, NULL);
    handshake->fd = -1;
    handshake_leave_dial(handshake);
    return fd;
}

static void handshake_drop(struct lp_connector *connector, struct handshake *handshake)
{
    int fd = handshake_end(connector, handshake);
    lp_fd_close(&fd);
}

static void handshakes_sweep(struct lp_connector *connector)
{
    struct handshake *next = NULL;
    for (struct handshake *handshake = TAILQ_FIRST(&connector->handshakes); handshake;
         handshake = next) {
        next = TAILQ_NEXT(handshake, link);
        if (handshake->fd < 0) {
            TAILQ_REMOVE(&connector->handshakes, handshake, link);
            free(handshake);
        }
    }
}

static int send_hello(const struct lp_connector *connector, const struct handshake *handshake,
                      const struct lp_secret *secret)
{
    struct lp_connection connection = handshake->connection;
    return lp_hello_send(handshake->fd,
                         &(struct lp_hello){*secret, connector->peers->rank,
                                            (int16_t)connection.channel, (int16_t)connection.rail,
                                            connector->serial + 1});
}

static bool is_chooser(const struct lp_connector *connector, struct lp_connection connection)
{
    return connector->peers->rank > connection.peer;
}

static bool is_taken(const struct lp_connector *connector, struct lp_connection connection)
{
    return connection.rail == 0 && connection.channel != LP_CONTROL_CHANNEL &&
           (connector->taken[connection.peer] >> connection.channel & 1);
}

static void handshake_succeed(struct lp_connector *connector, struct handshake *handshake)
{
    struct lp_connection connection = handshake->connection;
    struct lp_connected connected = {
        connection,
        .is_client = handshake->phase != AWAITING_KEY,
        .serial = is_chooser(connector, connection) ? ++connector->serial
                                                    : handshake->reader.hello.serial,
    };
    connected.fd = handshake_end(connector, handshake);
    connector->taken[connection.peer] |= (uint8_t)((connection.rail == 0) << connection.channel);
    connector->handler.connected(connector->handler.context, &connected);
}

/* ---- Connections from this rank ---- */

static void route_failed(struct lp_dial *dial, struct route *route, int cause)
{
    route->outcome = cause;
    route->next_attempt = lp_running_time() + retry_delay;
    if (route == &dial->routes[dial->started - 1])
        dial->next_start = 0;
    if (is_own_limit(cause)) {
        errno = cause;
        lp_fail_errno("cannot connect to rank %d", dial->connection.peer);
        dial->connector->handler.failed(dial->connector->handler.context);
    }
}

static bool start_connecting(int fd, const struct lp_dial *dial, const struct lp_address *to)
{
    struct sockaddr_storage address;
    if (dial->connection.rail > 0 &&
        bind(fd, (struct sockaddr *)&address, lp_address_to_socket(&dial->source, &address)) != 0)
        return false;
    lp_socket_keep_alive(fd, dial->connector->keepalive);
    lp_socket_limit_silence(fd, ATTEMPT_SECONDS);
    return connect(fd, (struct sockaddr *)&address, lp_address_to_socket(to, &address)) == 0 ||
           errno == EINPROGRESS;
}

static void attempt_route(struct lp_dial *dial, uint32_t number)
{
    const struct lp_address *to = &dial->addresses.at[number];
    struct route *route = &dial->routes[number];
    int fd = lp_fd_adopt(socket(to->family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0 || !start_connecting(fd, dial, to)) {
        route_failed(dial, route, errno);
        lp_fd_close(&fd);
        return;
    }
    route->handshake = handshake_begin(dial->connector, fd, CONNECTING);
    if (!route->handshake) {
        route_failed(dial, route, errno);
        return;
    }
    route->handshake->connection = dial->connection;
    route->handshake->dial = dial;
    route->handshake->route = route;
}

static void dial_advance(struct lp_dial *dial, double now)
{
    for (uint32_t number = 0; number < dial->addresses.count && !dial->sent_key; number++) {
        if (number == dial->started) {
            if (now < dial->next_start)
                return;
            dial->started++;
            dial->next_start = now + connect_delay;
        }
        if (!dial->routes[number].handshake && now >= dial->routes[number].next_attempt)
            attempt_route(dial, number);
    }
}

/* The peer may take a connection as soon as it has the key, so one that far is left to finish. */
static void drop_attempts(struct lp_dial *dial)
{
    for (uint32_t number = 0; number < dial->started; number++) {
        struct handshake *handshake = dial->routes[number].handshake;
        if (handshake && handshake->phase != AWAITING_CHOICE)
            handshake_drop(dial->connector, handshake);
    }
}

/* This and the next two return 0, EAGAIN, or why the handshake has failed. */
static int send_key(struct lp_connector *connector, struct handshake *handshake)
{
    struct lp_connection connection = handshake->connection;
    lp_socket_keep_alive(handshake->fd, connector->keepalive); /* which lifts the attempt's limit */
    int status = send_hello(connector, handshake, &connector->peers->info[connection.peer].key);
    if (status != 0)
        return status;
    handshake->phase = AWAITING_CHOICE;
    handshake->dial->sent_key = true;
    drop_attempts(handshake->dial);
    if (is_chooser(connector, connection) || connection.rail > 0)
        handshake_succeed(connector, handshake);
    return 0;
}

static int advance_as_client(struct lp_connector *connector, struct handshake *handshake)
{
    const union lp_peer_info *server = &connector->peers->info[handshake->connection.peer];
    if (handshake->phase == CONNECTING) {
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = handshake};
        epoll_ctl(connector->epoll, EPOLL_CTL_MOD, handshake->fd, &event);
        handshake->phase = AWAITING_ANSWER;
        int status = send_hello(connector, handshake, &server->name);
        if (status == 0)
            handshake->dial->next_start = lp_running_time() + answer_delay;
        return status;
    }
    int status = lp_hello_receive(handshake->fd, &handshake->reader, &server->answer);
    if (status != 0)
        return status;
    if (handshake->phase == AWAITING_ANSWER)
        return send_key(connector, handshake);
    handshake_succeed(connector, handshake);
    return 0;
}

/* ---- Connections to this rank ---- */

static int advance_as_server(struct lp_connector *connector, struct handshake *handshake)
{
    const struct lp_peers *peers = connector->peers;
    const union lp_peer_info *mine = &peers->info[peers->rank];
    bool is_first = handshake->phase == AWAITING_NAME;
    int status =
        lp_hello_receive(handshake->fd, &handshake->reader, is_first ? &mine->name : &mine->key);
    if (status != 0)
        return status;
    if (is_first) {
        handshake->phase = AWAITING_KEY;
        return send_hello(connector, handshake, &mine->answer);
    }

    struct lp_hello hello = handshake->reader.hello;
    if (hello.rank < 0 || hello.rank >= peers->size || hello.rank == peers->rank ||
        hello.rail < 0 || hello.rail >= LP_MOST_RAILS || hello.channel < 0 ||
        hello.channel >= (hello.rail ? (int)LP_PAYLOAD_CHANNELS : LP_CHANNEL_COUNT))
        return EPROTO;
    handshake->connection = (struct lp_connection){hello.rank, hello.channel, hello.rail};
    if (is_taken(connector, handshake->connection))
        return EISCONN;
    if (is_chooser(connector, handshake->connection) && hello.rail == 0)
        status = send_hello(connector, handshake, &mine->answer);
    if (status == 0)
        handshake_succeed(connector, handshake);
    return status;
}

static void limit_silent_clients(struct lp_connector *connector)
{
    struct handshake *oldest = NULL;
    struct handshake *handshake = NULL;
    int silent = 0;
    TAILQ_FOREACH (handshake, &connector->handshakes, link) {
        if (handshake->fd >= 0 && handshake->phase == AWAITING_NAME && silent++ == 0)
            oldest = handshake;
    }
    if (oldest && silent > LP_CHANNEL_COUNT * connector->peers->size + SPARE_CLIENTS)
        handshake_drop(connector, oldest);
}

static void accept_clients(struct lp_connector *connector)
{
    const struct lp_listeners *listeners = &connector->peers->listeners;
    for (uint32_t i = 0; i < listeners->count; i++) {
        int listener = listeners->fds[i];
        if (listener < 0)
            continue;
        int fd = lp_fd_adopt(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
        if (fd >= 0 && handshake_begin(connector, fd, AWAITING_NAME)) {
            lp_socket_keep_alive(fd, connector->keepalive);
            limit_silent_clients(connector);
        } else if (is_own_limit(errno)) {
            lp_fail_errno("cannot accept a connection");
            epoll_ctl(connector->epoll, EPOLL_CTL_DEL, listener, NULL); /* or it would spin */
            connector->handler.failed(connector->handler.context);
        }
    }
}

/* ---- The connector ---- */

static void handshake_advance(struct lp_connector *connector, struct handshake *handshake)
{
    int status = handshake->phase < AWAITING_NAME ? advance_as_client(connector, handshake)
                                                  : advance_as_server(connector, handshake);
    if (status == 0 || status == EAGAIN)
        return;
    if (handshake->dial) {
        handshake->dial->sent_key = false;
        route_failed(handshake->dial, handshake->route, status);
    }
    handshake_drop(connector, handshake);
}

void lp_connector_advance(struct lp_connector *connector)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(connector->epoll, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++) {
        struct handshake *handshake = events[i].data.ptr;
        if (!handshake)
            accept_clients(connector);
        else if (handshake->fd >= 0)
            handshake_advance(connector, handshake);
    }
    handshakes_sweep(connector);
}

void lp_connector_start_attempts(struct lp_connector *connector)
{
    struct lp_dial *dial = NULL;
    LIST_FOREACH (dial, &connector->dials, link)
        dial_advance(dial, lp_running_time());
}

bool lp_connector_has_dials(const struct lp_connector *connector)
{
    return !LIST_EMPTY(&connector->dials);
}

int lp_connector_fd(const struct lp_connector *connector)
{
    return connector->epoll;
}

lpcoll_result lp_connector_create(const struct lp_peers *peers, int keepalive,
                                  struct lp_connector_handler handler,
                                  struct lp_connector **connector)
{
    struct lp_connector *created = *connector =
        lp_allocate(1, sizeof *created + (size_t)peers->size);
    if (!created)
        return LPCOLL_ERROR_SYSTEM;
    created->peers = peers;
    created->keepalive = keepalive;
    created->handler = handler;
    LIST_INIT(&created->dials);
    TAILQ_INIT(&created->handshakes);
    created->epoll = lp_fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    if (created->epoll < 0)
        return lp_fail_errno("cannot watch for peers");
    for (uint32_t i = 0; i < peers->listeners.count; i++) {
        int listener = peers->listeners.fds[i];
        struct epoll_event event = {.events = EPOLLIN};
        if (listener >= 0 && epoll_ctl(created->epoll, EPOLL_CTL_ADD, listener, &event) != 0)
            return lp_fail_errno("cannot watch for peers");
    }
    return LPCOLL_SUCCESS;
}

void lp_connector_destroy(struct lp_connector *connector)
{
    if (!connector)
        return;
    struct lp_dial *next = NULL;
    for (struct lp_dial *dial = LIST_FIRST(&connector->dials); dial; dial = next) {
        next = LIST_NEXT(dial, link);
        lp_dial_cancel(&dial);
    }
    struct handshake *handshake = NULL;
    TAILQ_FOREACH (handshake, &connector->handshakes, link)
        lp_fd_close(&handshake->fd);
    handshakes_sweep(connector);
    lp_fd_close(&connector->epoll);
    free(connector);
}

/* ---- Dials ---- */

static struct lp_dial *add_dial(struct lp_connector *connector, struct lp_connection connection)
{
    struct lp_dial *dial = lp_allocate(1, sizeof *dial);
    if (dial) {
        dial->connector = connector;
        dial->connection = connection;
        dial->began = lp_running_time();
        LIST_INSERT_HEAD(&connector->dials, dial, link);
    }
    return dial;
}

lpcoll_result lp_connector_dial(struct lp_connector *connector, int peer, enum lp_channel channel,
                                struct lp_dial **dial)
{
    if (*dial)
        return LPCOLL_SUCCESS;
    *dial = add_dial(connector, (struct lp_connection){peer, .channel = channel});
    if (!*dial)
        return LPCOLL_ERROR_SYSTEM;
    lp_peers_routes(connector->peers, peer, &(*dial)->addresses);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_connector_dial_rail(struct lp_connector *connector,
                                     struct lp_connection connection, const struct lp_address *from,
                                     const struct lp_address *to, struct lp_dial **dial)
{
    *dial = add_dial(connector, connection);
    if (!*dial)
        return LPCOLL_ERROR_SYSTEM;
    (*dial)->source = *from;
    (*dial)->source.port = 0;
    lp_addresses_insert(&(*dial)->addresses, 0, to);
    return LPCOLL_SUCCESS;
}

void lp_dial_cancel(struct lp_dial **dial)
{
    if (!*dial)
        return;
    drop_attempts(*dial);
    for (uint32_t number = 0; number < (*dial)->started; number++) {
        if ((*dial)->routes[number].handshake)
            handshake_leave_dial((*dial)->routes[number].handshake);
    }
    LIST_REMOVE(*dial, link);
    free(*dial);
    *dial = NULL;
}

struct lp_dial_status lp_dial_status(const struct lp_dial *dial)
{
    struct lp_dial_status status = {lp_running_time() - dial->began, .failed = true};
    for (uint32_t number = 0; number < dial->addresses.count; number++) {
        const struct route *route = &dial->routes[number];
        int outcome = route->outcome;
        /* A stranger at the address accepts every attempt, and ends it a moment later. */
        bool is_fresh = outcome != EPROTO && outcome != ECONNRESET;
        if (route->handshake && route->handshake->phase != CONNECTING &&
            (is_fresh || lp_running_time() > route->next_attempt + 1))
            return (struct lp_dial_status){status.seconds, .accepted = true};
        status.refused |= outcome == ECONNREFUSED || !is_fresh;
        status.failed &= outcome == ETIMEDOUT ? status.seconds > longest_silence : outcome != 0;
    }
    return status;
}

void lp_dial_explain(const struct lp_dial *dial)
{
    const struct lp_peers *peers = dial->connector->peers;
    int peer = dial->connection.peer;
    lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d cannot reach rank %d on %s%s", peers->rank, peer,
            peers->info[peer].host_name,
            dial->addresses.count ? " at" : ", which has no address that leads off its host");
    for (uint32_t number = 0; number < dial->addresses.count; number++) {
        int cause = dial->routes[number].outcome;
        char address[LP_ADDRESS_TEXT_BYTES];
        lp_address_format(&dial->addresses.at[number], address);
        const char *words = cause == EPROTO ? "something else answered" : strerror(cause);
        lp_fail(LPCOLL_ERROR_PEER, peer, "%s%s %s (%s)", lpcoll_last_error(), number ? "," : "",
                address, cause ? words : "no answer");
    }
}
