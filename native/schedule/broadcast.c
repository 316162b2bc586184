/* The root encodes once, and those bytes travel to everyone: down a binomial tree, which has the
 * fewest hops, or along a chain, in which no rank sends more than one copy. */
#include "schedule/schedule.h"

/* A chain pays once the message is long enough to keep all of its links busy. */
enum { CHAIN_BYTES_PER_RANK = 128 * 1024 };

/* Ranks are counted from the root. */
static int rank_at(const struct lp_schedule *schedule, int place, int size)
{
    return (schedule->root + place) % size;
}

static void add_step(struct lp_schedule *schedule, int size, int depth, int parent_place,
                     bool has_next_as_child)
{
    int place = lp_wrap(schedule->rank - schedule->root, size);
    schedule->shard_count = 1;
    schedule->roundings = 1;
    lp_schedule_token(schedule, size, place > 0 && parent_place == place - 1,
                      has_next_as_child && place + 1 < size);
    lp_schedule_step(schedule, (struct lp_step){.stage = depth,
                                                .role = depth ? LP_RELAY : LP_RESULT,
                                                .adds_input = depth == 0});
    if (depth > 0)
        lp_schedule_from(schedule, rank_at(schedule, parent_place, size));
}

static void build_tree(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int size = topology->size;
    int place = lp_wrap(schedule->rank - schedule->root, size);
    schedule->width = lp_floor_log2(size) + 1;
    schedule->stage_count = schedule->width + 1;
    add_step(schedule, size, __builtin_popcount((unsigned)place), place & (place - 1),
             place % 2 == 0);
    for (int span = place ? (place & -place) / 2 : 1 << lp_floor_log2(size); span > 0; span /= 2) {
        if (place + span < size)
            lp_schedule_to(schedule, rank_at(schedule, place + span, size));
    }
}

static void build_chain(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int size = topology->size;
    int place = lp_wrap(schedule->rank - schedule->root, size);
    schedule->width = 2;
    schedule->stage_count = size;
    add_step(schedule, size, place, place - 1, true);
    if (place + 1 < size)
        lp_schedule_to(schedule, rank_at(schedule, place + 1, size));
}

const struct lp_algorithm *lp_broadcast_choose(const struct lp_topology *topology, uint64_t bytes)
{
    static const struct lp_algorithm tree = {.name = "tree", .build = build_tree};
    static const struct lp_algorithm chain = {.name = "chain", .build = build_chain};
    return bytes / (uint64_t)topology->size >= CHAIN_BYTES_PER_RANK ? &chain : &tree;
}
