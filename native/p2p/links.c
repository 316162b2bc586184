#include "p2p/links.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/socket.h"
#include "base/tls.h"

/* Frames that travel outside the socket may arrive a little after it has closed. */
static const double hang_up_grace = 1.0;
/* For how long after a link's end the news may come that its peer has left. */
static const double goodbye_seconds = 2.5;

lpcoll_result lp_p2p_links_init(struct lp_p2p_links *links, const struct lp_engine *engine)
{
    size_t size = (size_t)engine->topology.size;
    *links = (struct lp_p2p_links){.ends = lp_allocate(size, sizeof *links->ends)};
    if (!links->ends)
        return LPCOLL_ERROR_SYSTEM;
    return lp_links_init(&links->set, &engine->peers, engine->topology.host_of, engine->monitor,
                         LP_P2P_CHANNEL);
}

void lp_p2p_links_close(struct lp_p2p_links *links)
{
    for (int peer = 0; peer < links->set.size; peer++)
        free(links->ends[peer].why);
    lp_links_close(&links->set);
    free(links->ends);
    *links = (struct lp_p2p_links){0};
}

/* A socket that was reset shows nothing of the peer. */
static bool has_left(const struct lp_p2p_links *links, int peer)
{
    return lp_monitor_has_ended(links->set.monitor, peer) ||
           lp_socket_was_closed(links->set.to[peer].fd);
}

static bool is_drained(struct lp_p2p_links *links, int peer, lpcoll_result received)
{
    struct lp_p2p_link_end *end = &links->ends[peer];
    if (!end->has_hung_up || (end->quiet_since == 0 && !has_left(links, peer)))
        return false;
    if (end->quiet_since == 0 || received != LPCOLL_PENDING)
        end->quiet_since = lp_running_time();
    return lp_running_time() - end->quiet_since > hang_up_grace;
}

static void note_if_gone(struct lp_p2p_links *links, int peer)
{
    if (links->set.to[peer].state == LP_LINK_GONE && links->ends[peer].gone_since == 0)
        links->ends[peer].gone_since = lp_running_time();
}

/* For the result of an attempt to receive on a link that is ready. */
static lpcoll_result note_result(struct lp_p2p_links *links, int peer, lpcoll_result result,
                                 bool *progressed)
{
    /* A peer may leave when it is done. That is an error only for a message that needs it. */
    if (result == LPCOLL_ERROR_PEER && lpcoll_last_error_rank() == peer) {
        links->ends[peer].why = strdup(lpcoll_last_error());
    } else if (!is_drained(links, peer, result)) {
        *progressed |= result == LPCOLL_SUCCESS;
        return result;
    }
    *progressed = true;
    links->set.to[peer].state = LP_LINK_GONE;
    note_if_gone(links, peer);
    return LPCOLL_PENDING;
}

lpcoll_result lp_p2p_links_receive(struct lp_p2p_links *links, int peer, struct lp_bytes *frame,
                                   bool *progressed)
{
    if (links->set.to[peer].state == LP_LINK_READY)
        return note_result(links, peer,
                           lp_link_receive(&links->set, peer, 0, &frame->data, &frame->size),
                           progressed);
    LP_TRY(lp_links_advance(&links->set, peer, progressed));
    note_if_gone(links, peer);
    return LPCOLL_PENDING;
}

lpcoll_result lp_p2p_links_peek(struct lp_p2p_links *links, int peer, struct lp_bytes *frame,
                                bool *progressed)
{
    if (links->set.to[peer].state != LP_LINK_READY)
        return LPCOLL_PENDING;
    lpcoll_result result = lp_link_peek(&links->set, peer, &frame->data, &frame->size);
    /* A head whose rest never comes must not keep the link from ending. */
    return result == LPCOLL_SUCCESS ? result : note_result(links, peer, result, progressed);
}

lpcoll_result lp_p2p_links_receive_into(struct lp_p2p_links *links, int peer,
                                        struct lp_scatter *scatter, bool *progressed)
{
    lpcoll_result result = lp_link_receive_into(&links->set, peer, scatter, &(const void *){NULL});
    return note_result(links, peer, result, progressed);
}

lpcoll_result lp_p2p_links_explain(const struct lp_p2p_links *links, int peer)
{
    if (has_left(links, peer) && !lp_tls_is_corrupt(links->set.to[peer].fd))
        return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d closed its communicator, or exited", peer);
    if (links->ends[peer].why)
        return lp_fail(LPCOLL_ERROR_PEER, peer, "%s", links->ends[peer].why);
    return lp_links_fail_negotiation(&links->set, peer);
}

int lp_p2p_links_find_broken(const struct lp_p2p_links *links)
{
    for (int peer = 0; peer < links->set.size; peer++) {
        double since = links->ends[peer].gone_since;
        if (since > 0 && lp_running_time() - since > goodbye_seconds && !has_left(links, peer))
            return peer;
    }
    return LP_NO_RANK;
}

bool lp_p2p_links_are_open(const struct lp_p2p_links *links)
{
    for (int peer = 0; peer < links->set.size; peer++) {
        /* Beside a socket that was reset, a link would never be found drained. */
        bool was_reset = links->ends[peer].has_hung_up && links->ends[peer].quiet_since == 0;
        /* A peer may finish its side of a negotiation, send and leave, before this side has. */
        enum lp_link_state state = links->set.to[peer].state;
        if ((state == LP_LINK_READY && !was_reset) || state == LP_LINK_NEGOTIATING)
            return true;
    }
    return false;
}

/* ---- Sleeping ---- */

struct pollfd *lp_p2p_links_allocate_events(const struct lp_p2p_links *links)
{
    size_t count = (2 + LP_MOST_RAILS) * (size_t)links->set.size + LP_LINKS_MOST_SENDING_EVENTS + 2;
    return lp_allocate(count, sizeof(struct pollfd));
}

lpcoll_result lp_p2p_links_arm(struct lp_p2p_links *links, struct lp_events *events)
{
    struct lp_links *set = &links->set;
    for (int peer = 0; peer < set->size; peer++) {
        const struct lp_link *link = &set->to[peer];
        if (link->state != LP_LINK_READY)
            continue;
        LP_TRY(lp_link_arm(set, peer, &events->at[events->count++]));
        /* A transport that sends on sockets finds their end itself, behind the last frame. */
        if (!links->ends[peer].has_hung_up && !link->rails[0].transport->ops->sends_on_socket)
            events->at[events->count++] = (struct pollfd){link->fd, POLLRDHUP, 0};
    }
    LP_TRY(lp_links_arm_sending(set, events->at, &events->count));
    return lp_links_arm(set, events->at, &events->count);
}

static void note_hang_up(struct lp_p2p_links *links, int fd)
{
    for (int peer = 0; peer < links->set.size; peer++) {
        if (links->set.to[peer].state == LP_LINK_READY && links->set.to[peer].fd == fd)
            links->ends[peer].has_hung_up = true;
    }
}

void lp_p2p_links_disarm(struct lp_p2p_links *links, const struct lp_events *events)
{
    for (size_t i = 0; i < events->count; i++) {
        if (events->at[i].revents && events->at[i].events == POLLRDHUP)
            note_hang_up(links, events->at[i].fd);
    }
    lp_links_disarm(&links->set);
}
