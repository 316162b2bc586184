#include "cuda/staging.h"

#include "cuda/move.h"

_Static_assert(LP_STAGING_DEPTH + LP_STAGING_PREFETCHED + 2 < LP_CUDA_SLOTS,
               "slots are left for results on their way");

/* ---- Mirrors ---- */

/* Tiles that follow each other in a segment, and so are copied together. In the mirror they lie one
 * after another, and the output replaces the input, as in a call that is in place. */
struct stretch {
    size_t first, end; /* tasks */
    size_t count;      /* values */
    size_t value_bytes, residual_bytes, base_bytes;
    char *values, *residuals, *base; /* in the mirror */
};

static struct stretch before_first(const struct lp_cuda_slot *mirror)
{
    char *second_half = mirror->memory + LP_ACCUMULATOR_BYTES; /* no call has both of its uses */
    return (struct stretch){
        .values = mirror->memory, .residuals = second_half, .base = second_half};
}

/* False after the last. Its residual has no bytes unless the step uses it. */
static bool next_stretch(const struct lp_task_group *group, struct stretch *stretch)
{
    const struct lp_work *work = &group->reduction.work;
    const struct lp_task *tasks = group->tasks;
    size_t count = group->reduction.task_count;
    if (stretch->end == count)
        return false;
    const struct lp_segment *segment = tasks[stretch->end].span.segment;
    stretch->count = 0;
    for (stretch->first = stretch->end;
         stretch->end < count && tasks[stretch->end].span.segment == segment; stretch->end++)
        stretch->count += tasks[stretch->end].span.count;
    bool uses_residual =
        segment->residual && (work->step->adds_input || lp_residual_factor(work, segment) != 0);
    stretch->values += lp_round_up(stretch->value_bytes, 64);
    stretch->residuals += lp_round_up(stretch->residual_bytes, 64);
    stretch->base += lp_round_up(stretch->base_bytes, 64);
    stretch->value_bytes = stretch->count * segment->value_bytes;
    stretch->base_bytes = segment->base ? stretch->value_bytes : 0;
    stretch->residual_bytes = uses_residual ? stretch->count * sizeof(float) : 0;
    return true;
}

enum direction { TO_MIRROR, FROM_MIRROR };

/* How many of the runs at one place in tile after tile, from `index` on, are neighbours in the
 * array. One strided copy takes them all. */
static size_t count_neighbours(struct lp_dealing dealing, size_t count, size_t index)
{
    struct lp_dealt_values first = lp_dealing_run(dealing, count, index);
    size_t found = 1;
    for (; index + found * LP_TILE_RUNS < lp_dealing_run_count(dealing, count); found++) {
        struct lp_dealt_values next = lp_dealing_run(dealing, count, index + found * LP_TILE_RUNS);
        if (first.count != LP_RUN_VALUES || next.count != LP_RUN_VALUES ||
            next.in_array != first.in_array + found * LP_RUN_VALUES)
            break;
    }
    return found;
}

static lpcoll_result copy_rows(struct lp_stream_context *stream, enum direction direction,
                               char *array, char *mirror, size_t rows, size_t row_values,
                               size_t value_bytes)
{
    size_t bytes = rows * row_values * value_bytes;
    if (rows == 1)
        return direction == TO_MIRROR ? lp_stream_copy(stream, mirror, array, bytes)
                                      : lp_stream_copy(stream, array, mirror, bytes);
    struct lp_cuda_move move = {
        .motion = direction == TO_MIRROR ? LP_CUDA_SCATTER : LP_CUDA_GATHER,
        .dense = array,
        .other = mirror,
        .bytes = bytes,
        .item_bytes = value_bytes,
        .axes = 2,
        .shape = {(int64_t)rows, (int64_t)row_values},
        .strides = {(int64_t)(LP_TILE_VALUES * value_bytes), (int64_t)value_bytes},
    };
    return lp_cuda_move(stream, &move, NULL);
}

/* Between the mirror and the `count` values of `array` that start with those of `span`. */
static lpcoll_result copy(struct lp_stream_context *stream, enum direction direction,
                          struct lp_span span, size_t count, const void *array, char *mirror,
                          size_t value_bytes)
{
    struct lp_dealing dealing = lp_span_dealing(span);
    size_t runs = lp_dealing_run_count(dealing, count);
    for (size_t place = 0; place < LP_MIN(runs, LP_TILE_RUNS); place++) {
        for (size_t index = place, rows = 0; index < runs; index += rows * LP_TILE_RUNS) {
            struct lp_dealt_values run = lp_dealing_run(dealing, count, index);
            rows = count_neighbours(dealing, count, index);
            LP_TRY(copy_rows(stream, direction, (char *)array + run.in_array * value_bytes,
                             mirror + run.in_tile * value_bytes, rows, run.count, value_bytes));
        }
    }
    return LPCOLL_SUCCESS;
}

/* Claims a slot for the mirror, and queues copies into it of what the step will read. */
static lpcoll_result fetch(struct lp_stream_context *stream, const struct lp_task_group *group,
                           struct lp_cuda_slot **mirror)
{
    *mirror = NULL;
    if (group->reduction.task_count == 0)
        return LPCOLL_SUCCESS;
    *mirror = lp_slot_claim(&stream->copies);
    bool adds_input = group->reduction.work.step->adds_input;
    bool fetches = false;
    for (struct stretch at = before_first(*mirror); next_stretch(group, &at);) {
        struct lp_span first = group->tasks[at.first].span;
        const struct lp_segment *segment = first.segment;
        if (adds_input)
            LP_TRY(copy(stream, TO_MIRROR, first, at.count, segment->input, at.values,
                        segment->value_bytes));
        if (at.residual_bytes > 0)
            LP_TRY(copy(stream, TO_MIRROR, first, at.count, segment->residual, at.residuals,
                        sizeof(float)));
        if (at.base_bytes > 0)
            LP_TRY(copy(stream, TO_MIRROR, first, at.count, segment->base, at.base,
                        segment->value_bytes));
        fetches |= adds_input || at.residual_bytes > 0 || at.base_bytes > 0;
    }
    return fetches ? lp_slot_mark(stream, *mirror) : LPCOLL_SUCCESS;
}

static void point_at_mirror(struct lp_task *tasks, const struct stretch *stretch)
{
    size_t offset = 0;
    for (struct lp_task *task = tasks + stretch->first; task < tasks + stretch->end; task++) {
        task->input = task->output = stretch->values;
        if (task->residual)
            task->residual = (float *)stretch->residuals;
        if (task->base)
            task->base = stretch->base;
        task->dealing = (struct lp_dealing){.first = offset};
        offset += task->span.count;
    }
}

static lpcoll_result write_back(struct lp_stream_context *stream, const struct lp_task_group *group,
                                struct lp_cuda_slot *mirror)
{
    bool stores = group->reduction.work.step->role != LP_PARTIAL;
    bool writes = false;
    for (struct stretch at = before_first(mirror); next_stretch(group, &at);) {
        struct lp_span first = group->tasks[at.first].span;
        const struct lp_segment *segment = first.segment;
        if (stores)
            LP_TRY(copy(stream, FROM_MIRROR, first, at.count, segment->output, at.values,
                        segment->value_bytes));
        if (at.residual_bytes > 0)
            LP_TRY(copy(stream, FROM_MIRROR, first, at.count, segment->residual, at.residuals,
                        sizeof(float)));
        writes |= stores || at.residual_bytes > 0;
    }
    lp_slot_release(mirror);
    return writes ? lp_slot_mark(stream, mirror) : LPCOLL_SUCCESS;
}

static lpcoll_result run_tasks(const struct lp_staging *staging, struct lp_staged_piece *entry)
{
    struct lp_task_group *group = &entry->group;
    for (struct stretch at = before_first(entry->mirror); next_stretch(group, &at);)
        point_at_mirror(group->tasks, &at);
    lp_thread_pool_run(staging->cpu->pool, group, &staging->cpu->memory->scratch);
    return group->reduction.work.last ? write_back(staging->stream, group, entry->mirror)
                                      : LPCOLL_SUCCESS;
}

/* ---- Pieces ---- */

void lp_staging_start(struct lp_staging *staging, struct lp_stream_context *stream)
{
    staging->stream = stream;
    staging->submitted = staging->completed = 0;
    staging->prefetched_count = staging->taken_count = 0;
}

lpcoll_result lp_staging_prefetch(struct lp_staging *staging, struct lp_reducer *reducer,
                                  const struct lp_piece *piece)
{
    if (staging->prefetched_count - staging->taken_count == LP_STAGING_PREFETCHED)
        return LPCOLL_PENDING;
    lp_task_group_describe(&staging->announced, reducer, piece);
    return fetch(staging->stream, &staging->announced,
                 &staging->prefetched[staging->prefetched_count++ % LP_STAGING_PREFETCHED]);
}

static lpcoll_result find_mirror(struct lp_staging *staging, struct lp_staged_piece *entry)
{
    const struct lp_work *work = &entry->group.reduction.work;
    if (!work->first)
        entry->mirror = staging->summing_mirror;
    else if (work->step->adds_input && !lp_step_is_leaf(work->step))
        entry->mirror = staging->prefetched[staging->taken_count++ % LP_STAGING_PREFETCHED];
    else
        LP_TRY(fetch(staging->stream, &entry->group, &entry->mirror));
    if (!work->last)
        staging->summing_mirror = entry->mirror;
    return LPCOLL_SUCCESS;
}

/* The host runs the pieces in order, so it needs the sums of only one. */
lpcoll_result lp_staging_submit(struct lp_staging *staging, struct lp_reducer *reducer,
                                const struct lp_piece *piece)
{
    struct lp_staged_piece *entry = &staging->entries[staging->submitted % LP_STAGING_DEPTH];
    LP_TRY(lp_task_group_open(&entry->group, reducer, piece, staging->cpu->memory->sums));
    lp_reduction_forward(&entry->group.reduction);
    LP_TRY(find_mirror(staging, entry));
    LP_TRY(lp_task_group_retain(&entry->group));
    staging->submitted++;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_staging_poll(struct lp_staging *staging)
{
    if (lp_staging_in_flight(staging) == 0)
        return LPCOLL_PENDING;
    struct lp_staged_piece *entry = &staging->entries[staging->completed % LP_STAGING_DEPTH];
    if (entry->mirror) {
        LP_TRY(lp_slot_test(entry->mirror));
        LP_TRY(run_tasks(staging, entry));
    }
    staging->completed++;
    return lp_task_group_close(&entry->group);
}

void lp_staging_free(struct lp_staging *staging)
{
    for (size_t i = 0; i < LP_STAGING_DEPTH; i++)
        free(staging->entries[i].group.copy.start);
}
