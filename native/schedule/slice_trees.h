/* For each slice of an all-gather or a reduce-scatter, a tree over all ranks with the slice's owner
 * at its root. On any placement of P ranks,
 *
 * - a tree enters each other host once;
 * - all the trees together leave no host much more than P times;
 * - a rank has O(sqrt P) neighbours in all of them together.
 *
 * Ranks are given by their places in lp_topology.members, where a host's are side by side. */
#ifndef LP_SCHEDULE_SLICE_TREES_H
#define LP_SCHEDULE_SLICE_TREES_H

#include <stdbool.h>

#include "schedule/groups.h"
#include "schedule/topology.h"

/* Three hops on the owner's host, three between hosts, and three on the last. */
enum { LP_DEEPEST_SLICE_TREE = 9 };

struct lp_slice_trees {
    const struct lp_topology *topology;
    int network_hops, hops; /* no path has more */

    /* The rest is private. */
    int fan_out;
    int rows;
    struct lp_groups hosts;
    int *column_of; /* by owner */
};

/* False if there is no memory. */
bool lp_slice_trees_init(struct lp_slice_trees *trees, const struct lp_topology *topology);
void lp_slice_trees_free(struct lp_slice_trees *trees);

/* `place` is not the owner's. */
int lp_slice_parent(const struct lp_slice_trees *trees, int owner, int place);

/* Returns how many there are. `children` has room for all ranks. */
int lp_slice_children(const struct lp_slice_trees *trees, int owner, int place, int *children);

#endif
