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

/* How long an address has to itself before the next is tried as well. A peer that accepted the
 * connection is most likely the right one and merely busy, so it gets longer. */
static const double connect_delay = 0.3;
static const double answer_delay = 3.0;

enum {
    SPARE_CLIENTS = 64, /* beyond the job's own; past that, the oldest silent one is dropped */
    EVENTS_AT_ONCE = 64,
    TICK_MILLISECONDS = 50,
};

/* The client shows the server's name, the server its answer, and the client the server's key. So
 * nothing that opens the job is sent to an address before it has proved to be the peer. */
enum phase { CONNECTING, AWAITING_ANSWER, AWAITING_NAME, AWAITING_KEY };

struct hello {
    struct lp_secret secret;
    int32_t rank;
    int16_t channel, rail;
};

struct dial {
    LIST_ENTRY(dial) link;
    struct lp_connection connection;
    struct lp_address source; /* of a rail */
    struct lp_addresses routes;
    int outcomes[LP_MAX_ADDRESSES]; /* errno, by route */
    uint32_t started, failed;       /* routes */
    double next_start;
};

struct handshake {
    TAILQ_ENTRY(handshake) link;
    int fd; /* -1 once it has ended */
    enum phase phase;
    struct dial *dial; /* NULL if the other end dialled */
    uint32_t route;
    struct hello received;
    size_t received_bytes;
};

struct lp_connector {
    const struct lp_peers *peers;
    struct lp_connector_handler handler;
    int epoll; /* an event's data is a handshake, or NULL for the listeners */
    LIST_HEAD(, dial) dials;
    TAILQ_HEAD(, handshake) handshakes; /* oldest first */
};

/* ---- Handshakes ---- */

static bool handshake_begin(struct lp_connector *connector, int fd, struct dial *dial)
{
    struct handshake *handshake = lp_allocate(1, sizeof *handshake);
    struct epoll_event event = {.events = dial ? EPOLLOUT : EPOLLIN, .data.ptr = handshake};
    if (!handshake || epoll_ctl(connector->epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        free(handshake);
        lp_fd_close(&fd);
        return false;
    }
    int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    *handshake = (struct handshake){.fd = fd,
                                    .phase = dial ? CONNECTING : AWAITING_NAME,
                                    .dial = dial,
                                    .route = dial ? dial->started : 0};
    TAILQ_INSERT_TAIL(&connector->handshakes, handshake, link);
    return true;
}

/* Hands over the socket. The struct is freed later, since an event may still point to it. */
static int handshake_end(struct lp_connector *connector, struct handshake *handshake)
{
    int fd = handshake->fd;
    epoll_ctl(connector->epoll, EPOLL_CTL_DEL, fd, NULL);
    handshake->fd = -1;
    handshake->dial = NULL;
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

/* This and the next two return 0, EAGAIN, or why the handshake has failed. */
static int send_hello(const struct lp_connector *connector, const struct handshake *handshake,
                      const struct lp_secret *secret)
{
    struct hello hello = {*secret, .rank = connector->peers->rank};
    if (handshake->dial) {
        hello.channel = (int16_t)handshake->dial->connection.channel;
        hello.rail = (int16_t)handshake->dial->connection.rail;
    }
    ssize_t sent = send(handshake->fd, &hello, sizeof hello, MSG_NOSIGNAL);
    if (sent < 0)
        return errno; /* that of connect(), if it failed */
    return sent == sizeof hello ? 0 : EPROTO;
}

static int receive_hello(struct handshake *handshake, const struct lp_secret *expected)
{
    ssize_t got = recv(handshake->fd, (char *)&handshake->received + handshake->received_bytes,
                       sizeof handshake->received - handshake->received_bytes, 0);
    if (got <= 0)
        return got == 0 ? ECONNRESET : errno;
    handshake->received_bytes += (size_t)got;
    if (handshake->received_bytes < sizeof handshake->received)
        return EAGAIN;
    handshake->received_bytes = 0;
    return lp_secret_equals(&handshake->received.secret, expected) ? 0 : EPROTO;
}

static int receive_and_reply(const struct lp_connector *connector, struct handshake *handshake,
                             const struct lp_secret *expected, const struct lp_secret *reply)
{
    int status = receive_hello(handshake, expected);
    return status ? status : send_hello(connector, handshake, reply);
}

/* ---- Connections from this rank ---- */

static void dial_end(struct lp_connector *connector, struct dial *dial)
{
    struct handshake *handshake = NULL;
    TAILQ_FOREACH (handshake, &connector->handshakes, link) {
        if (handshake->dial == dial)
            handshake_drop(connector, handshake);
    }
    LIST_REMOVE(dial, link);
    free(dial);
}

static void dial_route_failed(struct dial *dial, uint32_t route, int cause)
{
    dial->outcomes[route] = cause;
    dial->failed++;
    dial->next_start = 0;
}

static bool start_connecting(int fd, const struct dial *dial, const struct lp_address *route)
{
    struct sockaddr_storage address;
    if (dial->connection.rail > 0 &&
        bind(fd, (struct sockaddr *)&address, lp_address_to_socket(&dial->source, &address)) != 0)
        return false;
    return connect(fd, (struct sockaddr *)&address, lp_address_to_socket(route, &address)) == 0 ||
           errno == EINPROGRESS;
}

static void dial_next_route(struct lp_connector *connector, struct dial *dial)
{
    const struct lp_address *route = &dial->routes.at[dial->started];
    dial->next_start = lp_now() + connect_delay;

    int fd = lp_fd_adopt(socket(route->family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0 || !start_connecting(fd, dial, route)) {
        dial_route_failed(dial, dial->started, errno);
        lp_fd_close(&fd);
    } else if (!handshake_begin(connector, fd, dial)) {
        dial_route_failed(dial, dial->started, ENOMEM);
    }
    dial->started++;
}

static void dial_explain(const struct lp_connector *connector, const struct dial *dial)
{
    const struct lp_peers *peers = connector->peers;
    int peer = dial->connection.peer;
    lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d cannot reach rank %d on %s%s", peers->rank, peer,
            peers->info[peer].host_name,
            dial->routes.count ? " at" : ", which has no address that leads off its host");
    for (uint32_t route = 0; route < dial->routes.count; route++) {
        int cause = dial->outcomes[route];
        if (cause == EMFILE || cause == ENFILE || cause == ENOMEM) {
            errno = cause;
            lp_fail_errno("cannot connect to rank %d", peer);
            return;
        }
        char address[LP_ADDRESS_TEXT_BYTES];
        lp_address_format(&dial->routes.at[route], address);
        lp_fail(LPCOLL_ERROR_PEER, peer, "%s%s %s (%s)", lpcoll_last_error(), route ? "," : "",
                address, cause == EPROTO ? "something else answered" : strerror(cause));
    }
    lp_fail(LPCOLL_ERROR_PEER, peer,
            "%s; if it is alive, set LPCOLL_INTERFACE, or LPCOLL_ADVERTISE behind NAT",
            lpcoll_last_error());
}

static void dials_advance(struct lp_connector *connector)
{
    struct dial *next = NULL;
    for (struct dial *dial = LIST_FIRST(&connector->dials); dial; dial = next) {
        next = LIST_NEXT(dial, link);
        while (dial->started < dial->routes.count && lp_now() >= dial->next_start)
            dial_next_route(connector, dial);
        if (dial->failed < dial->routes.count)
            continue;
        if (dial->connection.rail > 0) {
            connector->handler.connected(connector->handler.context, dial->connection, -1, true);
            dial_end(connector, dial);
        } else {
            dial_explain(connector, dial);
            dial_end(connector, dial);
            connector->handler.failed(connector->handler.context);
        }
    }
}

static int advance_as_client(struct lp_connector *connector, struct handshake *handshake)
{
    struct dial *dial = handshake->dial;
    const union lp_peer_info *server = &connector->peers->info[dial->connection.peer];
    if (handshake->phase == CONNECTING) {
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = handshake};
        epoll_ctl(connector->epoll, EPOLL_CTL_MOD, handshake->fd, &event);
        handshake->phase = AWAITING_ANSWER;
        dial->next_start = lp_now() + answer_delay;
        return send_hello(connector, handshake, &server->name);
    }
    int status = receive_and_reply(connector, handshake, &server->answer, &server->key);
    if (status == 0) {
        connector->handler.connected(connector->handler.context, dial->connection,
                                     handshake_end(connector, handshake), true);
        dial_end(connector, dial);
    }
    return status;
}

/* ---- Connections to this rank ---- */

static int advance_as_server(struct lp_connector *connector, struct handshake *handshake)
{
    const struct lp_peers *peers = connector->peers;
    const union lp_peer_info *mine = &peers->info[peers->rank];
    if (handshake->phase == AWAITING_NAME) {
        int status = receive_and_reply(connector, handshake, &mine->name, &mine->answer);
        if (status == 0)
            handshake->phase = AWAITING_KEY;
        return status;
    }
    int status = receive_hello(handshake, &mine->key);
    if (status != 0)
        return status;
    struct hello received = handshake->received;
    if (received.rank < 0 || received.rank >= peers->size || received.channel < 0 ||
        received.channel >= (received.rail ? (int)LP_PAYLOAD_CHANNELS : LP_CHANNEL_COUNT) ||
        received.rail < 0 || received.rail >= LP_MOST_RAILS)
        return EPROTO;
    struct lp_connection connection = {received.rank, received.channel, received.rail};
    connector->handler.connected(connector->handler.context, connection,
                                 handshake_end(connector, handshake), false);
    return 0;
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
        if (fd >= 0 && handshake_begin(connector, fd, NULL)) {
            limit_silent_clients(connector);
        } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) {
            lp_fail_errno("cannot accept a connection");
            epoll_ctl(connector->epoll, EPOLL_CTL_DEL, listener, NULL); /* or it would spin */
            connector->handler.failed(connector->handler.context);
        }
    }
}

/* ---- The connector ---- */

int lp_connector_advance(struct lp_connector *connector)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(connector->epoll, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++) {
        struct handshake *handshake = events[i].data.ptr;
        if (!handshake) {
            accept_clients(connector);
        } else if (handshake->fd >= 0) {
            struct dial *dial = handshake->dial;
            int status = dial ? advance_as_client(connector, handshake)
                              : advance_as_server(connector, handshake);
            if (status == 0 || status == EAGAIN)
                continue;
            if (dial)
                dial_route_failed(dial, handshake->route, status);
            handshake_drop(connector, handshake);
        }
    }
    dials_advance(connector);
    handshakes_sweep(connector);
    return LIST_EMPTY(&connector->dials) ? -1 : TICK_MILLISECONDS;
}

static struct dial *add_dial(struct lp_connector *connector, struct lp_connection connection)
{
    struct dial *dial = lp_allocate(1, sizeof *dial);
    if (dial) {
        dial->connection = connection;
        LIST_INSERT_HEAD(&connector->dials, dial, link);
    }
    return dial;
}

lpcoll_result lp_connector_dial(struct lp_connector *connector, int peer, enum lp_channel channel)
{
    struct dial *dial = add_dial(connector, (struct lp_connection){peer, .channel = channel});
    if (!dial)
        return LPCOLL_ERROR_SYSTEM;
    lp_peers_routes(connector->peers, peer, &dial->routes);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_connector_dial_rail(struct lp_connector *connector,
                                     struct lp_connection connection, const struct lp_address *from,
                                     const struct lp_address *to)
{
    struct dial *dial = add_dial(connector, connection);
    if (!dial)
        return LPCOLL_ERROR_SYSTEM;
    dial->source = *from;
    dial->source.port = 0;
    lp_addresses_insert(&dial->routes, 0, to);
    return LPCOLL_SUCCESS;
}

int lp_connector_fd(const struct lp_connector *connector)
{
    return connector->epoll;
}

lpcoll_result lp_connector_create(const struct lp_peers *peers, struct lp_connector_handler handler,
                                  struct lp_connector **connector)
{
    struct lp_connector *created = *connector = lp_allocate(1, sizeof *created);
    if (!created)
        return LPCOLL_ERROR_SYSTEM;
    created->peers = peers;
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
    struct dial *next = NULL;
    for (struct dial *dial = LIST_FIRST(&connector->dials); dial; dial = next) {
        next = LIST_NEXT(dial, link);
        dial_end(connector, dial);
    }
    struct handshake *handshake = NULL;
    TAILQ_FOREACH (handshake, &connector->handshakes, link)
        lp_fd_close(&handshake->fd);
    handshakes_sweep(connector);
    lp_fd_close(&connector->epoll);
    free(connector);
}
