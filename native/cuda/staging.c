#include "cuda/staging.h"

/* Tiles that follow each other in a segment, and so need one copy. In the mirror, as in a call that
 * is in place, the output replaces the input. */
struct stretch {
    size_t first, end; /* tasks */
    size_t value_bytes, residual_bytes;
    char *values, *residuals; /* in the mirror */
};

static struct stretch before_first(const struct lp_cuda_slot *mirror)
{
    return (struct stretch){.values = mirror->memory,
                            .residuals = mirror->memory + LP_ACCUMULATOR_BYTES};
}

/* False after the last. Its residual has no bytes unless the step uses it. */
static bool next_stretch(const struct lp_work *work, const struct lp_task *tasks, size_t count,
                         struct stretch *stretch)
{
    if (stretch->end == count)
        return false;
    const struct lp_segment *segment = tasks[stretch->end].span.segment;
    size_t values = 0;
    for (stretch->first = stretch->end;
         stretch->end < count && tasks[stretch->end].span.segment == segment; stretch->end++)
        values += tasks[stretch->end].span.count;
    bool uses_residual =
        segment->residual && (work->step->adds_input || lp_residual_factor(work, segment) != 0);
    stretch->values += lp_round_up(stretch->value_bytes, 64);
    stretch->residuals += lp_round_up(stretch->residual_bytes, 64);
    stretch->value_bytes = values * segment->value_bytes;
    stretch->residual_bytes = uses_residual ? values * sizeof(float) : 0;
    return true;
}

lpcoll_result lp_staging_fetch(struct lp_stream_context *stream, const struct lp_work *work,
                               const struct lp_task *tasks, size_t count,
                               struct lp_cuda_slot **mirror)
{
    LP_TRY(lp_slot_take(stream, &stream->copies, mirror));
    bool fetches = false;
    for (struct stretch at = before_first(*mirror); next_stretch(work, tasks, count, &at);) {
        const struct lp_task *first = &tasks[at.first];
        if (work->step->adds_input)
            LP_TRY(lp_stream_copy(stream, at.values, first->input, at.value_bytes));
        if (at.residual_bytes > 0)
            LP_TRY(lp_stream_copy(stream, at.residuals, first->residual, at.residual_bytes));
        fetches |= work->step->adds_input || at.residual_bytes > 0;
    }
    return fetches ? lp_slot_mark(stream, *mirror) : LPCOLL_SUCCESS;
}

static void point_at_mirror(struct lp_task *tasks, const struct stretch *stretch)
{
    size_t offset = 0;
    for (struct lp_task *task = tasks + stretch->first; task < tasks + stretch->end; task++) {
        task->input = task->output = stretch->values + offset * task->span.segment->value_bytes;
        if (task->residual)
            task->residual = (float *)stretch->residuals + offset;
        offset += task->span.count;
    }
}

static lpcoll_result write_back(struct lp_stream_context *stream, const struct lp_work *work,
                                const struct lp_task *tasks, size_t count,
                                struct lp_cuda_slot *mirror)
{
    bool stores = work->step->role != LP_PARTIAL;
    bool writes = false;
    for (struct stretch at = before_first(mirror); next_stretch(work, tasks, count, &at);) {
        struct lp_task first = lp_task_for(tasks[at.first].span, 0);
        if (stores)
            LP_TRY(lp_stream_copy(stream, first.output, at.values, at.value_bytes));
        if (at.residual_bytes > 0)
            LP_TRY(lp_stream_copy(stream, first.residual, at.residuals, at.residual_bytes));
        writes |= stores || at.residual_bytes > 0;
    }
    lp_slot_release(mirror);
    return writes ? lp_slot_mark(stream, mirror) : LPCOLL_SUCCESS;
}

lpcoll_result lp_staging_run(struct lp_stream_context *stream, const struct lp_work *work,
                             struct lp_task *tasks, size_t count, struct lp_cuda_slot *mirror,
                             struct lp_thread_pool *team, struct lp_scratch *scratch)
{
    LP_TRY(lp_slot_await(stream, mirror));
    for (struct stretch at = before_first(mirror); next_stretch(work, tasks, count, &at);)
        point_at_mirror(tasks, &at);
    if (team && count > 1) {
        lp_thread_pool_run(team, work, tasks, count, scratch);
    } else {
        for (size_t i = 0; i < count; i++)
            lp_task_run(work, &tasks[i], scratch);
    }
    return work->last ? write_back(stream, work, tasks, count, mirror) : LPCOLL_SUCCESS;
}
