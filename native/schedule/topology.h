/* Which ranks share a host. */
#ifndef LP_SCHEDULE_TOPOLOGY_H
#define LP_SCHEDULE_TOPOLOGY_H

#include "lpcoll.h"

struct lp_topology {
    int size;
    int host_count;
    int smallest_host, largest_host; /* their numbers of ranks */
    int *host_of;      /* by rank; hosts are numbered in the order of their lowest ranks */
    int *members;      /* the ranks, sorted by host and then by rank */
    int *first_member; /* by host, and one past the last: where its ranks start in `members` */
};

/* Ranks with equal `host_ids` share a host; with NULL, all do. */
lpcoll_result lp_topology_init(struct lp_topology *topology, int size, const uint64_t *host_ids);
void lp_topology_free(struct lp_topology *topology);

static inline int lp_host_size(const struct lp_topology *topology, int host)
{
    return topology->first_member[host + 1] - topology->first_member[host];
}

/* The host of the rank at this place in `members`. */
static inline int lp_host_at(const struct lp_topology *topology, int place)
{
    return topology->host_of[topology->members[place]];
}

/* The host's `index`th rank, wrapping around. */
static inline int lp_host_member(const struct lp_topology *topology, int host, int index)
{
    return topology->members[topology->first_member[host] + index % lp_host_size(topology, host)];
}

#endif
