/* A phase of an exchange: the steps of one role, in all calls of a plan. */
#ifndef LP_EXCHANGE_PHASE_H
#define LP_EXCHANGE_PHASE_H

#include "exchange/plan.h"

struct lp_phase {
    const struct lp_plan *plan;
    const struct lp_call *calls; /* the plan's, with this exchange's nonces */
    enum lp_role role;
    const char *received;
    char *produced;
    /* By tile of the plan. Those whose results this rank stores get one. */
    struct lp_job_report *reports;
    /* A GPU's job has one report. Where that travels, the host gets it from a relay of this rank's
     * own row, which then stores the result too. */
    bool relays_own_row;
};

/* One step of one call, for all tiles of its shard. */
struct lp_phase_step {
    const struct lp_planned_call *planned;
    struct lp_work work; /* as for all sources at once */
    size_t first_tile, end_tile;
};

typedef void lp_phase_visitor(void *context, const struct lp_phase *phase,
                              const struct lp_phase_step *step);

void lp_phase_visit(const struct lp_phase *phase, lp_phase_visitor *visit, void *context);

/* Results come from the shard's owner, which may be this rank. */
static inline int lp_phase_sender(const struct lp_work *work, int source)
{
    const struct lp_step *step = work->step;
    return step->role == LP_RELAY ? step->shard : lp_step_source(work->schedule, step, source);
}

/* That of the step with which `sender` made what `step` receives. */
static inline uint32_t lp_sender_stream(const struct lp_step *step, int sender)
{
    return lp_step_stream(&(struct lp_step){.stage = step->stage - 1, .author = sender});
}

/* The phase's row has no slot. It travels all the same, so it must be cleared. */
static inline bool lp_phase_has_empty_row(const struct lp_phase *phase)
{
    const struct lp_plan *plan = phase->plan;
    return phase->role == LP_RESULT && plan->row_padding > 0 &&
           plan->row_padding == plan->sizes.row_bytes;
}

#endif
