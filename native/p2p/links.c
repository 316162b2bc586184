#include "p2p/links.h"

#include <stdlib.h>

#include "base/clock.h"

/* Frames that travel outside the socket may arrive a little after it has closed. */
static const double hang_up_grace = 1.0;

lpcoll_result lp_p2p_links_init(struct lp_p2p_links *links, const struct lp_engine *engine)
{
    size_t size = (size_t)engine->topology.size;
    size_t most_events = (2 + LP_MOST_RAILS) * size + LP_LINKS_MOST_SENDING_EVENTS + 1;
    *links = (struct lp_p2p_links){.hung_up_at = lp_allocate(size, sizeof *links->hung_up_at),
                                   .events = lp_allocate(most_events, sizeof *links->events),
                                   .event_peers = lp_allocate(most_events, sizeof(int))};
    if (!links->hung_up_at || !links->events || !links->event_peers)
        return LPCOLL_ERROR_SYSTEM;
    return lp_links_init(&links->set, &engine->peers, engine->topology.host_of, engine->monitor,
                         LP_P2P_CHANNEL);
}

void lp_p2p_links_close(struct lp_p2p_links *links)
{
    lp_links_close(&links->set);
    free(links->hung_up_at);
    free(links->events);
    free(links->event_peers);
    *links = (struct lp_p2p_links){0};
}

lpcoll_result lp_p2p_links_receive(struct lp_p2p_links *links, int peer, struct lp_bytes *frame,
                                   bool *progressed)
{
    struct lp_link *link = &links->set.to[peer];
    if (link->state != LP_LINK_READY) {
        LP_TRY(lp_links_advance(&links->set, peer, progressed));
        return LPCOLL_PENDING;
    }
    lpcoll_result result = lp_link_receive(&links->set, peer, 0, &frame->data, &frame->size);
    double *hung_up_at = &links->hung_up_at[peer];
    if (result == LPCOLL_SUCCESS && *hung_up_at > 0)
        *hung_up_at = lp_now();

    /* A peer may leave when it is done. That is an error only for a message that needs it. */
    bool broken = result == LPCOLL_ERROR_PEER && lpcoll_last_error_rank() == peer;
    bool drained =
        result == LPCOLL_PENDING && *hung_up_at > 0 && lp_now() - *hung_up_at > hang_up_grace;
    *progressed |= result == LPCOLL_SUCCESS || broken || drained;
    if (!broken && !drained)
        return result;
    link->state = LP_LINK_GONE;
    return LPCOLL_PENDING;
}

/* ---- Sleeping ---- */

lpcoll_result lp_p2p_links_arm(struct lp_p2p_links *links, struct lp_events *events)
{
    struct lp_links *set = &links->set;
    for (int peer = 0; peer < set->size; peer++) {
        const struct lp_link *link = &set->to[peer];
        if (link->state != LP_LINK_READY)
            continue;
        LP_TRY(lp_link_arm(set, peer, &events->at[events->count++]));
        if (links->hung_up_at[peer] == 0) {
            links->event_peers[events->count] = peer;
            events->at[events->count++] = (struct pollfd){link->fd, POLLRDHUP, 0};
        }
    }
    LP_TRY(lp_links_arm_sending(set, events->at, &events->count));
    return lp_links_arm(set, events->at, &events->count);
}

void lp_p2p_links_disarm(struct lp_p2p_links *links, const struct lp_events *events)
{
    for (size_t i = 0; i < events->count; i++) {
        if (events->at[i].revents && events->at[i].events == POLLRDHUP)
            links->hung_up_at[links->event_peers[i]] = lp_now();
    }
    lp_links_disarm(&links->set);
}
