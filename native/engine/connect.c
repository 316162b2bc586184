/* A peer may still be in an earlier call. That cannot deadlock: this rank has finished that call,
 * so the peer needs nothing more of it to finish too. */
#include "engine/connect.h"

#include <stdlib.h>

#include "engine/log.h"

/* The pairs that connect at one time. */
struct party {
    struct lp_links *links;
    struct lp_watch *watch;
    int *peers;
    int count;
    struct pollfd *events;
};

static lpcoll_result invite(struct party *party, int peer)
{
    if (peer == party->watch->rank || party->links->to[peer].state != LP_LINK_UNUSED)
        return LPCOLL_SUCCESS;
    party->peers[party->count++] = peer;
    return lp_links_want(party->links, peer);
}

/* ---- Waiting ---- */

/* With all sockets there, a rank that must refuse tells all its peers before it gives up. */
static lpcoll_result await_sockets(const struct party *party)
{
    struct lp_monitor *monitor = party->watch->monitor;
    for (int i = 0; i < party->count; i++) {
        while (lp_monitor_socket(monitor, party->peers[i], LP_DATA_CHANNEL) < 0)
            LP_TRY(lp_watch_sleep(party->watch, party->peers[i], party->events, 0));
        lp_watch_progress(party->watch);
    }
    for (int peer; (peer = lp_monitor_missing_neighbour(monitor, LP_NO_RANK)) != LP_NO_RANK;)
        LP_TRY(lp_watch_sleep(party->watch, peer, party->events, 0));
    return LPCOLL_SUCCESS;
}

/* LPCOLL_PENDING until all are ready. */
static lpcoll_result advance_or_sleep(const struct party *party)
{
    size_t event_count = 0;
    LP_TRY(lp_links_arm(party->links, party->events, &event_count));
    bool progressed = false;
    int awaited = LP_NO_RANK;
    for (int i = 0; i < party->count; i++) {
        int peer = party->peers[i];
        LP_TRY(lp_links_advance(party->links, peer, &progressed));
        if (party->links->to[peer].state == LP_LINK_GONE)
            return lp_fail(LPCOLL_ERROR_PEER, peer, "lost rank %d while connecting to it", peer);
        if (party->links->to[peer].state != LP_LINK_READY)
            awaited = peer;
    }
    if (progressed)
        lp_watch_progress(party->watch);
    if (awaited == LP_NO_RANK)
        return LPCOLL_SUCCESS;
    LP_TRY(progressed ? lp_watch_check(party->watch)
                      : lp_watch_sleep(party->watch, awaited, party->events, event_count));
    return LPCOLL_PENDING;
}

static lpcoll_result await_links(const struct party *party)
{
    LP_TRY(await_sockets(party));
    lpcoll_result result = LPCOLL_PENDING;
    while (result == LPCOLL_PENDING) {
        result = advance_or_sleep(party);
        lp_links_disarm(party->links);
    }
    return result;
}

static lpcoll_result connect_to(struct lp_engine *engine, const int *peers, int count,
                                struct lp_watch *watch)
{
    size_t size = (size_t)engine->topology.size;
    struct party party = {&engine->links, watch, .peers = lp_allocate(size, sizeof *party.peers),
                          .events = lp_allocate(2 * size, sizeof *party.events)};
    lpcoll_result result = party.peers && party.events ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
    for (int i = 0; i < count && result == LPCOLL_SUCCESS; i++)
        result = invite(&party, peers[i]);
    if (result == LPCOLL_SUCCESS)
        result = await_links(&party);
    if (result == LPCOLL_SUCCESS)
        lp_log_links(engine, party.peers, party.count);
    free(party.peers);
    free(party.events);
    return result;
}

/* ---- Which pairs ---- */

/* The ring joins all ranks. The link to the next host has each of them try its own network. */
static bool comes_after(const struct lp_topology *topology, int rank, int peer)
{
    int next_host = (topology->host_of[rank] + 1) % topology->host_count;
    return peer == (rank + 1) % topology->size || peer == lp_host_member(topology, next_host, rank);
}

lpcoll_result lp_connect_first_pairs(struct lp_engine *engine, struct lp_watch *watch)
{
    const struct lp_topology *topology = &engine->topology;
    int *peers = lp_allocate((size_t)topology->size, sizeof *peers);
    if (!peers)
        return LPCOLL_ERROR_SYSTEM;
    int count = 0;
    for (int peer = 0; peer < topology->size; peer++) {
        if (topology->size <= LP_MOST_RANKS_FULLY_CONNECTED ||
            comes_after(topology, engine->rank, peer) || comes_after(topology, peer, engine->rank))
            peers[count++] = peer;
    }
    lpcoll_result result = connect_to(engine, peers, count, watch);
    free(peers);
    return result;
}

lpcoll_result lp_connect_peers(struct lp_engine *engine, const struct lp_schedule *schedule,
                               struct lp_watch *watch)
{
    /* Calls that go through many roots build a schedule each time. */
    for (int i = 0; i < schedule->peer_count; i++) {
        int peer = schedule->peers[i];
        if (peer != engine->rank && engine->links.to[peer].state != LP_LINK_READY)
            return connect_to(engine, schedule->peers, schedule->peer_count, watch);
    }
    return LPCOLL_SUCCESS;
}
