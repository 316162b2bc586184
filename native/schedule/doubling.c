/* Recursive doubling: at each level, partners swap their whole partial sums. It needs the fewest
 * round trips and the most bytes, which suits small messages.
 *
 * Both partners add the same two messages in the same order, their own as it was sent, and so get
 * the same bits. Ranks beyond the largest power of two hand their input to a core rank first, and
 * get the result from it last. */
#include "schedule/schedule.h"

static void add_extra_rank(struct lp_schedule *schedule, int helper)
{
    lp_schedule_step(schedule, (struct lp_step){.role = LP_PARTIAL, .adds_input = true});
    lp_schedule_to(schedule, helper);
    lp_schedule_step(schedule,
                     (struct lp_step){.stage = schedule->stage_count - 1, .role = LP_RELAY});
    lp_schedule_from(schedule, helper);
}

static void doubling_allreduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int size = topology->size;
    int rank = schedule->rank;
    int levels = lp_floor_log2(size);
    int core = 1 << levels;
    int extra_stages = core < size ? 1 : 0; /* at each end */
    schedule->shard_count = 1;
    schedule->stage_count = levels + 1 + 2 * extra_stages;
    schedule->roundings = size == 1 ? 1 : levels + 2 * extra_stages;
    schedule->rounded_partials = 2 * (core - 1) + (size - core);
    schedule->rounds_result = size == 1 || core < size;
    schedule->width = levels + 1;

    if (rank >= core) {
        add_extra_rank(schedule, rank - core);
        return;
    }
    bool has_extra = rank + core < size;
    for (int level = 0; level <= levels; level++) {
        bool last = level == levels;
        int group = 1 << level; /* how many ranks produce these same values */
        lp_schedule_step(schedule, (struct lp_step){.stage = extra_stages + level,
                                                    .role = last ? LP_RESULT : LP_PARTIAL,
                                                    .adds_input = level == 0,
                                                    .exact = last && !schedule->rounds_result,
                                                    .kept = !last});
        lp_schedule_share(schedule, rank & -group);
        if (level > 0) {
            lp_schedule_from(schedule, rank & ~(group / 2));
            lp_schedule_from(schedule, rank | group / 2);
        } else if (has_extra) {
            lp_schedule_from(schedule, rank + core);
        }
        if (!last)
            lp_schedule_to(schedule, rank ^ group);
        else if (has_extra)
            lp_schedule_to(schedule, rank + core);
    }
}

const struct lp_algorithm lp_doubling = {.name = "doubling", .build = doubling_allreduce};
