#include "reduce/cpu_executor.h"

#include <stdlib.h>
#include <string.h>

static lpcoll_result scan(struct lp_executor *self, const void *values, size_t bytes,
                          lp_chunk_fn *consume, void *context)
{
    (void)self;
    consume(context, values, bytes);
    return LPCOLL_SUCCESS;
}

static void clear_residuals(const struct lp_call *call)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (segment->residual)
            memset(segment->residual, 0, segment->count * sizeof(float));
    }
}

/* ---- One thread ---- */

struct serial_executor {
    struct lp_executor base;
    struct lp_reducer_memory *memory;
};

static lpcoll_result run_at_once(struct lp_executor *self, struct lp_reducer *reducer,
                                 const struct lp_piece *piece)
{
    return lp_reducer_run(reducer, piece, ((struct serial_executor *)self)->memory);
}

static void destroy_serial(struct lp_executor *self)
{
    free(self);
}

static const struct lp_executor_ops serial_ops = {
    .scan = scan,
    .submit = run_at_once,
    .clear_residuals = clear_residuals,
    .destroy = destroy_serial,
};

/* ---- The pool ---- */

struct entry {
    struct lp_task_group group;
    struct lp_pool_job job;
    bool started;
};

struct pool_executor {
    struct lp_executor base;
    struct lp_reducer_memory *memory;
    struct lp_thread_pool *pool;
    /* One for each piece with several sources that can be in flight, taken in turn. */
    struct lp_buffer sums;
    size_t sums_count, sums_taken;
    uint64_t completed; /* pieces, which complete in order */
    size_t entry_count;
    struct entry entries[];
};

static struct entry *entry_at(struct pool_executor *executor, uint64_t number)
{
    return &executor->entries[number % executor->entry_count];
}

static uint64_t submitted(const struct pool_executor *executor)
{
    return executor->completed + executor->base.in_flight;
}

static void retire_oldest(struct pool_executor *executor)
{
    executor->completed++;
    executor->base.in_flight--;
}

/* A piece in flight needs a copy of its message. That pays only where the message is small beside
 * the arithmetic, and where there are other pieces to overlap with. */
static lpcoll_result start(struct lp_executor *self, const struct lp_reducer *reducer,
                           uint64_t batch)
{
    (void)batch;
    struct pool_executor *executor = (struct pool_executor *)self;
    const struct lp_layout *layout = reducer->layout;
    bool overlaps = layout->call->coded && layout->most_pieces > 1;
    self->depth = overlaps ? executor->entry_count : 0;
    return lp_buffer_reserve(&executor->sums,
                             overlaps ? executor->sums_count * LP_ACCUMULATOR_BYTES : 0);
}

static char *sums_for(struct pool_executor *executor, const struct lp_piece *piece)
{
    if (executor->base.depth == 0)
        return executor->memory->sums;
    executor->sums_taken += piece->source == 0 && piece->step->source_count > 1;
    return executor->sums.start +
           executor->sums_taken % executor->sums_count * LP_ACCUMULATOR_BYTES;
}

/* Work on one piece of a shard is done in order: each source adds to the sums of the one before. */
static bool must_wait(struct pool_executor *executor, uint64_t number)
{
    const struct lp_piece *piece = &entry_at(executor, number)->group.reduction.piece;
    while (number-- > executor->completed) {
        const struct entry *earlier = entry_at(executor, number);
        const struct lp_piece *other = &earlier->group.reduction.piece;
        if (other->step->shard == piece->step->shard && other->index == piece->index)
            return !earlier->started || !lp_pool_job_is_done(&earlier->job);
    }
    return false;
}

static void start_ready_entries(struct pool_executor *executor)
{
    for (uint64_t number = executor->completed; number < submitted(executor); number++) {
        struct entry *entry = entry_at(executor, number);
        if (!entry->started && !must_wait(executor, number)) {
            lp_thread_pool_start(executor->pool, &entry->job, &entry->group);
            entry->started = true;
        }
    }
}

static lpcoll_result submit(struct lp_executor *self, struct lp_reducer *reducer,
                            const struct lp_piece *piece)
{
    struct pool_executor *executor = (struct pool_executor *)self;
    struct entry *entry = entry_at(executor, self->depth > 0 ? submitted(executor) : 0);
    LP_TRY(lp_task_group_open(&entry->group, reducer, piece, sums_for(executor, piece)));
    if (self->depth == 0) {
        lp_thread_pool_run(executor->pool, &entry->group, &executor->memory->scratch);
        return lp_task_group_close(&entry->group);
    }
    LP_TRY(lp_task_group_retain(&entry->group));
    entry->started = false;
    self->in_flight++;
    start_ready_entries(executor);
    return LPCOLL_SUCCESS;
}

/* With nothing to complete, the caller runs a task itself. */
static lpcoll_result poll_pool(struct lp_executor *self)
{
    struct pool_executor *executor = (struct pool_executor *)self;
    start_ready_entries(executor);
    struct entry *oldest = entry_at(executor, executor->completed);
    if (lp_pool_job_is_done(&oldest->job)) {
        retire_oldest(executor);
        return lp_task_group_close(&oldest->group);
    }
    return lp_thread_pool_help(executor->pool, &executor->memory->scratch) ? LPCOLL_SUCCESS
                                                                           : LPCOLL_PENDING;
}

static void end(struct lp_executor *self)
{
    struct pool_executor *executor = (struct pool_executor *)self;
    for (; !lp_executor_is_idle(self); retire_oldest(executor)) {
        struct entry *entry = entry_at(executor, executor->completed);
        if (entry->started)
            lp_thread_pool_finish(executor->pool, &entry->job, &executor->memory->scratch);
    }
}

static void destroy_pooled(struct lp_executor *self)
{
    struct pool_executor *executor = (struct pool_executor *)self;
    for (size_t i = 0; i < executor->entry_count; i++)
        free(executor->entries[i].group.copy.start);
    free(executor->sums.start);
    free(executor);
}

static const struct lp_executor_ops pool_ops = {
    .work = "its own threads",
    .works_when_polled = true,
    .scan = scan,
    .start = start,
    .submit = submit,
    .poll = poll_pool,
    .end = end,
    .clear_residuals = clear_residuals,
    .destroy = destroy_pooled,
};

/* ---- Either ---- */

static struct lp_executor *create_serial(const struct lp_cpu *cpu)
{
    struct serial_executor *executor = lp_allocate(1, sizeof *executor);
    if (executor)
        *executor = (struct serial_executor){{.ops = &serial_ops}, cpu->memory};
    return (struct lp_executor *)executor;
}

static struct lp_executor *create_pooled(const struct lp_cpu *cpu)
{
    size_t entries = LP_POOL_JOBS_PER_THREAD * (size_t)lp_thread_pool_threads(cpu->pool);
    struct pool_executor *executor =
        lp_allocate(1, sizeof *executor + entries * sizeof(struct entry));
    if (executor)
        *executor = (struct pool_executor){{.ops = &pool_ops},
                                           cpu->memory,
                                           cpu->pool,
                                           .sums_count = entries / 2 + 1,
                                           .entry_count = entries};
    return (struct lp_executor *)executor;
}

lpcoll_result lp_cpu_open(struct lp_cpu *cpu, int threads)
{
    cpu->memory = lp_allocate(1, sizeof *cpu->memory);
    if (!cpu->memory)
        return LPCOLL_ERROR_SYSTEM;
    LP_TRY(lp_thread_pool_create(threads, &cpu->pool));
    cpu->executor = lp_thread_pool_threads(cpu->pool) > 1 ? create_pooled(cpu) : create_serial(cpu);
    return cpu->executor ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_cpu_close(struct lp_cpu *cpu)
{
    if (cpu->executor)
        cpu->executor->ops->destroy(cpu->executor);
    lp_thread_pool_destroy(cpu->pool);
    free(cpu->memory);
    *cpu = (struct lp_cpu){0};
}
