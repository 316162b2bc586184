/* Collectives in which each slice goes from one rank to one other. A rank's own is copied. */
#include "schedule/schedule.h"

static void set_shape(struct lp_schedule *schedule, int shards, int size)
{
    schedule->shard_count = shards;
    schedule->stage_count = 2;
    schedule->roundings = 1;
    schedule->width = size;
}

static void copy_own_slice(struct lp_schedule *schedule)
{
    lp_schedule_step(schedule, (struct lp_step){.shard = schedule->rank,
                                                .role = LP_RESULT,
                                                .adds_input = true,
                                                .exact = true});
}

static void take_slice(struct lp_schedule *schedule, int shard, int source)
{
    lp_schedule_step(
        schedule, (struct lp_step){.shard = shard, .stage = 1, .role = LP_RESULT, .exact = true});
    lp_schedule_from(schedule, source);
}

static void build_alltoall(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int size = topology->size;
    set_shape(schedule, 2 * size, size);
    copy_own_slice(schedule);
    for (int distance = 1; distance < size; distance++) {
        int target = lp_wrap(schedule->rank + distance, size);
        int source = lp_wrap(schedule->rank - distance, size);
        lp_schedule_send_input(schedule, target, target);
        take_slice(schedule, size + source, source);
    }
}

static void build_gather(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    set_shape(schedule, topology->size, topology->size);
    int place = lp_wrap(schedule->rank - schedule->root, topology->size);
    lp_schedule_token(schedule, topology->size, place == 0, place == topology->size - 1);
    if (schedule->rank != schedule->root) {
        lp_schedule_send_input(schedule, schedule->rank, schedule->root);
        return;
    }
    copy_own_slice(schedule);
    for (int source = 0; source < topology->size; source++) {
        if (source != schedule->root)
            take_slice(schedule, source, source);
    }
}

static void build_scatter(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    set_shape(schedule, topology->size, topology->size);
    int place = lp_wrap(schedule->rank - schedule->root, topology->size);
    lp_schedule_token(schedule, topology->size, place == 1, place == 0);
    if (schedule->rank != schedule->root) {
        take_slice(schedule, schedule->rank, schedule->root);
        return;
    }
    copy_own_slice(schedule);
    for (int target = 0; target < topology->size; target++) {
        if (target != schedule->root)
            lp_schedule_send_input(schedule, target, target);
    }
}

const struct lp_algorithm lp_alltoall = {.name = "direct", .build = build_alltoall};
const struct lp_algorithm lp_gather = {.name = "direct", .build = build_gather};
const struct lp_algorithm lp_scatter = {.name = "direct", .build = build_scatter};
