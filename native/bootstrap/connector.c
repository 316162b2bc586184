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
#include "base/tls.h"
#include "base/util.h"
#include "bootstrap/hello.h"
#include "bootstrap/rendezvous/message.h"

enum {
    SPARE_CLIENTS = 64, /* beyond the job's own; past that, the oldest silent one is dropped */
    EVENTS_AT_ONCE = 64,
    /* TCP's own pauses would grow to a minute, and so outlast an outage. */
    ATTEMPT_SECONDS = 4,
};

enum phase { CONNECTING, SECURING, AWAITING_ANSWER, AWAITING_CHOICE, AWAITING_NAME, AWAITING_KEY };

struct lp_handshake {
    TAILQ_ENTRY(lp_handshake) link;
    int fd; /* -1 once it has ended */
    enum phase phase;
    struct lp_connection connection; /* of a client */
    struct lp_dial *dial;            /* NULL if it is cancelled, or the other end dialled */
    struct lp_route *route;
    struct lp_hello_reader reader;
};

struct lp_connector {
    const struct lp_peers *peers;
    int keepalive;
    struct lp_connector_handler handler;
    int epoll; /* an event's data is a handshake, or NULL for the listeners */
    LIST_HEAD(, lp_dial) dials;
    TAILQ_HEAD(, lp_handshake) handshakes; /* oldest first */
    uint32_t serial;
    uint8_t taken[]; /* by peer: a bit for each channel */
};

/* ---- Handshakes ---- */

/* NULL, with errno set and the socket closed, if it cannot. */
static struct lp_handshake *handshake_begin(struct lp_connector *connector, int fd,
                                            enum phase phase)
{
    struct lp_handshake *handshake = lp_allocate(1, sizeof *handshake);
    struct epoll_event event = {phase == CONNECTING ? EPOLLOUT : EPOLLIN, {.ptr = handshake}};
    enum lp_tls_role role = phase == CONNECTING ? LP_TLS_CLIENT : LP_TLS_SERVER;
    if (!handshake || lp_tls_begin(fd, &connector->peers->key, role) != 0 ||
        epoll_ctl(connector->epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        free(handshake);
        lp_fd_close(&fd);
        errno = ENOMEM;
        return NULL;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    *handshake = (struct lp_handshake){.fd = fd, .phase = phase};
    TAILQ_INSERT_TAIL(&connector->handshakes, handshake, link);
    return handshake;
}

static void handshake_leave_dial(struct lp_handshake *handshake)
{
    if (handshake->dial) {
        handshake->route->attempt = NULL;
        handshake->route->accepted_at = 0;
    }
    handshake->dial = NULL;
}

/* Hands over the socket. The struct is freed later, since an event may still point to it. */
static int handshake_end(struct lp_connector *connector, struct lp_handshake *handshake)
{
    int fd = handshake->fd;
    epoll_ctl(connector->epoll, EPOLL_CTL_DEL, fd, NULL);
    handshake->fd = -1;
    handshake_leave_dial(handshake);
    return fd;
}

static void handshake_drop(struct lp_connector *connector, struct lp_handshake *handshake)
{
    int fd = handshake_end(connector, handshake);
    lp_fd_close(&fd);
}

static void handshakes_sweep(struct lp_connector *connector)
{
    struct lp_handshake *next = NULL;
    for (struct lp_handshake *handshake = TAILQ_FIRST(&connector->handshakes); handshake;
         handshake = next) {
        next = TAILQ_NEXT(handshake, link);
        if (handshake->fd < 0) {
            TAILQ_REMOVE(&connector->handshakes, handshake, link);
            free(handshake);
        }
    }
}

static int send_hello(const struct lp_connector *connector, const struct lp_handshake *handshake,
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

static void handshake_succeed(struct lp_connector *connector, struct lp_handshake *handshake)
{
    struct lp_connection connection = handshake->connection;
    struct lp_connected connected = {
        connection,
        .keepalive = connector->keepalive,
        .is_client = handshake->phase != AWAITING_KEY,
        .serial = is_chooser(connector, connection) ? ++connector->serial
                                                    : handshake->reader.hello.serial,
    };
    connected.fd = handshake_end(connector, handshake);
    connector->taken[connection.peer] |= (uint8_t)((connection.rail == 0) << connection.channel);
    connector->handler.connected(connector->handler.context, &connected);
}

/* ---- Connections from this rank ---- */

static void route_failed(struct lp_dial *dial, struct lp_route *route, int cause)
{
    lp_dial_note_failure(dial, route, cause);
    if (lp_socket_is_own_limit(cause)) {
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
    lp_socket_keep_alive(fd, ATTEMPT_SECONDS / 2);
    lp_socket_limit_silence(fd, ATTEMPT_SECONDS);
    return connect(fd, (struct sockaddr *)&address, lp_address_to_socket(to, &address)) == 0 ||
           errno == EINPROGRESS;
}

static void attempt_route(struct lp_dial *dial, uint32_t number)
{
    const struct lp_address *to = &dial->addresses.at[number];
    struct lp_route *route = &dial->routes[number];
    int fd = lp_fd_adopt(socket(to->family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0 || !start_connecting(fd, dial, to)) {
        route_failed(dial, route, errno);
        lp_fd_close(&fd);
        return;
    }
    route->attempt = handshake_begin(dial->connector, fd, CONNECTING);
    if (!route->attempt) {
        route_failed(dial, route, errno);
        return;
    }
    route->attempt->connection = dial->connection;
    route->attempt->dial = dial;
    route->attempt->route = route;
}

/* The peer may take a connection as soon as it has the key, so one that far is left to finish. */
static void drop_attempts(struct lp_dial *dial)
{
    for (uint32_t number = 0; number < dial->started; number++) {
        struct lp_handshake *handshake = dial->routes[number].attempt;
        if (handshake && handshake->phase != AWAITING_CHOICE)
            handshake_drop(dial->connector, handshake);
    }
}

/* This and the next three return 0, EAGAIN, or why the handshake has failed. */
static int send_key(struct lp_connector *connector, struct lp_handshake *handshake)
{
    struct lp_connection connection = handshake->connection;
    /* The peer may take it from now on, and then only a control link could be dialled again. */
    if (connection.channel != LP_CONTROL_CHANNEL)
        lp_socket_keep_alive(handshake->fd, connector->keepalive);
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

/* Takes it through the handshake of TLS, if there is one, and names the server. */
static int send_name(struct lp_connector *connector, struct lp_handshake *handshake)
{
    bool has_just_connected = handshake->phase == CONNECTING;
    if (has_just_connected) {
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = handshake};
        epoll_ctl(connector->epoll, EPOLL_CTL_MOD, handshake->fd, &event);
        handshake->phase = SECURING;
    }
    int status = lp_tls_handshake(handshake->fd);
    if (status == 0) {
        handshake->phase = AWAITING_ANSWER;
        status = send_hello(connector, handshake,
                            &connector->peers->info[handshake->connection.peer].name);
    }
    if (has_just_connected && (status == 0 || status == EAGAIN))
        lp_dial_note_accepted(handshake->dial, handshake->route);
    return status;
}

static int advance_as_client(struct lp_connector *connector, struct lp_handshake *handshake)
{
    const union lp_peer_info *server = &connector->peers->info[handshake->connection.peer];
    if (handshake->phase < AWAITING_ANSWER)
        return send_name(connector, handshake);
    int status = lp_hello_receive(handshake->fd, &handshake->reader, &server->answer);
    if (status != 0)
        return status;
    if (handshake->phase == AWAITING_ANSWER)
        return send_key(connector, handshake);
    handshake_succeed(connector, handshake);
    return 0;
}

/* ---- Connections to this rank ---- */

/* As lp_tls_handshake. A client that differs in having a key is told so, as a rendezvous would. */
static int check_key(const struct lp_key *key, int fd)
{
    int status = !key->is_set && lp_tls_is_offered(fd) ? ENOMSG : lp_tls_handshake(fd);
    if (status == ENOMSG) {
        lp_tls_abandon(fd);
        lp_rendezvous_send_bare(fd, key->is_set ? LP_RENDEZVOUS_KEY_NEEDED : LP_RENDEZVOUS_WELCOME);
    }
    return status;
}

static int advance_as_server(struct lp_connector *connector, struct lp_handshake *handshake)
{
    const struct lp_peers *peers = connector->peers;
    const union lp_peer_info *mine = &peers->info[peers->rank];
    bool is_first = handshake->phase == AWAITING_NAME;
    int status = is_first ? check_key(&peers->key, handshake->fd) : 0;
    if (status == 0)
        status = lp_hello_receive(handshake->fd, &handshake->reader,
                                  is_first ? &mine->name : &mine->key);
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
    struct lp_handshake *oldest = NULL;
    struct lp_handshake *handshake = NULL;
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
        } else if (lp_socket_is_own_limit(errno)) {
            lp_fail_errno("cannot accept a connection");
            epoll_ctl(connector->epoll, EPOLL_CTL_DEL, listener, NULL); /* or it would spin */
            connector->handler.failed(connector->handler.context);
        }
    }
}

/* ---- The connector ---- */

static void handshake_advance(struct lp_connector *connector, struct lp_handshake *handshake)
{
    int status = handshake->phase < AWAITING_NAME ? advance_as_client(connector, handshake)
                                                  : advance_as_server(connector, handshake);
    if (status == 0 || status == EAGAIN)
        return;
    /* The rendezvous has shown that the peer holds the key, so this is someone else. */
    if (status == EKEYREJECTED || status == ENOMSG || status == EBADMSG)
        status = EPROTO;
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
        struct lp_handshake *handshake = events[i].data.ptr;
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
    LIST_FOREACH (dial, &connector->dials, link) {
        for (uint32_t route = 0; route < dial->addresses.count; route++) {
            if (lp_dial_is_due(dial, route))
                attempt_route(dial, route);
        }
    }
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
        if (listener >= 0 && created->keepalive == 0)
            created->keepalive = lp_socket_usual_keepalive(listener);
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
        lp_connector_cancel(&dial);
    }
    struct lp_handshake *handshake = NULL;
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
        dial->peers = connector->peers;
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

void lp_connector_cancel(struct lp_dial **dial)
{
    if (!*dial)
        return;
    drop_attempts(*dial);
    for (uint32_t number = 0; number < (*dial)->started; number++) {
        if ((*dial)->routes[number].attempt)
            handshake_leave_dial((*dial)->routes[number].attempt);
    }
    LIST_REMOVE(*dial, link);
    free(*dial);
    *dial = NULL;
}
