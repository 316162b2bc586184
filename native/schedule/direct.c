/* Shard j goes straight to rank j, which sums it and sends the result to everyone. It moves as
 * many bytes as a ring, but rounds a value twice at most.
 *
 * Ranks work through their peers by distance, so that no rank is everyone's first target. */
#include "schedule/schedule.h"

static void direct_allreduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int size = topology->size;
    int rank = schedule->rank;
    schedule->shard_count = size;
    schedule->stage_count = 3;
    schedule->roundings = 2;
    schedule->width = size;

    for (int distance = 1; distance < size; distance++) {
        int owner = lp_wrap(rank + distance, size);
        lp_schedule_step(schedule,
                         (struct lp_step){.shard = owner, .role = LP_PARTIAL, .adds_input = true});
        lp_schedule_to(schedule, owner);
    }

    lp_schedule_step(
        schedule,
        (struct lp_step){.shard = rank, .stage = 1, .role = LP_RESULT, .adds_input = true});
    for (int distance = 1; distance < size; distance++)
        lp_schedule_from(schedule, lp_wrap(rank - distance, size));
    for (int distance = 1; distance < size; distance++)
        lp_schedule_to(schedule, lp_wrap(rank + distance, size));

    for (int distance = 1; distance < size; distance++) {
        int owner = lp_wrap(rank - distance, size);
        lp_schedule_step(schedule, (struct lp_step){.shard = owner, .stage = 2, .role = LP_RELAY});
        lp_schedule_from(schedule, owner);
    }
}

const struct lp_algorithm lp_direct = {"direct", direct_allreduce};
