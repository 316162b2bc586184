#include "cuda/staging.h"

/* Tiles that follow each other in a segment, and so need one copy. In the mirror, as in a call that
 * is in place, the output replaces the input. */
struct run {
    size_t first, end; /* tasks */
    size_t value_bytes, residual_bytes;
    char *values, *residuals; /* in the mirror */
};

static struct run before_first(const struct lp_cuda_slot *mirror)
{
    return (struct run){.values = mirror->memory,
                        .residuals = mirror->memory + LP_ACCUMULATOR_BYTES};
}

/* False after the last. Its residual has no bytes unless the step uses it. */
static bool next_run(const struct lp_task_group *group, struct run *run)
{
    const struct lp_work *work = &group->reduction.work;
    const struct lp_task *tasks = group->tasks;
    size_t count = group->reduction.task_count;
    while (run->end < count && tasks[run->end].offloaded)
        run->end++;
    if (run->end == count)
        return false;
    const struct lp_segment *segment = tasks[run->end].span.segment;
    size_t values = 0;
    for (run->first = run->end; run->end < count && tasks[run->end].span.segment == segment;
         run->end++)
        values += tasks[run->end].span.count;
    bool uses_residual =
        segment->residual && (work->step->adds_input || lp_residual_factor(work, segment) != 0);
    run->values += lp_round_up(run->value_bytes, 64);
    run->residuals += lp_round_up(run->residual_bytes, 64);
    run->value_bytes = values * segment->value_bytes;
    run->residual_bytes = uses_residual ? values * sizeof(float) : 0;
    return true;
}

lpcoll_result lp_staging_fetch(struct lp_stream_context *stream, const struct lp_task_group *group,
                               struct lp_cuda_slot **mirror)
{
    *mirror = lp_slot_claim(&stream->copies);
    bool adds_input = group->reduction.work.step->adds_input;
    bool fetches = false;
    for (struct run at = before_first(*mirror); next_run(group, &at);) {
        const struct lp_task *first = &group->tasks[at.first];
        if (adds_input)
            LP_TRY(lp_stream_copy(stream, at.values, first->input, at.value_bytes));
        if (at.residual_bytes > 0)
            LP_TRY(lp_stream_copy(stream, at.residuals, first->residual, at.residual_bytes));
        fetches |= adds_input || at.residual_bytes > 0;
    }
    return fetches ? lp_slot_mark(stream, *mirror) : LPCOLL_SUCCESS;
}

static void point_at_mirror(struct lp_task *tasks, const struct run *run)
{
    size_t offset = 0;
    for (struct lp_task *task = tasks + run->first; task < tasks + run->end; task++) {
        task->input = task->output = run->values + offset * task->span.segment->value_bytes;
        if (task->residual)
            task->residual = (float *)run->residuals + offset;
        offset += task->span.count;
    }
}

static lpcoll_result write_back(struct lp_stream_context *stream, const struct lp_task_group *group,
                                struct lp_cuda_slot *mirror)
{
    bool stores = group->reduction.work.step->role != LP_PARTIAL;
    bool writes = false;
    for (struct run at = before_first(mirror); next_run(group, &at);) {
        struct lp_task first = lp_task_for(group->tasks[at.first].span, 0);
        if (stores)
            LP_TRY(lp_stream_copy(stream, first.output, at.values, at.value_bytes));
        if (at.residual_bytes > 0)
            LP_TRY(lp_stream_copy(stream, first.residual, at.residuals, at.residual_bytes));
        writes |= stores || at.residual_bytes > 0;
    }
    lp_slot_release(mirror);
    return writes ? lp_slot_mark(stream, mirror) : LPCOLL_SUCCESS;
}

lpcoll_result lp_staging_run(struct lp_stream_context *stream, struct lp_task_group *group,
                             struct lp_cuda_slot *mirror, const struct lp_cpu *cpu)
{
    for (struct run at = before_first(mirror); next_run(group, &at);)
        point_at_mirror(group->tasks, &at);
    lp_thread_pool_run(cpu->pool, group, &cpu->memory->scratch);
    return group->reduction.work.last ? write_back(stream, group, mirror) : LPCOLL_SUCCESS;
}
