/* A peer may still be in an earlier call. That cannot deadlock: this rank has finished that call,
 * so the peer needs nothing more of it to finish too. */
#include "engine/connect.h"

#include <stdlib.h>

#include "base/util.h"

/* The pairs that connect at one time. */
struct pairs {
    struct lp_links *links;
    struct lp_waiter *waiter;
    int *peers;
    int count;
    bool are_first; /* so no peer is still busy with others */
    int sockets;    /* how many of the first are known to have theirs */
};

static lpcoll_result add_pair(struct pairs *pairs, int peer)
{
    if (peer == pairs->waiter->rank || pairs->links->to[peer].state != LP_LINK_UNUSED)
        return LPCOLL_SUCCESS;
    pairs->peers[pairs->count++] = peer;
    return lp_links_want(pairs->links, peer);
}

/* ---- Waiting ---- */

static lpcoll_result find_sockets(void *context, struct lp_attempt *attempt)
{
    struct pairs *pairs = context;
    struct lp_monitor *monitor = pairs->waiter->monitor;
    attempt->is_unreachable = pairs->are_first;
    for (; pairs->sockets < pairs->count; pairs->sockets++) {
        attempt->peer = pairs->peers[pairs->sockets];
        if (lp_monitor_socket(monitor, attempt->peer, LP_DATA_CHANNEL) < 0)
            return LPCOLL_PENDING;
        attempt->progressed = true;
    }
    attempt->peer = lp_monitor_missing_neighbour(monitor, LP_NO_RANK);
    return attempt->peer == LP_NO_RANK ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

static lpcoll_result negotiate(void *context, struct lp_attempt *attempt)
{
    const struct pairs *pairs = context;
    for (int i = 0; i < pairs->count; i++) {
        int peer = pairs->peers[i];
        LP_TRY(lp_links_advance(pairs->links, peer, &attempt->progressed));
        if (pairs->links->to[peer].state == LP_LINK_GONE)
            return lp_links_fail_negotiation(pairs->links, peer);
        if (pairs->links->to[peer].state != LP_LINK_READY)
            attempt->peer = peer;
    }
    return attempt->peer == LP_NO_RANK ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

static lpcoll_result arm(void *context, struct lp_events *events)
{
    return lp_links_arm(((struct pairs *)context)->links, events->at, &events->count);
}

static void disarm(void *context, const struct lp_events *events)
{
    (void)events;
    lp_links_disarm(((struct pairs *)context)->links);
}

static lpcoll_result await_links(struct pairs *pairs, struct pollfd *events)
{
    static const struct lp_wait_ops sockets = {.attempt = find_sockets};
    static const struct lp_wait_ops negotiations = {negotiate, arm, .disarm = disarm};
    /* A peer that is still starting needs the processor more than this rank needs to spin. */
    struct lp_waiter waiter = *pairs->waiter;
    waiter.backoff = NULL;
    /* With all sockets there, a rank that must refuse tells all its peers before it gives up. */
    LP_TRY(lp_wait(&waiter, &sockets, pairs, NULL));
    return lp_wait(&waiter, &negotiations, pairs, events);
}

static lpcoll_result connect_to(struct lp_links *links, const int *peers, int count, bool are_first,
                                struct lp_waiter *waiter, struct lp_engine_log *log)
{
    size_t size = (size_t)links->size;
    struct pairs pairs = {links, waiter, lp_allocate(size, sizeof *pairs.peers),
                          .are_first = are_first};
    struct pollfd *events = lp_allocate(2 * size, sizeof *events);
    lpcoll_result result = pairs.peers && events ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
    for (int i = 0; i < count && result == LPCOLL_SUCCESS; i++)
        result = add_pair(&pairs, peers[i]);
    if (result == LPCOLL_SUCCESS)
        result = await_links(&pairs, events);
    if (result == LPCOLL_SUCCESS)
        lp_log_links(log, links, pairs.peers, pairs.count);
    free(pairs.peers);
    free(events);
    return result;
}

/* ---- Which pairs ---- */

/* The ring joins all ranks. The link to the next host has each of them try its own network. */
static bool comes_after(const struct lp_topology *topology, int rank, int peer)
{
    int next_host = (topology->host_of[rank] + 1) % topology->host_count;
    return peer == (rank + 1) % topology->size || peer == lp_host_member(topology, next_host, rank);
}

lpcoll_result lp_connect_first_pairs(struct lp_links *links, const struct lp_topology *topology,
                                     struct lp_waiter *waiter, struct lp_engine_log *log)
{
    int *peers = lp_allocate((size_t)topology->size, sizeof *peers);
    if (!peers)
        return LPCOLL_ERROR_SYSTEM;
    int count = 0;
    for (int peer = 0; peer < topology->size; peer++) {
        if (topology->size <= LP_MOST_RANKS_FULLY_CONNECTED ||
            comes_after(topology, waiter->rank, peer) || comes_after(topology, peer, waiter->rank))
            peers[count++] = peer;
    }
    lpcoll_result result = connect_to(links, peers, count, true, waiter, log);
    free(peers);
    return result;
}

lpcoll_result lp_connect_peers(struct lp_links *links, const struct lp_schedule *schedule,
                               struct lp_waiter *waiter, struct lp_engine_log *log)
{
    /* Calls that go through many roots build a schedule each time. */
    for (int i = 0; i < schedule->peer_count; i++) {
        int peer = schedule->peers[i];
        if (peer != waiter->rank && links->to[peer].state != LP_LINK_READY)
            return connect_to(links, schedule->peers, schedule->peer_count, false, waiter, log);
    }
    return LPCOLL_SUCCESS;
}
