/* Each shard goes round the ring twice: once collecting the sum, once handing it out. A rank talks
 * only to its neighbours, but a value is rounded at every hop of the first lap. */
#include "schedule/schedule.h"

static void ring_allreduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int size = topology->size;
    int rank = schedule->rank;
    schedule->shard_count = size;
    schedule->stage_count = 2 * size - 1;
    schedule->roundings = size;
    schedule->width = 1;
    schedule->sequential = true;

    int result_stage = size - 1;
    for (int stage = 0; stage < schedule->stage_count; stage++) {
        struct lp_step step = {.shard = lp_wrap(rank - 1 - stage, size), .stage = stage};
        step.role = stage < result_stage ? LP_PARTIAL : LP_RESULT;
        step.adds_input = stage <= result_stage;
        if (stage > result_stage)
            step.role = LP_RELAY;
        lp_schedule_step(schedule, step);
        if (stage > 0)
            lp_schedule_from(schedule, lp_wrap(rank - 1, size));
        if (stage < schedule->stage_count - 1)
            lp_schedule_to(schedule, lp_wrap(rank + 1, size));
    }
}

const struct lp_algorithm lp_ring = {.name = "ring", .build = ring_allreduce};
