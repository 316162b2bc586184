/* `direct` between hosts, on sums that each host first forms exactly. With many hosts, `direct`
 * within groups of them, and one more hop between the groups.
 *
 * Each shard goes up a tree of its own, and its result comes back down: a rank hands it to its
 * host's delegate, that one to its group's, and that one to the root, which is one of the groups'.
 *
 * A shard is a row and a column. The row picks the delegate on each host, and the column the
 * delegate's host in each group. So every host does a like share, whatever its number of ranks,
 * because the hosts' links are what limits the speed. */
#include "schedule/groups.h"
#include "schedule/schedule.h"

enum { MOST_UNGROUPED_HOSTS = 64 };

/* All ranks' view of the hosts, and this rank's place among them. */
struct grid {
    struct lp_schedule *schedule;
    const struct lp_topology *topology;
    struct lp_groups groups;
    int root_stage;
    int host, group;
};

/* This rank's place in one shard's tree. */
struct node {
    int row, column;
    bool leads_host, leads_group;
    int depth;
    int parent;
};

typedef void add_peer(struct lp_schedule *schedule, int peer);

/* ---- Groups ---- */

/* A root carries groups / (rows x columns) of the array more, which is groups^2 / ranks. A
 * group that has a host to spare carries 1 / columns more. */
static int count_groups(const struct lp_topology *topology)
{
    int groups = 1;
    while (topology->host_count > MOST_UNGROUPED_HOSTS &&
           groups < topology->host_count / LP_EVENNESS &&
           LP_EVENNESS * groups * groups < topology->size)
        groups++;
    return groups;
}

static int group_size(const struct grid *grid)
{
    return lp_group_size(&grid->groups, grid->group);
}

/* The column of the host that is `distance` away, round this rank's group. */
static int column_at(const struct grid *grid, int distance)
{
    return lp_wrap(lp_column_of(&grid->groups, grid->host) + distance, group_size(grid));
}

static int delegate(const struct grid *grid, int group, int column, int row)
{
    return lp_host_member(grid->topology, lp_group_first(&grid->groups, group) + column, row);
}

/* ---- A shard's tree ---- */

static struct node find_node(const struct grid *grid, int row, int column)
{
    const int path[] = {
        grid->schedule->rank,
        lp_host_member(grid->topology, grid->host, row),
        delegate(grid, grid->group, column, row),
        delegate(grid, (row + column) % grid->groups.count, column, row),
    };
    struct node node = {row, column, .leads_host = path[1] == path[0],
                        .leads_group = path[2] == path[0]};
    for (size_t i = 1; i < LP_LENGTH(path); i++) {
        if (path[i] != path[i - 1] && node.depth++ == 0)
            node.parent = path[i];
    }
    return node;
}

static void add_local_ranks(const struct grid *grid, const struct node *node, add_peer *add)
{
    for (int local = 1; node->leads_host && local < lp_host_size(grid->topology, grid->host);
         local++)
        add(grid->schedule, lp_host_member(grid->topology, grid->host, node->row + local));
}

/* Other groups come first, because their delegates' steps on this column come before all others. */
static void add_other_hosts(const struct grid *grid, const struct node *node, int direction,
                            add_peer *add)
{
    for (int distance = 1; node->depth == 0 && distance < grid->groups.count; distance++) {
        int group = lp_wrap(grid->group + direction * distance, grid->groups.count);
        add(grid->schedule, delegate(grid, group, node->column, node->row));
    }
    for (int distance = 1; node->leads_group && distance < group_size(grid); distance++)
        add(grid->schedule,
            delegate(grid, grid->group, column_at(grid, direction * distance), node->row));
}

static void add_step(const struct grid *grid, const struct node *node, int stage)
{
    struct lp_schedule *schedule = grid->schedule;
    bool sums = stage <= grid->root_stage;
    bool spreads = stage >= grid->root_stage;
    lp_schedule_step(schedule,
                     (struct lp_step){
                         .shard = node->row * grid->groups.columns + node->column,
                         .stage = stage,
                         .role = sums ? (spreads ? LP_RESULT : LP_PARTIAL) : LP_RELAY,
                         .adds_input = sums,
                         .exact = sums && (!node->leads_host || grid->topology->host_count == 1),
                     });
    if (sums) {
        add_local_ranks(grid, node, lp_schedule_from);
        add_other_hosts(grid, node, -1, lp_schedule_from);
    } else {
        lp_schedule_from(schedule, node->parent);
    }
    if (spreads) {
        add_other_hosts(grid, node, 1, lp_schedule_to);
        add_local_ranks(grid, node, lp_schedule_to);
    } else {
        lp_schedule_to(schedule, node->parent);
    }
}

/* Columns go by distance, so that no host is everyone's first target. */
static void add_stage(const struct grid *grid, int stage, int row)
{
    int direction = stage <= grid->root_stage ? 1 : -1;
    for (int distance = 0; distance < group_size(grid); distance++) {
        int column = column_at(grid, direction * distance);
        if (column == grid->groups.columns)
            continue;
        struct node node = find_node(grid, row, column);
        if (stage + direction * node.depth == grid->root_stage)
            add_step(grid, &node, stage);
    }
}

static void hierarchical_allreduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int rows = (int)lp_divide_up((uint64_t)topology->size, (uint64_t)topology->host_count);
    int groups = count_groups(topology);
    struct grid grid = {schedule, topology, lp_groups_of(topology->host_count, groups),
                        .root_stage = groups > 1 ? 3 : 2,
                        .host = topology->host_of[schedule->rank]};
    grid.group = lp_group_of(&grid.groups, grid.host);

    schedule->shard_count = rows * grid.groups.columns;
    schedule->stage_count = 2 * grid.root_stage + 1;
    schedule->roundings = grid.root_stage; /* at each hop up but the first, and at the root */
    schedule->rounded_partials = topology->host_count - 1;
    schedule->width = schedule->shard_count + groups - 1;
    schedule->mixes_exact = topology->host_count < topology->size || topology->host_count == 1;
    for (int stage = 0; stage < schedule->stage_count; stage++) {
        for (int row = 0; row < rows; row++)
            add_stage(&grid, stage, row);
    }
}

/* On one host it would not apply the codec. */
static bool suits_auto(int size, int host_count)
{
    (void)size;
    return host_count > 1;
}

const struct lp_algorithm lp_hierarchical = {
    .name = "hierarchical",
    .build = hierarchical_allreduce,
    .suits_auto = suits_auto,
    .reduce_scatter = &lp_hierarchical_reduce_scatter,
    .allgather = &lp_hierarchical_allgather,
};
