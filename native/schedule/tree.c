/* Two binary trees, each reducing half of the values up to its root and passing the result down.
 * The inner nodes of one tree are the leaves of the other, so every link carries a like load.
 *
 * Nodes are numbered in order from 1, which makes the odd ones leaves and a node's lowest set bit
 * the span of its subtrees. */
#include "base/util.h"
#include "schedule/schedule.h"

enum { TREES = 2, NO_NODE = 0 };

static int left_child(int node)
{
    return node % 2 ? NO_NODE : node - (node & -node) / 2;
}

static int right_child(int node, int size)
{
    for (int span = (node & -node) / 2; span > 0; span /= 2) {
        if (node + span <= size)
            return node + span;
    }
    return NO_NODE;
}

/* The second tree mirrors an even number of ranks and shifts an odd number by one: either way,
 * odd and even nodes trade places. */
static int node_of(int tree, int rank, int size)
{
    if (tree == 0)
        return rank + 1;
    return size % 2 ? (rank + 1) % size + 1 : size - rank;
}

static int rank_of(int tree, int node, int size)
{
    if (tree == 0)
        return node - 1;
    return size % 2 ? lp_wrap(node - 2, size) : size - node;
}

static void add_children(struct lp_schedule *schedule, int tree, int node, int size,
                         void (*add)(struct lp_schedule *, int))
{
    int children[] = {left_child(node), right_child(node, size)};
    for (int i = 0; i < 2; i++) {
        if (children[i] != NO_NODE)
            add(schedule, rank_of(tree, children[i], size));
    }
}

static void add_tree(struct lp_schedule *schedule, int tree, int shard, int size)
{
    int height = lp_floor_log2(size);
    int node = node_of(tree, schedule->rank, size);
    int parent = NO_NODE;
    int depth = 0;
    for (int visited = 1 << height; visited != node; depth++) {
        parent = visited;
        visited = node < visited ? left_child(visited) : right_child(visited, size);
    }

    lp_schedule_step(schedule, (struct lp_step){.shard = shard,
                                                .stage = height - depth,
                                                .role = depth ? LP_PARTIAL : LP_RESULT,
                                                .adds_input = true});
    add_children(schedule, tree, node, size, lp_schedule_from);
    if (parent != NO_NODE) {
        lp_schedule_to(schedule, rank_of(tree, parent, size));
        lp_schedule_step(
            schedule, (struct lp_step){.shard = shard, .stage = height + depth, .role = LP_RELAY});
        lp_schedule_from(schedule, rank_of(tree, parent, size));
    }
    add_children(schedule, tree, node, size, lp_schedule_to);
}

static void tree_allreduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int height = lp_floor_log2(topology->size);
    schedule->shard_count = TREES;
    schedule->stage_count = 2 * height + 1;
    schedule->roundings = height + 1;
    schedule->width = 4;
    for (int tree = 0; tree < TREES; tree++)
        add_tree(schedule, tree, tree, topology->size);
}

/* Its steps come last on every rank, so both sets of messages still fit into one order. */
lpcoll_result lp_schedule_add_rider(struct lp_schedule *schedule, int size)
{
    add_tree(schedule, 0, schedule->shard_count++, size);
    schedule->stage_count = LP_MAX(schedule->stage_count, 2 * lp_floor_log2(size) + 1);
    schedule->has_rider = true;
    return lp_schedule_finish(schedule);
}

const struct lp_algorithm lp_tree = {.name = "tree", .build = tree_allreduce};
