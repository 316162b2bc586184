#include "exchange/phase.h"

static struct lp_step relay_of(const struct lp_step *result)
{
    return (struct lp_step){result->shard, result->stage + 1, LP_RELAY, .source_count = 1};
}

void lp_phase_visit(const struct lp_phase *phase, lp_phase_visitor *visit, void *context)
{
    for (size_t i = 0; i < phase->plan->call_count; i++) {
        const struct lp_planned_call *planned = &phase->plan->calls[i];
        const struct lp_schedule *schedule = planned->schedule;
        bool relays_own = phase->role == LP_RELAY && phase->relays_own_row && planned->gathers;
        for (int j = 0; j < schedule->step_count; j++) {
            struct lp_step step = schedule->steps[j];
            if (relays_own && step.role == LP_RESULT)
                step = relay_of(&step);
            if (step.role != phase->role)
                continue;
            struct lp_work work = {&phase->calls[i], schedule,     &step,
                                   .first = true,    .last = true, .stream = lp_step_stream(&step)};
            visit(context, phase,
                  &(struct lp_phase_step){planned, work, planned->first_tile[step.shard],
                                          planned->first_tile[step.shard + 1]});
        }
    }
}
