#include "link/links.h"

#include <stdlib.h>

#include "base/util.h"
#include "link/negotiation.h"

/* ---- Connecting ---- */

lpcoll_result lp_links_want(struct lp_links *links, int peer)
{
    if (links->to[peer].state != LP_LINK_UNUSED)
        return LPCOLL_SUCCESS;
    links->to[peer].state = LP_LINK_WANTED;
    bool peer_dials = links->channel == LP_DATA_CHANNEL && peer > links->peers->rank;
    return peer_dials ? LPCOLL_SUCCESS : lp_monitor_dial(links->monitor, peer, links->channel);
}

static lpcoll_result begin_negotiation(struct lp_links *links, int peer, int fd)
{
    struct lp_link *link = &links->to[peer];
    link->negotiation = lp_allocate(1, sizeof *link->negotiation);
    if (!link->negotiation)
        return LPCOLL_ERROR_SYSTEM;
    *link->negotiation = (struct lp_negotiation){
        .peers = links->peers,
        .monitor = links->monitor,
        .transports = &links->transports,
        .peer = peer,
        .passed_over = &link->passed_over,
    };
    link->fd = fd;
    link->state = LP_LINK_NEGOTIATING;
    links->negotiations++;
    return lp_negotiation_begin(link->negotiation, fd);
}

static void end_negotiation(struct lp_links *links, struct lp_link *link)
{
    struct lp_negotiation *negotiation = link->negotiation;
    if (negotiation->state == LP_NEGOTIATION_AGREED) {
        link->state = LP_LINK_READY;
        link->transport = negotiation->transport;
        link->kind = 1U << negotiation->kind;
        links->kinds_used |= link->kind;
    } else {
        link->state = LP_LINK_GONE;
        lp_negotiation_withdraw(negotiation);
    }
    free(negotiation);
    link->negotiation = NULL;
    if (--links->negotiations == 0)
        lp_transport_set_keep(&links->transports, links->kinds_used);
}

lpcoll_result lp_links_advance(struct lp_links *links, int peer, bool *progressed)
{
    struct lp_link *link = &links->to[peer];
    if (link->state < LP_LINK_NEGOTIATING) {
        int fd = lp_monitor_socket(links->monitor, peer, links->channel);
        if (fd < 0)
            return LPCOLL_SUCCESS;
        *progressed = true;
        LP_TRY(begin_negotiation(links, peer, fd));
    } else if (link->negotiation) {
        LP_TRY(lp_negotiation_advance(link->negotiation, progressed));
    }
    if (link->negotiation && link->negotiation->state >= LP_NEGOTIATION_AGREED) {
        *progressed = true;
        end_negotiation(links, link);
    }
    return LPCOLL_SUCCESS;
}

/* ---- Background work and sleep ---- */

/* The failure of a link that is only being tried is left to its negotiation. */
static bool failed_in_negotiation(const struct lp_links *links)
{
    int peer = lpcoll_last_error_rank();
    return peer != LP_NO_RANK && links->to[peer].negotiation;
}

lpcoll_result lp_links_progress(struct lp_links *links)
{
    lpcoll_result all = LPCOLL_SUCCESS;
    for (int i = 0; i < links->transports.count; i++) {
        struct lp_transport *transport = links->transports.open[i];
        lpcoll_result result = transport->ops->progress(transport);
        if (result > LPCOLL_PENDING && !failed_in_negotiation(links))
            return result;
        if (result != LPCOLL_SUCCESS)
            all = LPCOLL_PENDING;
    }
    return all;
}

lpcoll_result lp_links_arm(struct lp_links *links, struct pollfd *events, size_t *count)
{
    for (int peer = 0; links->negotiations > 0 && peer < links->size; peer++) {
        if (links->to[peer].negotiation)
            LP_TRY(lp_negotiation_arm(links->to[peer].negotiation, events, count));
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_links_arm_sending(struct lp_links *links, struct pollfd *events, size_t *count)
{
    for (int i = 0; i < links->transports.count; i++) {
        struct lp_transport *transport = links->transports.open[i];
        LP_TRY(transport->ops->arm_send(transport, events, count));
    }
    return LPCOLL_SUCCESS;
}

void lp_links_disarm(struct lp_links *links)
{
    for (int i = 0; i < links->transports.count; i++) {
        struct lp_transport *transport = links->transports.open[i];
        if (transport->ops->disarm)
            transport->ops->disarm(transport);
    }
}

/* ---- Sending without a copy ---- */

void lp_links_pin(struct lp_links *links, const void *memory, size_t bytes, size_t traffic)
{
    for (int i = 0; i < links->transports.count; i++) {
        struct lp_transport *transport = links->transports.open[i];
        if (transport->ops->pin)
            transport->ops->pin(transport, memory, bytes, traffic);
    }
}

bool lp_links_are_reading(struct lp_links *links, const void *memory, size_t bytes)
{
    for (int i = 0; i < links->transports.count; i++) {
        struct lp_transport *transport = links->transports.open[i];
        if (transport->ops->is_reading && transport->ops->is_reading(transport, memory, bytes))
            return true;
    }
    return false;
}

void lp_links_unpin(struct lp_links *links)
{
    for (int i = 0; i < links->transports.count; i++) {
        struct lp_transport *transport = links->transports.open[i];
        if (transport->ops->unpin)
            transport->ops->unpin(transport);
    }
}

/* ---- The set ---- */

struct lp_capacity lp_links_capacity(const struct lp_links *links)
{
    const int *host_of = links->transports.config.host_of;
    struct lp_capacity capacity = {.numa_node = LP_NO_NUMA_NODE};
    bool is_first = true;
    for (int peer = 0; peer < links->size; peer++) {
        const struct lp_link *link = &links->to[peer];
        if (link->state != LP_LINK_READY || host_of[peer] == host_of[links->peers->rank])
            continue;
        double rate = 0;
        for (const struct lp_rail *rail = link->rails; rail < link->rails + link->rail_count;
             rail++) {
            rate += 1e6 * LP_MIN(rail->mine.megabits, rail->theirs.megabits);
            bool same_node = is_first || rail->mine.numa_node == capacity.numa_node;
            capacity.numa_node = same_node ? rail->mine.numa_node : LP_NO_NUMA_NODE;
            is_first = false;
        }
        if (rate > capacity.bits_per_second ||
            (rate == capacity.bits_per_second && link->rail_count > capacity.rails)) {
            capacity.bits_per_second = rate;
            capacity.rails = link->rail_count;
        }
    }
    return capacity;
}

lpcoll_result lp_links_init(struct lp_links *links, const struct lp_peers *peers,
                            const int *host_of, struct lp_monitor *monitor, enum lp_channel channel)
{
    *links = (struct lp_links){
        .to = lp_allocate((size_t)peers->size, sizeof *links->to),
        .transports.config = {peers->rank, peers->size, host_of,
                              .round_trip = peers->info[peers->rank].network.round_trip},
        .peers = peers,
        .monitor = monitor,
        .channel = channel,
    };
    if (!links->to)
        return LPCOLL_ERROR_SYSTEM;
    links->size = peers->size;
    if (links->size > 1 || peers->transport_kind == LP_ANY_TRANSPORT)
        return LPCOLL_SUCCESS;

    /* A lone rank needs no transport, but a mistaken choice should not wait for the big run. */
    struct lp_transport *transport = NULL;
    LP_TRY(lp_transport_set_get(&links->transports, peers->transport_kind, &transport));
    lp_transport_set_keep(&links->transports, 0);
    return LPCOLL_SUCCESS;
}

void lp_links_close(struct lp_links *links)
{
    for (int peer = 0; peer < links->size; peer++) {
        if (links->to[peer].negotiation)
            end_negotiation(links, &links->to[peer]);
        free(links->to[peer].passed_over);
    }
    lp_transport_set_keep(&links->transports, 0);
    free(links->to);
    *links = (struct lp_links){0};
}
