#include "p2p/links.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/fd.h"

/* Frames that travel outside the socket may arrive a little after it has closed. */
static const double hang_up_grace = 1.0;

lpcoll_result lp_lines_init(struct lp_lines *lines, const struct lp_engine *engine)
{
    size_t size = (size_t)engine->topology.size;
    size_t most_events = 2 * size + LP_TRANSPORT_COUNT + 1;
    *lines = (struct lp_lines){.hung_up_at = lp_allocate(size, sizeof *lines->hung_up_at),
                               .events = lp_allocate(most_events, sizeof *lines->events),
                               .event_peers = lp_allocate(most_events, sizeof(int))};
    if (!lines->hung_up_at || !lines->events || !lines->event_peers)
        return LPCOLL_ERROR_SYSTEM;
    return lp_links_init(&lines->links, &engine->roster, engine->topology.host_of, engine->monitor,
                         LP_MAIL_CHANNEL);
}

void lp_lines_close(struct lp_lines *lines)
{
    lp_links_close(&lines->links);
    free(lines->hung_up_at);
    free(lines->events);
    free(lines->event_peers);
    *lines = (struct lp_lines){0};
}

lpcoll_result lp_lines_receive(struct lp_lines *lines, int peer, struct lp_bytes *frame,
                               bool *progressed)
{
    struct lp_link *link = &lines->links.to[peer];
    if (link->state != LP_LINK_READY) {
        LP_TRY(lp_links_advance(&lines->links, peer, progressed));
        return LPCOLL_PENDING;
    }
    lpcoll_result result =
        link->transport->ops->receive(link->transport, peer, &frame->data, &frame->size);
    double *hung_up_at = &lines->hung_up_at[peer];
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

static struct pollfd *next_event(struct lp_lines *lines)
{
    return &lines->events[lines->event_count++];
}

lpcoll_result lp_lines_arm(struct lp_lines *lines)
{
    struct lp_links *links = &lines->links;
    lines->event_count = 0;
    *next_event(lines) =
        (struct pollfd){lp_monitor_doorbell(links->monitor, LP_MAIL_CHANNEL), POLLIN, 0};
    for (int peer = 0; peer < links->size; peer++) {
        const struct lp_link *link = &links->to[peer];
        if (link->state != LP_LINK_READY)
            continue;
        LP_TRY(link->transport->ops->arm(link->transport, peer, next_event(lines)));
        if (lines->hung_up_at[peer] == 0) {
            lines->event_peers[lines->event_count] = peer;
            *next_event(lines) = (struct pollfd){link->fd, POLLRDHUP, 0};
        }
    }
    for (int i = 0; i < links->transport_count; i++) {
        struct lp_transport *transport = links->transports[i];
        LP_TRY(transport->ops->arm(transport, LP_SENDING, next_event(lines)));
    }
    return lp_links_arm(links, lines->events, &lines->event_count);
}

void lp_lines_sleep(struct lp_lines *lines, int milliseconds)
{
    if (poll(lines->events, lines->event_count, milliseconds) > 0) {
        if (lines->events[0].revents)
            lp_doorbell_clear(lines->events[0].fd);
        for (size_t i = 0; i < lines->event_count; i++) {
            if (lines->events[i].revents && lines->events[i].events == POLLRDHUP)
                lines->hung_up_at[lines->event_peers[i]] = lp_now();
        }
    }
    lp_links_disarm(&lines->links);
}
