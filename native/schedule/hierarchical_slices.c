/* The hierarchical all-gather and reduce-scatter. A slice goes down its tree (slice_trees.h) as its
 * owner encoded it, or is summed on the way up: exactly within a host, and rounded between hosts.
 *
 * A hop has a distance, which tells its parent from its child. So the distances on the path from a
 * slice's owner tell a rank's steps apart, and give all messages one order. Messages that are equal
 * in it have different senders and different receivers, so no rank is everyone's first target. */
#include <assert.h>
#include <stdlib.h>

#include "schedule/schedule.h"
#include "schedule/slice_trees.h"

/* This rank's place in one slice's tree. */
struct node {
    int owner, parent;
    int stage;
    uint16_t distances[LP_DEEPEST_SLICE_TREE]; /* from the owner down; then zeros */
};

static_assert(2 * LPCOLL_MAX_RANKS <= UINT16_MAX, "a distance fits");

struct builder {
    struct lp_schedule *schedule;
    struct lp_slice_trees trees;
    bool sums;
    int place;     /* this rank's */
    int *children; /* room for all ranks */
};

/* Hops between hosts take longer, so slices set out on them first, and sums wait for them last. */
static int distance(const struct builder *builder, int parent, int child)
{
    const struct lp_topology *topology = builder->trees.topology;
    int host = lp_host_at(topology, parent);
    bool is_local = lp_host_at(topology, child) == host;
    return lp_wrap(child - parent, is_local ? lp_host_size(topology, host) : topology->size) +
           (is_local == builder->sums ? 0 : topology->size);
}

static struct node find_node(const struct builder *builder, int owner)
{
    int path[LP_DEEPEST_SLICE_TREE + 1] = {builder->place};
    int depth = 0;
    for (; path[depth] != owner; depth++)
        path[depth + 1] = lp_slice_parent(&builder->trees, owner, path[depth]);
    struct node node = {owner, path[1],
                        .stage = builder->sums ? builder->trees.hops - depth : depth};
    for (int i = 0; i < depth; i++)
        node.distances[i] = (uint16_t)distance(builder, path[depth - i], path[depth - i - 1]);
    return node;
}

static int by_stage_and_path(const void *a, const void *b)
{
    const struct node *left = a;
    const struct node *right = b;
    int order = left->stage - right->stage;
    for (int i = 0; order == 0 && i < LP_DEEPEST_SLICE_TREE; i++)
        order = left->distances[i] - right->distances[i];
    return order;
}

static int by_value(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

static void add_children(const struct builder *builder, int owner,
                         void (*add)(struct lp_schedule *schedule, int peer))
{
    const struct lp_topology *topology = builder->trees.topology;
    int *children = builder->children;
    int count = lp_slice_children(&builder->trees, owner, builder->place, children);
    for (int i = 0; i < count; i++) /* to be sorted by the distance */
        children[i] += topology->size * distance(builder, builder->place, children[i]);
    qsort(children, (size_t)count, sizeof *children, by_value);
    for (int i = 0; i < count; i++)
        add(builder->schedule, topology->members[children[i] % topology->size]);
}

static void add_step(const struct builder *builder, const struct node *node)
{
    const struct lp_topology *topology = builder->trees.topology;
    struct lp_schedule *schedule = builder->schedule;
    bool is_owner = node->owner == builder->place;
    int parent = topology->members[node->parent];
    struct lp_step step = {.shard = topology->members[node->owner],
                           .stage = node->stage,
                           .adds_input = is_owner || builder->sums};
    if (builder->sums) {
        step.role = is_owner ? LP_RESULT : LP_PARTIAL;
        step.exact = is_owner || topology->host_of[parent] == topology->host_of[schedule->rank];
        lp_schedule_step(schedule, step);
        add_children(builder, node->owner, lp_schedule_from);
        if (!is_owner)
            lp_schedule_to(schedule, parent);
    } else {
        step.role = is_owner ? LP_RESULT : LP_RELAY;
        lp_schedule_step(schedule, step);
        if (!is_owner)
            lp_schedule_from(schedule, parent);
        add_children(builder, node->owner, lp_schedule_to);
    }
}

static void add_steps(const struct builder *builder, struct node *nodes)
{
    const struct lp_topology *topology = builder->trees.topology;
    struct lp_schedule *schedule = builder->schedule;
    schedule->shard_count = schedule->width = topology->size;
    schedule->stage_count = builder->trees.hops + 1;
    schedule->roundings = builder->sums ? LP_MAX(builder->trees.network_hops, 1) : 1;
    schedule->rounded_partials = topology->host_count - 1;
    schedule->rounds_result = !builder->sums;
    schedule->mixes_exact = builder->sums && topology->largest_host > 1;
    for (int owner = 0; owner < topology->size; owner++)
        nodes[owner] = find_node(builder, owner);
    qsort(nodes, (size_t)topology->size, sizeof *nodes, by_stage_and_path);
    for (int i = 0; i < topology->size; i++)
        add_step(builder, &nodes[i]);
}

static void build(struct lp_schedule *schedule, const struct lp_topology *topology, bool sums)
{
    struct builder builder = {schedule, .sums = sums,
                              .children = calloc((size_t)topology->size, sizeof(int))};
    while (topology->members[builder.place] != schedule->rank)
        builder.place++;
    struct node *nodes = calloc((size_t)topology->size, sizeof *nodes);
    if (nodes && builder.children && lp_slice_trees_init(&builder.trees, topology))
        add_steps(&builder, nodes);
    else
        schedule->out_of_memory = true;
    lp_slice_trees_free(&builder.trees);
    free(builder.children);
    free(nodes);
}

static void build_reduce_scatter(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    build(schedule, topology, true);
}

static void build_allgather(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    build(schedule, topology, false);
}

const struct lp_algorithm lp_hierarchical_reduce_scatter = {.name = "hierarchical",
                                                            .build = build_reduce_scatter};
const struct lp_algorithm lp_hierarchical_allgather = {.name = "hierarchical",
                                                       .build = build_allgather};
