#include "cuda/executor.h"

#include <stdlib.h>

#include "cuda/approval.h"
#include "cuda/device_op.h"
#include "cuda/offload.h"
#include "cuda/staging.h"

enum { DEPTH = 8, PREFETCHED = 4 };

_Static_assert(DEPTH + PREFETCHED + 2 < LP_CUDA_SLOTS, "slots are left for results on their way");

struct entry {
    struct lp_task_group group;
    struct lp_cuda_slot *launch; /* NULL if no task is offloaded */
    struct lp_cuda_slot *mirror; /* NULL if none is staged */
};

/* One stream runs the launches in order, and the host the staged tasks, so each needs the sums of
 * only one piece. */
struct cuda_executor {
    struct lp_executor base;
    const struct lp_cpu *cpu;
    struct lp_device_op *device_op;
    bool uses_kernels;
    struct lp_cuda_slot *summing_mirror; /* from the first of a piece's sources to the last */
    struct entry entries[DEPTH];

    struct lp_task_group announced;
    struct lp_cuda_slot *prefetched[PREFETCHED]; /* mirrors, or NULL if no task is staged */
    uint64_t prefetched_count, taken_count;
};

static struct lp_stream_context *stream_of(const struct lp_executor *self)
{
    return ((const struct cuda_executor *)self)->device_op->stream;
}

static bool has_kernel(const struct lp_segment *segment)
{
    return segment->codec.coded && !lp_may_exceed_plain(segment) &&
           lp_cuda_serves(&segment->codec, segment->value);
}

/* ---- Before the pieces ---- */

static lpcoll_result begin(struct lp_executor *self, const struct lp_call *call,
                           struct lp_waiter *waiter)
{
    ((struct cuda_executor *)self)->device_op = call->device_op;
    return lp_device_op_begin(call->device_op, waiter);
}

static lpcoll_result scan(struct lp_executor *self, const void *values, size_t bytes,
                          lp_chunk_fn *consume, void *context)
{
    return lp_stream_scan(stream_of(self), values, bytes, consume, context);
}

static lpcoll_result start(struct lp_executor *self, const struct lp_layout *layout)
{
    struct cuda_executor *executor = (struct cuda_executor *)self;
    executor->taken_count = executor->prefetched_count = 0;
    executor->uses_kernels = true;
    for (size_t i = 0; i < layout->call->segment_count && executor->uses_kernels; i++) {
        const struct lp_segment *segment = &layout->call->segments[i];
        if (has_kernel(segment))
            LP_TRY(lp_cuda_approve_codec(stream_of(self), &segment->codec, segment->value,
                                         &executor->uses_kernels));
    }
    return LPCOLL_SUCCESS;
}

/* ---- Pieces ---- */

static struct entry *entry_at(struct cuda_executor *executor, uint64_t number)
{
    return &executor->entries[number % DEPTH];
}

/* Returns how many are offloaded. */
static size_t choose_tasks(const struct cuda_executor *executor, struct lp_task_group *group)
{
    size_t offloaded = 0;
    for (size_t i = 0; executor->uses_kernels && i < group->reduction.task_count; i++) {
        group->tasks[i].offloaded = has_kernel(group->tasks[i].span.segment);
        offloaded += group->tasks[i].offloaded;
    }
    return offloaded;
}

static lpcoll_result prefetch(struct lp_executor *self, struct lp_reducer *reducer,
                              const struct lp_piece *piece)
{
    struct cuda_executor *executor = (struct cuda_executor *)self;
    if (executor->prefetched_count - executor->taken_count == PREFETCHED)
        return LPCOLL_PENDING;
    struct lp_task_group *group = &executor->announced;
    lp_task_group_describe(group, reducer, piece);
    struct lp_cuda_slot **mirror = &executor->prefetched[executor->prefetched_count++ % PREFETCHED];
    *mirror = NULL;
    bool stages = choose_tasks(executor, group) < group->reduction.task_count;
    return stages ? lp_staging_fetch(stream_of(self), group, mirror) : LPCOLL_SUCCESS;
}

static lpcoll_result find_mirror(struct cuda_executor *executor, struct entry *entry, bool stages)
{
    const struct lp_work *work = &entry->group.reduction.work;
    if (!work->first)
        entry->mirror = executor->summing_mirror;
    else if (work->step->adds_input && !lp_step_is_leaf(work->step))
        entry->mirror = executor->prefetched[executor->taken_count++ % PREFETCHED];
    else if (stages)
        LP_TRY(lp_staging_fetch(stream_of(&executor->base), &entry->group, &entry->mirror));
    if (!work->last)
        executor->summing_mirror = entry->mirror;
    return LPCOLL_SUCCESS;
}

static lpcoll_result submit(struct lp_executor *self, struct lp_reducer *reducer,
                            const struct lp_piece *piece)
{
    struct cuda_executor *executor = (struct cuda_executor *)self;
    struct entry *entry = entry_at(executor, self->submitted);
    struct lp_task_group *group = &entry->group;
    LP_TRY(lp_task_group_open(group, reducer, piece, executor->cpu->memory->sums));
    size_t count = group->reduction.task_count;
    size_t offloaded = choose_tasks(executor, group);

    entry->launch = entry->mirror = NULL;
    if (offloaded > 0)
        LP_TRY(lp_offload_launch(stream_of(self), &group->reduction.work, group->tasks, count,
                                 &entry->launch));
    LP_TRY(find_mirror(executor, entry, offloaded < count));
    if (entry->mirror)
        LP_TRY(lp_task_group_retain(group));
    self->submitted++;
    return LPCOLL_SUCCESS;
}

/* Nobody waits for a launch that produces no message, and the stream runs in order. So one query
 * serves a run of those, and the launch after them. */
static lpcoll_result test_launches(struct cuda_executor *executor)
{
    uint64_t first = executor->base.completed;
    uint64_t end = LP_MIN(first + DEPTH / 2, executor->base.submitted);
    uint64_t last = first;
    while (last + 1 < end && !entry_at(executor, last)->group.reduction.piece.produced &&
           entry_at(executor, last + 1)->launch)
        last++;
    LP_TRY(lp_slot_test(entry_at(executor, last)->launch));
    for (uint64_t number = first; number < last; number++)
        entry_at(executor, number)->launch->busy = false;
    return LPCOLL_SUCCESS;
}

static lpcoll_result complete_oldest(struct lp_executor *self)
{
    struct cuda_executor *executor = (struct cuda_executor *)self;
    struct entry *entry = entry_at(executor, self->completed);
    struct lp_task_group *group = &entry->group;
    if (entry->launch && entry->launch->busy)
        LP_TRY(test_launches(executor));
    if (entry->mirror)
        LP_TRY(lp_slot_test(entry->mirror));

    if (entry->launch)
        LP_TRY(lp_offload_collect(entry->launch, &group->reduction.work, group->tasks,
                                  group->reduction.task_count));
    if (entry->mirror)
        LP_TRY(lp_staging_run(stream_of(self), group, entry->mirror, executor->cpu));
    self->completed++;
    return lp_task_group_close(group);
}

/* ---- After the pieces ---- */

static lpcoll_result finish(struct lp_executor *self)
{
    return lp_device_op_finish(((struct cuda_executor *)self)->device_op);
}

static void end(struct lp_executor *self)
{
    lp_device_op_end(((struct cuda_executor *)self)->device_op);
    self->completed = self->submitted;
}

/* Residuals are lpcoll's own memory, so this need not wait for the caller's streams. */
static void clear_residuals(const struct lp_call *call)
{
    const struct lp_cuda_device *device = call->device_op->device;
    if (!device || !lp_cuda_enter_quietly(device))
        return;
    bool any = false;
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (segment->residual && segment->count > 0)
            any |= lp_cu.fill(lp_cu_address_of(segment->residual), 0,
                              segment->count * sizeof(float), device->chores) == LP_CUDA_SUCCESS;
    }
    if (any)
        lp_cuda_drain_stream(device->chores);
    lp_cuda_leave();
}

static void destroy(struct lp_executor *self)
{
    struct cuda_executor *executor = (struct cuda_executor *)self;
    for (size_t i = 0; i < DEPTH; i++)
        free(executor->entries[i].group.copy.start);
    free(executor);
}

static const struct lp_executor_ops ops = {
    .work = LP_CUDA_OWN_WORK,
    .begin = begin,
    .scan = scan,
    .start = start,
    .prefetch = prefetch,
    .submit = submit,
    .poll = complete_oldest,
    .finish = finish,
    .end = end,
    .clear_residuals = clear_residuals,
    .destroy = destroy,
};

lpcoll_result lp_cuda_executor_create(const struct lp_cpu *cpu, struct lp_executor **executor)
{
    struct cuda_executor *made = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->base = (struct lp_executor){&ops, .depth = DEPTH};
    made->cpu = cpu;
    *executor = &made->base;
    return LPCOLL_SUCCESS;
}
