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
static const double connect_patience = 0.3;
static const double answer_patience = 3.0;

enum {
    SPARE_CALLERS = 64, /* beyond the job's own; past that, the oldest silent one is dropped */
    EVENTS_AT_ONCE = 64,
    TICK_MILLISECONDS = 50,
};

/* The caller shows the callee's name, the callee its answer, and the caller the callee's key. So
 * nothing that opens the job is sent to an address before it has proved to be the peer. */
enum phase { CONNECTING, AWAITING_ANSWER, AWAITING_NAME, AWAITING_KEY };

struct greeting {
    struct lp_secret secret;
    int32_t caller;
    int32_t channel;
};

struct dial {
    LIST_ENTRY(dial) link;
    int peer;
    enum lp_channel channel;
    struct lp_addresses routes;
    int outcomes[LP_MAX_ADDRESSES]; /* errno, by route */
    uint32_t started, failed;       /* routes */
    double next_start;
};

struct handshake {
    TAILQ_ENTRY(handshake) link;
    int fd; /* -1 once it has ended */
    enum phase phase;
    struct dial *dial; /* NULL if the other end called */
    uint32_t route;
    struct greeting heard;
    size_t heard_bytes;
};

struct lp_connector {
    const struct lp_peers *peers;
    struct lp_connector_handler handler;
    int epoll; /* an event's data is a handshake, or NULL for the listeners */
    LIST_HEAD(, dial) dials;
    TAILQ_HEAD(, handshake) handshakes; /* oldest first */
};

/* ---- Handshakes ---- */

static bool same_secret(const struct lp_secret *a, const struct lp_secret *b)
{
    unsigned difference = 0; /* in constant time */
    for (size_t i = 0; i < LP_SECRET_BYTES; i++)
        difference |= a->bytes[i] ^ b->bytes[i];
    return difference == 0;
}

static bool handshake_begin(struct lp_connector *connector, int fd, struct dial *dial)
{
    struct handshake *shake = lp_allocate(1, sizeof *shake);
    struct epoll_event event = {.events = dial ? EPOLLOUT : EPOLLIN, .data.ptr = shake};
    if (!shake || epoll_ctl(connector->epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        free(shake);
        lp_fd_close(&fd);
        return false;
    }
    int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    *shake = (struct handshake){.fd = fd,
                                .phase = dial ? CONNECTING : AWAITING_NAME,
                                .dial = dial,
                                .route = dial ? dial->started : 0};
    TAILQ_INSERT_TAIL(&connector->handshakes, shake, link);
    return true;
}

/* Hands over the socket. The struct is freed later, since an event may still point to it. */
static int handshake_end(struct lp_connector *connector, struct handshake *shake)
{
    int fd = shake->fd;
    epoll_ctl(connector->epoll, EPOLL_CTL_DEL, fd, NULL);
    shake->fd = -1;
    shake->dial = NULL;
    return fd;
}

static void handshake_drop(struct lp_connector *connector, struct handshake *shake)
{
    int fd = handshake_end(connector, shake);
    lp_fd_close(&fd);
}

static void handshakes_sweep(struct lp_connector *connector)
{
    struct handshake *next = NULL;
    for (struct handshake *shake = TAILQ_FIRST(&connector->handshakes); shake; shake = next) {
        next = TAILQ_NEXT(shake, link);
        if (shake->fd < 0) {
            TAILQ_REMOVE(&connector->handshakes, shake, link);
            free(shake);
        }
    }
}

/* This and the next two return 0, EAGAIN, or why the handshake has failed. */
static int say(const struct lp_connector *connector, const struct handshake *shake,
               const struct lp_secret *secret)
{
    struct greeting greeting = {*secret, connector->peers->rank,
                                shake->dial ? (int32_t)shake->dial->channel : 0};
    ssize_t sent = send(shake->fd, &greeting, sizeof greeting, MSG_NOSIGNAL);
    if (sent < 0)
        return errno; /* that of connect(), if it failed */
    return sent == sizeof greeting ? 0 : EPROTO;
}

static int hear(struct handshake *shake, const struct lp_secret *expected)
{
    ssize_t got = recv(shake->fd, (char *)&shake->heard + shake->heard_bytes,
                       sizeof shake->heard - shake->heard_bytes, 0);
    if (got <= 0)
        return got == 0 ? ECONNRESET : errno;
    shake->heard_bytes += (size_t)got;
    if (shake->heard_bytes < sizeof shake->heard)
        return EAGAIN;
    shake->heard_bytes = 0;
    return same_secret(&shake->heard.secret, expected) ? 0 : EPROTO;
}

static int hear_and_say(const struct lp_connector *connector, struct handshake *shake,
                        const struct lp_secret *expected, const struct lp_secret *reply)
{
    int status = hear(shake, expected);
    return status ? status : say(connector, shake, reply);
}

/* ---- Calls from this rank ---- */

static void dial_end(struct lp_connector *connector, struct dial *dial)
{
    struct handshake *shake = NULL;
    TAILQ_FOREACH (shake, &connector->handshakes, link) {
        if (shake->dial == dial)
            handshake_drop(connector, shake);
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

static void dial_next_route(struct lp_connector *connector, struct dial *dial)
{
    const struct lp_address *route = &dial->routes.at[dial->started];
    struct sockaddr_storage address;
    socklen_t length = lp_address_to_socket(route, &address);
    dial->next_start = lp_now() + connect_patience;

    int fd = lp_fd_adopt(socket(route->family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0 || (connect(fd, (struct sockaddr *)&address, length) != 0 && errno != EINPROGRESS)) {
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
    lp_fail(LPCOLL_ERROR_PEER, dial->peer, "rank %d cannot reach rank %d on %s%s", peers->rank,
            dial->peer, peers->info[dial->peer].host_name,
            dial->routes.count ? " at" : ", which has no address that leads off its host");
    for (uint32_t route = 0; route < dial->routes.count; route++) {
        int cause = dial->outcomes[route];
        if (cause == EMFILE || cause == ENFILE || cause == ENOMEM) {
            errno = cause;
            lp_fail_errno("cannot connect to rank %d", dial->peer);
            return;
        }
        char address[LP_ADDRESS_TEXT_BYTES];
        lp_address_format(&dial->routes.at[route], address);
        lp_fail(LPCOLL_ERROR_PEER, dial->peer, "%s%s %s (%s)", lpcoll_last_error(),
                route ? "," : "", address,
                cause == EPROTO ? "something else answered" : strerror(cause));
    }
    lp_fail(LPCOLL_ERROR_PEER, dial->peer,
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
        if (dial->failed == dial->routes.count) {
            dial_explain(connector, dial);
            dial_end(connector, dial);
            connector->handler.failed(connector->handler.context);
        }
    }
}

static int advance_as_caller(struct lp_connector *connector, struct handshake *shake)
{
    struct dial *dial = shake->dial;
    const union lp_peer_info *callee = &connector->peers->info[dial->peer];
    if (shake->phase == CONNECTING) {
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = shake};
        epoll_ctl(connector->epoll, EPOLL_CTL_MOD, shake->fd, &event);
        shake->phase = AWAITING_ANSWER;
        dial->next_start = lp_now() + answer_patience;
        return say(connector, shake, &callee->name);
    }
    int status = hear_and_say(connector, shake, &callee->answer, &callee->key);
    if (status == 0) {
        connector->handler.connected(connector->handler.context, dial->peer, dial->channel,
                                     handshake_end(connector, shake), true);
        dial_end(connector, dial);
    }
    return status;
}

/* ---- Calls to this rank ---- */

static int advance_as_callee(struct lp_connector *connector, struct handshake *shake)
{
    const struct lp_peers *peers = connector->peers;
    const union lp_peer_info *mine = &peers->info[peers->rank];
    if (shake->phase == AWAITING_NAME) {
        int status = hear_and_say(connector, shake, &mine->name, &mine->answer);
        if (status == 0)
            shake->phase = AWAITING_KEY;
        return status;
    }
    int status = hear(shake, &mine->key);
    if (status != 0)
        return status;
    struct greeting heard = shake->heard;
    if (heard.caller < 0 || heard.caller >= peers->size || heard.channel < 0 ||
        heard.channel >= LP_CHANNEL_COUNT)
        return EPROTO;
    connector->handler.connected(connector->handler.context, heard.caller,
                                 (enum lp_channel)heard.channel, handshake_end(connector, shake),
                                 false);
    return 0;
}

static void limit_silent_callers(struct lp_connector *connector)
{
    struct handshake *oldest = NULL;
    struct handshake *shake = NULL;
    int silent = 0;
    TAILQ_FOREACH (shake, &connector->handshakes, link) {
        if (shake->fd >= 0 && shake->phase == AWAITING_NAME && silent++ == 0)
            oldest = shake;
    }
    if (oldest && silent > LP_CHANNEL_COUNT * connector->peers->size + SPARE_CALLERS)
        handshake_drop(connector, oldest);
}

static void accept_callers(struct lp_connector *connector)
{
    const struct lp_listeners *listeners = &connector->peers->listeners;
    for (uint32_t i = 0; i < listeners->count; i++) {
        int listener = listeners->fds[i];
        if (listener < 0)
            continue;
        int fd = lp_fd_adopt(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
        if (fd >= 0 && handshake_begin(connector, fd, NULL)) {
            limit_silent_callers(connector);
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
        struct handshake *shake = events[i].data.ptr;
        if (!shake) {
            accept_callers(connector);
        } else if (shake->fd >= 0) {
            struct dial *dial = shake->dial;
            int status =
                dial ? advance_as_caller(connector, shake) : advance_as_callee(connector, shake);
            if (status == 0 || status == EAGAIN)
                continue;
            if (dial)
                dial_route_failed(dial, shake->route, status);
            handshake_drop(connector, shake);
        }
    }
    dials_advance(connector);
    handshakes_sweep(connector);
    return LIST_EMPTY(&connector->dials) ? -1 : TICK_MILLISECONDS;
}

lpcoll_result lp_connector_dial(struct lp_connector *connector, int peer, enum lp_channel channel)
{
    struct dial *dial = lp_allocate(1, sizeof *dial);
    if (!dial)
        return LPCOLL_ERROR_SYSTEM;
    dial->peer = peer;
    dial->channel = channel;
    lp_peers_routes(connector->peers, peer, &dial->routes);
    LIST_INSERT_HEAD(&connector->dials, dial, link);
    return LPCOLL_SUCCESS;
}

int lp_connector_fd(const struct lp_connector *connector)
{
    return connector->epoll;
}

lpcoll_result lp_connector_create(const struct lp_peers *peers, struct lp_connector_handler handler,
                                  struct lp_connector **connector)
{
    struct lp_connector *made = *connector = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->peers = peers;
    made->handler = handler;
    LIST_INIT(&made->dials);
    TAILQ_INIT(&made->handshakes);
    made->epoll = lp_fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    if (made->epoll < 0)
        return lp_fail_errno("cannot watch for peers");
    for (uint32_t i = 0; i < peers->listeners.count; i++) {
        int listener = peers->listeners.fds[i];
        struct epoll_event event = {.events = EPOLLIN};
        if (listener >= 0 && epoll_ctl(made->epoll, EPOLL_CTL_ADD, listener, &event) != 0)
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
    struct handshake *shake = NULL;
    TAILQ_FOREACH (shake, &connector->handshakes, link)
        lp_fd_close(&shake->fd);
    handshakes_sweep(connector);
    lp_fd_close(&connector->epoll);
    free(connector);
}
