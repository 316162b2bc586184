#include "cuda/executor.h"

#include "cuda/module.h"
#include "cuda/staging.h"

_Static_assert(2 + (LP_RUNNER_LANES * LP_RUNNER_AHEAD) < LP_CUDA_SLOTS,
               "slots are left for the pieces in hand and for results on their way");

/* A copy of a piece's tasks, in two parts. */
struct parts {
    struct lp_task *offloaded, *staged;
    size_t offloaded_count, staged_count;
};

static bool has_kernel(const struct lp_segment *segment)
{
    struct lp_cuda_kernel kernel;
    return !segment->codec.exact && lp_cuda_kernel_for(&segment->codec, segment->value, &kernel);
}

static struct parts empty_parts(const struct lp_cuda_runner *runner)
{
    return (struct parts){.offloaded = runner->stream->offloaded, .staged = runner->stream->staged};
}

static void add_task(const struct lp_cuda_runner *runner, struct parts *parts, struct lp_task task)
{
    if (runner->uses_kernels && has_kernel(task.span.segment))
        parts->offloaded[parts->offloaded_count++] = task;
    else
        parts->staged[parts->staged_count++] = task;
}

static void merge(const struct lp_cuda_runner *runner, const struct lp_task *part, size_t count,
                  struct lp_task *tasks)
{
    for (size_t i = 0; i < count; i++)
        tasks[part[i].sum_offset / runner->layout->tile_sum_bytes] = part[i];
}

/* ---- Beginning pieces ---- */

/* Does all that needs no message. */
static lpcoll_result begin(struct lp_cuda_runner *runner, struct lp_piece piece,
                           struct lp_begun_piece *begun)
{
    const struct lp_layout *layout = runner->layout;
    struct lp_work work = lp_work_for(layout->call, runner->schedule, piece.step, 0);
    struct parts parts = empty_parts(runner);
    struct lp_span span;
    for (size_t i = 0; lp_layout_tile(layout, piece.step->shard, piece.index, i, &span); i++)
        add_task(runner, &parts, lp_task_for(span, i * layout->tile_sum_bytes));

    *begun = (struct lp_begun_piece){.piece = piece};
    if (parts.offloaded_count > 0 && piece.step->source_count == 0)
        LP_TRY(lp_offload_launch(&runner->offload, &work, parts.offloaded, parts.offloaded_count,
                                 LP_NO_RANK, &begun->launch));
    if (parts.staged_count > 0)
        LP_TRY(lp_staging_fetch(runner->stream, &work, parts.staged, parts.staged_count,
                                &begun->mirror));
    return LPCOLL_SUCCESS;
}

static lpcoll_result look_ahead(struct lp_cuda_runner *runner, int index)
{
    struct lp_lane *lane = &runner->lanes[index];
    struct lp_piece piece;
    while (lane->begun - lane->taken < LP_RUNNER_AHEAD &&
           runner->foresight.next(runner->foresight.context, index, &piece))
        LP_TRY(begin(runner, piece, &lane->pieces[lane->begun++ % LP_RUNNER_AHEAD]));
    return LPCOLL_SUCCESS;
}

static lpcoll_result take_or_begin(struct lp_cuda_runner *runner, struct lp_piece piece,
                                   struct lp_begun_piece *begun)
{
    for (int index = 0; index < LP_RUNNER_LANES; index++) {
        struct lp_lane *lane = &runner->lanes[index];
        *begun = lane->pieces[lane->taken % LP_RUNNER_AHEAD];
        if (lane->taken < lane->begun && begun->piece.step == piece.step &&
            begun->piece.index == piece.index) {
            lane->taken++;
            return look_ahead(runner, index);
        }
    }
    return begin(runner, piece, begun);
}

/* ---- The call ---- */

static lpcoll_result choose_kernels(struct lp_cuda_runner *runner)
{
    const struct lp_call *call = runner->layout->call;
    if (runner->layout->tiles_per_piece > LP_OFFLOAD_MOST_TASKS)
        return LPCOLL_SUCCESS;
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (!has_kernel(segment))
            continue;
        LP_TRY(lp_cuda_approve_codec(runner->stream, &segment->codec, segment->value,
                                     &runner->uses_kernels));
        if (!runner->uses_kernels)
            break;
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_runner_start(struct lp_cuda_runner *runner)
{
    runner->offload.stream = runner->stream;
    LP_TRY(choose_kernels(runner));
    for (int lane = 0; lane < LP_RUNNER_LANES; lane++)
        LP_TRY(look_ahead(runner, lane));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_runner_run(struct lp_cuda_runner *runner, const struct lp_work *work,
                            uint64_t piece, int peer, struct lp_task *tasks, size_t count)
{
    bool has_sources = work->step->source_count > 0;
    struct lp_begun_piece alone = {0};
    struct lp_begun_piece *begun = has_sources ? &runner->summing : &alone;
    if (work->first)
        LP_TRY(take_or_begin(runner, (struct lp_piece){work->step, piece}, begun));

    struct parts parts = empty_parts(runner);
    for (size_t i = 0; i < count; i++)
        add_task(runner, &parts, tasks[i]);
    if (parts.offloaded_count > 0 && has_sources)
        LP_TRY(lp_offload_launch(&runner->offload, work, parts.offloaded, parts.offloaded_count,
                                 peer, &begun->launch));
    if (begun->mirror)
        LP_TRY(lp_staging_run(runner->stream, work, parts.staged, parts.staged_count, begun->mirror,
                              runner->team, runner->scratch));
    if (begun->launch && work->last && work->step->role != LP_RELAY)
        LP_TRY(lp_offload_collect(&runner->offload, work, begun->launch, parts.offloaded,
                                  parts.offloaded_count));
    else if (begun->launch)
        lp_offload_detach(begun->launch);
    merge(runner, parts.offloaded, parts.offloaded_count, tasks);
    merge(runner, parts.staged, parts.staged_count, tasks);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_runner_finish(struct lp_cuda_runner *runner)
{
    return lp_offload_finish(&runner->offload);
}
