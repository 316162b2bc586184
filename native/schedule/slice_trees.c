/* A slice's tree is one tree over the hosts, and one within each host over its ranks. The two
 * kinds have the same shape.
 *
 * As in the hierarchical all-reduce, a slice has a row and a column. The row picks the delegate,
 * which uses the network for its host, and the column the host that serves each group of hosts. */
#include "schedule/slice_trees.h"

#include <stdlib.h>

#include "schedule/schedule.h"

/* Smaller jobs fan out as this one does, since a hop less is worth more there than fewer peers. */
enum { LEAST_SCALED_SIZE = 128 };

/* ---- A tree over items in groups ---- */

/* Each group has a leader, in `column`, which serves its other items. The root's leader also serves
 * the other leaders, and the root serves that one unless it is the leader itself. */
struct tree {
    struct lp_groups groups;
    int root, column;
};

static int leader_of(const struct tree *tree, int item)
{
    return lp_group_first(&tree->groups, lp_group_of(&tree->groups, item)) + tree->column;
}

static int parent_in(const struct tree *tree, int item)
{
    int leader = leader_of(tree, item);
    if (item != leader)
        return leader;
    int first_leader = leader_of(tree, tree->root);
    return item == first_leader ? tree->root : first_leader;
}

static int children_in(const struct tree *tree, int item, int *children)
{
    const struct lp_groups *groups = &tree->groups;
    int count = 0;
    int leader = leader_of(tree, item);
    if (item != leader) {
        if (item == tree->root)
            children[count++] = leader;
        return count;
    }
    int own = lp_group_of(groups, item);
    for (int other = lp_group_first(groups, own); other < lp_group_first(groups, own + 1);
         other++) {
        if (other != item && other != tree->root)
            children[count++] = other;
    }
    for (int group = 0; own == lp_group_of(groups, tree->root) && group < groups->count; group++) {
        if (group != own)
            children[count++] = lp_group_first(groups, group) + tree->column;
    }
    return count;
}

/* ---- The trees of a slice ---- */

static int square_root_up(int value)
{
    int root = 1;
    while (root * root < value)
        root++;
    return root;
}

static struct tree tree_of_hosts(const struct lp_slice_trees *trees, int owner)
{
    return (struct tree){trees->hosts, lp_host_at(trees->topology, owner), trees->column_of[owner]};
}

/* Its index on the host. An owner is its own delegate if its host has no more ranks than rows. */
static int delegate(const struct lp_slice_trees *trees, int owner, int host)
{
    int row = lp_wrap(owner - trees->topology->first_member[host], trees->rows);
    return row % lp_host_size(trees->topology, host);
}

/* Over the indices on the host. Its ranks take turns to lead, however few of them are delegates. */
static struct tree tree_of_ranks(const struct lp_slice_trees *trees, int owner, int host)
{
    int ranks = lp_host_size(trees->topology, host);
    struct lp_groups groups =
        lp_groups_of(ranks, ranks > trees->fan_out ? square_root_up(ranks) : 1);
    int turn = lp_wrap(owner - trees->topology->first_member[host], ranks);
    int root = host == lp_host_at(trees->topology, owner) ? turn : delegate(trees, owner, host);
    return (struct tree){groups, root, lp_column_of(&groups, turn) % groups.columns};
}

int lp_slice_parent(const struct lp_slice_trees *trees, int owner, int place)
{
    const int *first = trees->topology->first_member;
    int host = lp_host_at(trees->topology, place);
    struct tree ranks = tree_of_ranks(trees, owner, host);
    if (place - first[host] != ranks.root)
        return first[host] + parent_in(&ranks, place - first[host]);
    struct tree hosts = tree_of_hosts(trees, owner);
    int parent = parent_in(&hosts, host);
    return first[parent] + delegate(trees, owner, parent);
}

int lp_slice_children(const struct lp_slice_trees *trees, int owner, int place, int *children)
{
    const int *first = trees->topology->first_member;
    int host = lp_host_at(trees->topology, place);
    struct tree ranks = tree_of_ranks(trees, owner, host);
    int local = children_in(&ranks, place - first[host], children);
    for (int i = 0; i < local; i++)
        children[i] += first[host];
    if (place - first[host] != delegate(trees, owner, host))
        return local;

    struct tree hosts = tree_of_hosts(trees, owner);
    int count = local + children_in(&hosts, host, children + local);
    for (int i = local; i < count; i++)
        children[i] = first[children[i]] + delegate(trees, owner, children[i]);
    return count;
}

/* ---- Rows and columns ---- */

/* Each row that a rank serves gives it a peer for each column and group, and a rank of the smallest
 * host serves the most rows. */
static int count_rows(const struct lp_slice_trees *trees)
{
    int rows_per_rank = LP_MAX(trees->fan_out / (trees->hosts.columns + trees->hosts.count), 1);
    return LP_MIN(trees->topology->largest_host, trees->topology->smallest_host * rows_per_rank);
}

/* Sets how many slices each column may lead. A host sends each of its own slices once, and each
 * that it leads columns - 2 times more; together that should not exceed one slice for each rank. */
static void measure_room(const struct lp_slice_trees *trees, int *room)
{
    const struct lp_topology *topology = trees->topology;
    const struct lp_groups *hosts = &trees->hosts;
    for (int column = 0; column < hosts->columns; column++) {
        int others = topology->size;
        for (int group = 0; group < hosts->count; group++)
            others -= lp_host_size(topology, lp_group_first(hosts, group) + column);
        room[column] = hosts->columns > 2
                           ? (int)lp_divide_up((uint64_t)others, (uint64_t)hosts->columns - 2)
                           : topology->size;
    }
    room[hosts->columns] = 0;
}

/* A slice has the column of its owner's host while that has room, and the rest take the others' in
 * turn. Returns whether there was a rest. */
static bool assign_columns(struct lp_slice_trees *trees, int *room)
{
    const struct lp_topology *topology = trees->topology;
    measure_room(trees, room);
    for (int owner = 0; owner < topology->size; owner++) {
        int column = lp_column_of(&trees->hosts, lp_host_at(topology, owner));
        trees->column_of[owner] = room[column]-- > 0 ? column : -1;
    }
    bool has_rest = false;
    for (int owner = 0, column = 0; owner < topology->size; owner++) {
        for (; trees->column_of[owner] < 0; column = (column + 1) % trees->hosts.columns) {
            has_rest = true;
            if (room[column]-- > 0)
                trees->column_of[owner] = column;
        }
    }
    return has_rest;
}

bool lp_slice_trees_init(struct lp_slice_trees *trees, const struct lp_topology *topology)
{
    int hosts = topology->host_count;
    int fan_out = square_root_up(LP_EVENNESS * LP_MAX(topology->size, LEAST_SCALED_SIZE));
    /* A leader sends a slice to each other group too, so there are fewer groups than columns. */
    int groups = hosts > fan_out ? square_root_up(hosts / LP_EVENNESS) : 1;
    *trees =
        (struct lp_slice_trees){topology, .fan_out = fan_out, .hosts = lp_groups_of(hosts, groups)};
    trees->column_of = calloc((size_t)topology->size + (size_t)hosts + 1, sizeof(int));
    if (!trees->column_of)
        return false;
    trees->rows = count_rows(trees);
    bool has_rest = assign_columns(trees, trees->column_of + topology->size);

    int local_hops = topology->largest_host > fan_out ? 3 : topology->largest_host > 1 ? 2 : 0;
    trees->network_hops = (hosts > 1) + (groups > 1) + has_rest;
    trees->hops = trees->network_hops + (hosts > 1 ? 2 : 1) * local_hops;
    return true;
}

void lp_slice_trees_free(struct lp_slice_trees *trees)
{
    free(trees->column_of);
}
