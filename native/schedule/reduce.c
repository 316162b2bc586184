/* Each shard is summed by an owner, which hands the sum to the root. A small message is one shard
 * that the root owns; a large one is spread, so that the root's link carries it only twice. */
#include "schedule/schedule.h"

enum { SPREAD_BYTES_PER_RANK = 32 * 1024 };

static void build(struct lp_schedule *schedule, int size, int shards)
{
    int root = schedule->root;
    int place = lp_wrap(schedule->rank - root, size); /* and the shard that it owns, if any */
    schedule->shard_count = shards;
    schedule->stage_count = 3;
    schedule->roundings = 2;
    schedule->rounded_partials = shards > 1 ? size : size - 1;
    schedule->rounds_result = false;
    schedule->width = size;
    lp_schedule_token(schedule, size, place == 0, place == size - 1); /* shard 0 always travels */

    for (int distance = 1; distance < size; distance++) {
        int shard = (place + distance) % size;
        if (shard < shards)
            lp_schedule_send_input(schedule, shard, (root + shard) % size);
    }
    if (place >= shards)
        return;
    lp_schedule_step(schedule, (struct lp_step){.shard = place,
                                                .stage = 1,
                                                .role = place == 0 ? LP_RESULT : LP_PARTIAL,
                                                .adds_input = true,
                                                .exact = place == 0});
    lp_schedule_from_others(schedule, size);
    if (place > 0) {
        lp_schedule_to(schedule, root);
        return;
    }
    for (int shard = 1; shard < shards; shard++) {
        lp_schedule_step(
            schedule,
            (struct lp_step){.shard = shard, .stage = 2, .role = LP_RESULT, .exact = true});
        lp_schedule_from(schedule, (root + shard) % size);
    }
}

static void build_flat(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    build(schedule, topology->size, 1);
}

static void build_spread(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    build(schedule, topology->size, topology->size);
}

const struct lp_algorithm *lp_reduce_choose(const struct lp_topology *topology, uint64_t bytes)
{
    static const struct lp_algorithm flat = {.name = "flat", .build = build_flat};
    static const struct lp_algorithm spread = {.name = "direct", .build = build_spread};
    bool large = bytes / (uint64_t)topology->size >= SPREAD_BYTES_PER_RANK;
    return large && topology->size > 2 ? &spread : &flat;
}
