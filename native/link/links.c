#include "link/links.h"

#include <stdlib.h>

#include "base/environment.h"
#include "base/tls.h"
#include "base/util.h"
#include "link/stripe.h"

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
        .connection = {peer, links->channel, 0},
        .notes = &link->notes,
    };
    link->fd = fd;
    link->state = LP_LINK_NEGOTIATING;
    links->negotiations++;
    return lp_negotiation_begin(link->negotiation, fd);
}

static lpcoll_result take_rails(struct lp_links *links, struct lp_link *link)
{
    const struct lp_negotiation *negotiation = link->negotiation;
    int count = negotiation->pairing.rails;
    link->rails = lp_allocate((size_t)count, sizeof *link->rails);
    if (!link->rails)
        return LPCOLL_ERROR_SYSTEM;
    memcpy(link->rails, negotiation->rails, (size_t)count * sizeof *link->rails);
    link->transport = count > 1 ? lp_stripe_create(link->rails, count) : link->rails[0].transport;
    if (!link->transport)
        return LPCOLL_ERROR_SYSTEM;
    for (int i = 0; i < count; i++)
        lp_transport_set_use(&links->transports, link->rails[i].transport);
    link->rail_count = count;
    link->host_paths = LP_MAX(count, negotiation->pairing.parallel);
    link->kind = 1U << negotiation->kind;
    link->state = LP_LINK_READY;
    return LPCOLL_SUCCESS;
}

static void end_negotiation(struct lp_links *links, struct lp_link *link)
{
    if (link->state != LP_LINK_READY) {
        link->state = LP_LINK_GONE;
        lp_negotiation_withdraw(link->negotiation);
    }
    free(link->negotiation);
    link->negotiation = NULL;
    if (--links->negotiations == 0)
        lp_transport_set_trim(&links->transports);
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
        if (link->negotiation->state == LP_NEGOTIATION_AGREED)
            LP_TRY(take_rails(links, link));
        end_negotiation(links, link);
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_links_fail_negotiation(const struct lp_links *links, int peer)
{
    int rank = links->peers->rank;
    if (lp_tls_is_corrupt(links->to[peer].fd))
        return lp_tls_fail_corrupt(rank, peer);
    return lp_fail(LPCOLL_ERROR_PEER, peer,
                   "the connection between ranks %d and %d was closed or reset as they chose a "
                   "transport",
                   LP_MIN(rank, peer), LP_MAX(rank, peer));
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
    links->are_read = false;
    for (int i = 0; i < links->transports.count; i++) {
        struct lp_transport *transport = links->transports.open[i];
        lpcoll_result result = transport->ops->progress(transport);
        /* Only where peers read this rank's memory can they take ahead. */
        links->are_read |= result == LPCOLL_PENDING && transport->ops->taken_ahead;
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

bool lp_link_add_pinners(const struct lp_links *links, int peer, struct lp_pinners *pinners)
{
    const struct lp_link *link = &links->to[peer];
    if (!link->transport->ops->is_reading)
        return false;
    for (const struct lp_rail *rail = link->rails; rail < link->rails + link->rail_count; rail++) {
        int place = 0;
        while (place < pinners->count && pinners->at[place] != rail->transport)
            place++;
        pinners->at[place] = rail->transport;
        pinners->count += place == pinners->count;
    }
    return true;
}

void lp_pinners_pin(const struct lp_pinners *pinners, const void *memory, size_t bytes,
                    size_t traffic)
{
    for (int i = 0; i < pinners->count; i++)
        pinners->at[i]->ops->pin(pinners->at[i], memory, bytes, traffic / (size_t)pinners->count);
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

void lp_link_describe_rails(const struct lp_link *link, char text[LP_RAILS_TEXT_BYTES])
{
    *text = '\0';
    if (link->rail_count == 1 && !link->transport->ops->list_paths)
        return;
    for (int i = 0; i < link->rail_count; i++)
        text += sprintf(text, "%s%s to %s", i ? ", " : "", link->rails[i].mine.name,
                        link->rails[i].theirs.name);
}

struct lp_capacity lp_links_capacity(const struct lp_links *links)
{
    const int *host_of = links->transports.config.host_of;
    int host = host_of[links->peers->rank];
    int local_ranks = 0;
    for (int rank = 0; rank < links->size; rank++)
        local_ranks += host_of[rank] == host;

    struct lp_capacity capacity = {.numa_node = LP_NO_NUMA_NODE};
    for (int peer = 0; peer < links->size; peer++) {
        const struct lp_link *link = &links->to[peer];
        if (link->state != LP_LINK_READY || host_of[peer] == host)
            continue;
        double rate = 0;
        for (const struct lp_rail *rail = link->rails; rail < link->rails + link->rail_count;
             rail++) {
            rate += 1e6 * lp_rail_megabits(rail);
            bool same_node = !capacity.has_links || rail->mine.numa_node == capacity.numa_node;
            capacity.numa_node = same_node ? rail->mine.numa_node : LP_NO_NUMA_NODE;
            capacity.has_links = true;
        }
        rate /= LP_MAX((double)local_ranks * link->rail_count / link->host_paths, 1);
        if (rate >= capacity.bits_per_second) {
            capacity.bits_per_second = rate;
            capacity.on_sockets = link->rails[0].transport->ops->sends_on_socket;
        }
    }
    return capacity;
}

static lpcoll_result read_cma_setting(enum lp_cma *cma)
{
    const char *setting = lp_option_or_environment(NULL, "LPCOLL_SHM_CMA");
    if (!setting || lp_text_is(setting, "auto"))
        *cma = LP_CMA_WHERE_FASTER;
    else if (lp_text_is(setting, "0") || lp_text_is(setting, "1"))
        *cma = lp_text_is(setting, "1") ? LP_CMA_WHERE_ALLOWED : LP_CMA_NEVER;
    else
        return lp_fail_argument("LPCOLL_SHM_CMA is '%s'; it must be 0, 1 or auto", setting);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_links_init(struct lp_links *links, const struct lp_peers *peers,
                            const int *host_of, struct lp_monitor *monitor, enum lp_channel channel)
{
    *links = (struct lp_links){
        .to = lp_allocate((size_t)peers->size, sizeof *links->to),
        .transports.config = {peers->rank, peers->size, host_of,
                              .round_trip = peers->info[peers->rank].network.round_trip,
                              .independent_peers = channel == LP_P2P_CHANNEL},
        .peers = peers,
        .monitor = monitor,
        .channel = channel,
    };
    if (!links->to)
        return LPCOLL_ERROR_SYSTEM;
    links->size = peers->size;
    LP_TRY(read_cma_setting(&links->transports.config.cma));
    if (links->size > 1 || peers->transport_kind == LP_ANY_TRANSPORT)
        return LPCOLL_SUCCESS;

    /* A lone rank needs no transport, but a mistaken choice should not wait for the big run. */
    struct lp_transport *transport = NULL;
    LP_TRY(lp_transport_set_get(&links->transports, peers->transport_kind, 0, 1, &transport));
    lp_transport_set_trim(&links->transports);
    return LPCOLL_SUCCESS;
}

void lp_links_close(struct lp_links *links)
{
    for (int peer = 0; peer < links->size; peer++) {
        struct lp_link *link = &links->to[peer];
        if (link->negotiation)
            end_negotiation(links, link);
        if (link->rail_count > 1)
            link->transport->ops->close(link->transport);
        free(link->rails);
        free(link->notes.passed_over);
        free(link->notes.failed_rails);
    }
    if (links->monitor)
        lp_transport_set_close(&links->transports, lp_monitor_has_failed(links->monitor));
    free(links->to);
    *links = (struct lp_links){0};
}
