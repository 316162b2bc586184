#include "control/sockets.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/socket.h"

static const double first_request_delay = 1.0;
static const double request_period = 0.5;
/* For so long both ends must have dialled in vain. After an outage, a dial connects sooner. */
static const double both_failing_seconds = 1.5;
static const double longest_rail_dial = 10;

/* A pair's socket that is being dialled. Times are running time, and 0 before their event. */
struct lp_pending {
    LIST_ENTRY(lp_pending) link;
    struct lp_dial *dial;
    bool is_wanted; /* by this rank */
    double next_request;
    double first_heard, last_heard; /* the peer's requests */
    double refused_since;
};

struct lp_rail_socket {
    SLIST_ENTRY(lp_rail_socket) link;
    struct lp_connection connection;
    struct lp_dial *dial; /* or NULL */
    int fd;
};

lpcoll_result lp_sockets_init(struct lp_sockets *sockets, struct lp_gossip *gossip)
{
    sockets->to = lp_allocate((size_t)gossip->size, sizeof *sockets->to);
    if (!sockets->to)
        return LPCOLL_ERROR_SYSTEM;
    sockets->gossip = gossip;
    for (int peer = 0; peer < gossip->size; peer++) {
        for (int channel = 0; channel < LP_PAIR_CHANNELS; channel++)
            sockets->to[peer][channel].fd = -1;
    }
    return LPCOLL_SUCCESS;
}

static void stop_dialling(struct lp_socket *socket)
{
    if (!socket->pending)
        return;
    lp_connector_cancel(&socket->pending->dial);
    LIST_REMOVE(socket->pending, link);
    free(socket->pending);
    socket->pending = NULL;
}

void lp_sockets_close(struct lp_sockets *sockets)
{
    for (int peer = 0; sockets->to && peer < sockets->gossip->size; peer++) {
        for (int channel = 0; channel < LP_PAIR_CHANNELS; channel++) {
            stop_dialling(&sockets->to[peer][channel]);
            lp_socket_close(&sockets->to[peer][channel].fd);
        }
    }
    for (struct lp_rail_socket *rail; (rail = SLIST_FIRST(&sockets->rails)); free(rail)) {
        SLIST_REMOVE_HEAD(&sockets->rails, link);
        lp_connector_cancel(&rail->dial);
        lp_socket_close(&rail->fd);
    }
}

/* ---- For all dials ---- */

void lp_request_dial_if_due(struct lp_gossip *gossip, struct lp_connection connection,
                            struct lp_dial_status status, double *next_request)
{
    bool in_vain = status.failed || (!status.accepted && status.seconds > first_request_delay);
    double now = lp_running_time();
    if (in_vain && now >= *next_request) {
        *next_request = now + request_period;
        lp_gossip_request_dial(gossip, connection.peer, (int)connection.channel);
    }
}

void lp_report_unreachable(struct lp_gossip *gossip, const struct lp_dial *dial)
{
    lp_dial_explain(dial);
    lp_fail(LPCOLL_ERROR_PEER, lpcoll_last_error_rank(),
            "%s, and has no connection from it; if it is still running, set LPCOLL_INTERFACE, or "
            "LPCOLL_ADVERTISE behind NAT",
            lpcoll_last_error());
    lp_gossip_report_loss(gossip, lp_error_last());
}

/* ---- Rails ---- */

static struct lp_rail_socket *find_rail(const struct lp_sockets *sockets,
                                        struct lp_connection connection)
{
    struct lp_rail_socket *rail = SLIST_FIRST(&sockets->rails);
    while (rail && memcmp(&rail->connection, &connection, sizeof connection) != 0)
        rail = SLIST_NEXT(rail, link);
    return rail;
}

static struct lp_rail_socket *add_rail(struct lp_sockets *sockets, struct lp_connection connection)
{
    struct lp_rail_socket *rail = lp_allocate(1, sizeof *rail);
    if (rail) {
        *rail = (struct lp_rail_socket){.connection = connection, .fd = -1};
        SLIST_INSERT_HEAD(&sockets->rails, rail, link);
    }
    return rail;
}

lpcoll_result lp_sockets_dial_rail(struct lp_sockets *sockets, struct lp_connection connection,
                                   const struct lp_address *from, const struct lp_address *to)
{
    if (!sockets->to[connection.peer][connection.channel].is_client)
        return LPCOLL_SUCCESS;
    struct lp_rail_socket *rail = add_rail(sockets, connection);
    return rail ? lp_connector_dial_rail(sockets->connector, connection, from, to, &rail->dial)
                : LPCOLL_ERROR_SYSTEM;
}

lpcoll_result lp_sockets_find_rail(const struct lp_sockets *sockets,
                                   struct lp_connection connection, int *fd)
{
    const struct lp_rail_socket *rail = find_rail(sockets, connection);
    if (!rail || rail->dial)
        return LPCOLL_PENDING;
    *fd = rail->fd;
    return rail->fd >= 0 ? LPCOLL_SUCCESS : LPCOLL_ERROR_PEER;
}

static void advance_rail(struct lp_rail_socket *rail)
{
    struct lp_dial_status status = lp_dial_status(rail->dial);
    if (status.failed || status.seconds > longest_rail_dial)
        lp_connector_cancel(&rail->dial);
}

/* ---- A pair's socket ---- */

static lpcoll_result start_dialling(struct lp_sockets *sockets, int peer, enum lp_channel channel)
{
    struct lp_socket *socket = &sockets->to[peer][channel];
    if (!socket->pending) {
        socket->pending = lp_allocate(1, sizeof *socket->pending);
        if (!socket->pending)
            return LPCOLL_ERROR_SYSTEM;
        LIST_INSERT_HEAD(&sockets->pending, socket->pending, link);
    }
    lpcoll_result result =
        lp_connector_dial(sockets->connector, peer, channel, &socket->pending->dial);
    if (result != LPCOLL_SUCCESS)
        stop_dialling(socket);
    return result;
}

lpcoll_result lp_sockets_dial(struct lp_sockets *sockets, int peer, enum lp_channel channel)
{
    struct lp_socket *socket = &sockets->to[peer][channel];
    if (socket->has_connected)
        return LPCOLL_SUCCESS;
    LP_TRY(start_dialling(sockets, peer, channel));
    socket->pending->is_wanted = true;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_sockets_dial_back(struct lp_sockets *sockets, int peer, enum lp_channel channel)
{
    struct lp_socket *socket = &sockets->to[peer][channel];
    if (socket->has_connected)
        return LPCOLL_SUCCESS;
    LP_TRY(start_dialling(sockets, peer, channel));
    socket->pending->last_heard = lp_running_time();
    if (socket->pending->first_heard == 0)
        socket->pending->first_heard = socket->pending->last_heard;
    return LPCOLL_SUCCESS;
}

void lp_sockets_add(struct lp_sockets *sockets, const struct lp_connected *connected)
{
    struct lp_connection connection = connected->connection;
    int fd = connected->fd;
    if (connection.rail > 0) {
        struct lp_rail_socket *rail =
            connected->is_client ? find_rail(sockets, connection) : add_rail(sockets, connection);
        if (rail) {
            lp_connector_cancel(&rail->dial);
            rail->fd = fd;
        } else {
            lp_fd_close(&fd);
        }
        return;
    }
    struct lp_socket *socket = &sockets->to[connection.peer][connection.channel];
    stop_dialling(socket);
    if (socket->has_connected)
        lp_fd_close(&fd);
    else
        *socket = (struct lp_socket){fd, connected->is_client, .has_connected = true};
}

/* Silence and errors on the way may be an outage, unless the peer is heard through other ranks. */
static bool is_hopeless(const struct lp_sockets *sockets, struct lp_pending *pending,
                        struct lp_dial_status status)
{
    double now = lp_running_time();
    if (!status.refused || pending->refused_since == 0)
        pending->refused_since = status.refused ? now : 0;
    const struct lp_gossip *gossip = sockets->gossip;
    if (lp_gossip_is_gone(gossip, pending->dial->connection.peer))
        return status.refused || (!status.accepted && status.seconds > first_request_delay);
    /* While no rank has left, the control links would tell of this one's end. */
    bool may_be_unheard_of =
        lp_notice_is_set(&gossip->departure) || lp_notice_is_set(&gossip->loss);
    if (status.refused && may_be_unheard_of && now - pending->refused_since > LP_DIAL_BACK_SECONDS)
        return true;
    return status.failed && pending->last_heard - pending->first_heard >= both_failing_seconds;
}

static void give_up(struct lp_sockets *sockets, const struct lp_pending *pending)
{
    int peer = pending->dial->connection.peer;
    if (!pending->is_wanted && lp_gossip_is_gone(sockets->gossip, peer))
        return;
    if (lp_gossip_has_closed(sockets->gossip, peer)) {
        lp_fail(LPCOLL_ERROR_PEER, peer,
                "rank %d closed its communicator, or exited, before rank %d connected to it", peer,
                sockets->gossip->rank);
        lp_gossip_report_loss(sockets->gossip, lp_error_last());
    } else {
        lp_report_unreachable(sockets->gossip, pending->dial);
    }
}

static void advance_pending(struct lp_sockets *sockets, struct lp_pending *pending)
{
    struct lp_connection connection = pending->dial->connection;
    struct lp_socket *socket = &sockets->to[connection.peer][connection.channel];
    struct lp_dial_status status = lp_dial_status(pending->dial);
    if (!is_hopeless(sockets, pending, status)) {
        lp_request_dial_if_due(sockets->gossip, connection, status, &pending->next_request);
        return;
    }
    if (connection.channel != LP_MEMBERSHIP_CHANNEL)
        give_up(sockets, pending);
    socket->is_unreachable = true;
    stop_dialling(socket);
}

void lp_sockets_advance(struct lp_sockets *sockets)
{
    struct lp_pending *next = NULL;
    for (struct lp_pending *pending = LIST_FIRST(&sockets->pending); pending; pending = next) {
        next = LIST_NEXT(pending, link);
        advance_pending(sockets, pending);
    }
    struct lp_rail_socket *rail = NULL;
    SLIST_FOREACH(rail, &sockets->rails, link)
    {
        if (rail->dial)
            advance_rail(rail);
    }
}

bool lp_sockets_are_exhausted(const struct lp_sockets *sockets, int peer, enum lp_channel channel)
{
    const struct lp_rail_socket *rail = NULL;
    SLIST_FOREACH(rail, &sockets->rails, link)
    {
        if (rail->connection.peer == peer && rail->connection.channel == channel &&
            !lp_socket_is_exhausted(rail->fd))
            return false;
    }
    return lp_socket_is_exhausted(sockets->to[peer][channel].fd);
}

static int count_payload_sockets(const struct lp_sockets *sockets, int peer, bool (*test)(int fd))
{
    int count = 0;
    for (int channel = 0; channel < LP_PAYLOAD_CHANNELS; channel++) {
        int fd = sockets->to[peer][channel].fd;
        count += fd >= 0 && (!test || test(fd));
    }
    return count;
}

bool lp_sockets_exist(const struct lp_sockets *sockets, int peer)
{
    return count_payload_sockets(sockets, peer, NULL) > 0;
}

bool lp_sockets_have_hung_up(const struct lp_sockets *sockets, int peer)
{
    return count_payload_sockets(sockets, peer, lp_socket_has_hung_up) ==
           count_payload_sockets(sockets, peer, NULL);
}

bool lp_sockets_were_closed(const struct lp_sockets *sockets, int peer)
{
    return count_payload_sockets(sockets, peer, lp_socket_was_closed) > 0;
}
