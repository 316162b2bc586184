#include "exchange/phase.h"

void lp_phase_visit(const struct lp_phase *phase, lp_phase_visitor *visit, void *context)
{
    for (size_t i = 0; i < phase->plan->call_count; i++) {
        const struct lp_planned_call *planned = &phase->plan->calls[i];
        const struct lp_schedule *schedule = planned->schedule;
        for (int j = 0; j < schedule->step_count; j++) {
            const struct lp_step *step = &schedule->steps[j];
            if (step->role != phase->role)
                continue;
            struct lp_work work = {&phase->calls[i], schedule,     step,
                                   .first = true,    .last = true, .stream = lp_step_stream(step)};
            visit(context, phase,
                  &(struct lp_phase_step){planned, work, planned->first_tile[step->shard],
                                          planned->first_tile[step->shard + 1]});
        }
    }
}
