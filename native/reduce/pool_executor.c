#include "reduce/pool_executor.h"

#include <stdlib.h>

#include "reduce/host_arrays.h"

/* Below this, an exact call is over before a worker has woken. */
enum { LEAST_EXACT_VALUES = 256 * 1024 };

/* With so many, the caller does more good by staying with the network than by helping. */
enum { THREADS_THAT_NEED_NO_HELP = 8 };

enum { MOST_PARTS = LP_MOST_TILES_PER_PIECE / LP_POOL_TILES_PER_PART };

_Static_assert(LP_POOL_QUEUE_PARTS >= 2 * MOST_PARTS, "two pieces can be in flight");

/* A piece in flight, at one source. */
struct entry {
    struct lp_pool_job job; /* its parts, and one more for whoever finishes the last */
    /* Each source adds to the sums of the one before. For each part: NULL, or the entry of the next
     * source if that came first, or this entry once the part is done. */
    _Atomic(struct entry *) next[MOST_PARTS];
    struct lp_task_group group;
};

struct pool_executor {
    struct lp_executor base;
    struct lp_reducer_memory *memory;
    struct lp_thread_pool *pool;
    bool spreads_exact_calls;

    /* For each piece with several sources that can be in flight, taken in turn. */
    struct lp_buffer sums;
    size_t sums_bytes, sums_count, sums_taken;
    uint64_t completed; /* pieces, which complete in order */
    uint64_t summing;   /* the latest piece that had a source */
    /* A ring of `depth`. Each is made when it is first needed. */
    struct entry *entries[LP_MOST_PIECES_LENT];
};

static struct entry **entry_at(struct pool_executor *executor, uint64_t number)
{
    return &executor->entries[number % LP_MAX(executor->base.depth, 1)];
}

/* ---- On any thread ---- */

static void finish_part(struct entry *entry)
{
    if (--entry->job.unfinished > 1)
        return;
    lp_task_group_complete_message(&entry->group);
    entry->job.unfinished = 0;
}

/* Goes on with the part's later sources, while its sums are in this core's cache. */
static void run_part(struct lp_pool_job *job, size_t part, struct lp_scratch *scratch)
{
    for (struct entry *entry = (struct entry *)job; entry;) {
        struct lp_task_group *group = &entry->group;
        size_t first = part * LP_POOL_TILES_PER_PART;
        size_t end = LP_MIN(first + LP_POOL_TILES_PER_PART, group->reduction.task_count);
        for (size_t i = first; i < end; i++)
            lp_task_run(&group->reduction.work, &group->tasks[i], scratch);
        struct entry *next = atomic_exchange(&entry->next[part], entry);
        finish_part(entry);
        entry = next;
    }
}

/* ---- A call's pieces ---- */

static bool is_worth_spreading(const struct pool_executor *executor, const struct lp_layout *layout)
{
    const struct lp_call *call = layout->call;
    return layout->most_pieces > 1 &&
           (call->coded || (executor->spreads_exact_calls && call->values >= LEAST_EXACT_VALUES));
}

static lpcoll_result start(struct lp_executor *self, const struct lp_reducer *reducer,
                           uint64_t batch)
{
    (void)batch;
    struct pool_executor *executor = (struct pool_executor *)self;
    const struct lp_layout *layout = reducer->layout;
    const struct lp_schedule *schedule = reducer->schedule;
    self->depth = 0;
    self->pool = NULL;
    if (!is_worth_spreading(executor, layout))
        return LPCOLL_SUCCESS;

    size_t most_sources = 1;
    size_t fewest_summed = SIZE_MAX;
    for (int i = 0; i < schedule->step_count; i++) {
        size_t sources = (size_t)schedule->steps[i].source_count;
        most_sources = LP_MAX(most_sources, sources);
        fewest_summed = sources > 1 ? LP_MIN(fewest_summed, sources) : fewest_summed;
    }
    size_t threads = (size_t)lp_thread_pool_threads(executor->pool);
    size_t parts = lp_divide_up(layout->tiles_per_piece, LP_POOL_TILES_PER_PART);
    size_t pieces = lp_divide_up(LP_POOL_PARTS_PER_THREAD * threads, parts);
    self->depth = LP_MIN(LP_MAX(pieces, 4) * most_sources, LP_MOST_PIECES_LENT);
    self->depth = LP_MIN(self->depth, LP_POOL_QUEUE_PARTS / parts);
    self->pool = executor->pool;
    executor->sums_bytes = most_sources > 1 ? layout->tiles_per_piece * layout->tile_sum_bytes : 0;
    executor->sums_count = self->depth / fewest_summed + 2; /* the two at the ends may be cut */
    return lp_buffer_reserve(&executor->sums, executor->sums_count * executor->sums_bytes);
}

static char *sums_for(struct pool_executor *executor, const struct lp_piece *piece)
{
    if (piece->step->source_count < 2)
        return executor->memory->sums;
    executor->sums_taken += piece->source == 0;
    return executor->sums.start +
           executor->sums_taken % executor->sums_count * executor->sums_bytes;
}

/* For a call too short for its pieces to overlap. */
static lpcoll_result run_at_once(struct pool_executor *executor, struct lp_task_group *group,
                                 struct lp_reducer *reducer, const struct lp_piece *piece)
{
    if (!reducer->layout->call->coded)
        return lp_reducer_run(reducer, piece, executor->memory);
    LP_TRY(lp_task_group_open(group, reducer, piece, executor->memory->sums));
    lp_thread_pool_run(executor->pool, group, &executor->memory->scratch);
    lp_task_group_complete_message(group);
    return lp_task_group_close(group);
}

/* `earlier` has the source before, or is NULL. */
static void start_parts(struct lp_thread_pool *pool, struct entry *entry, struct entry *earlier)
{
    size_t parts = lp_divide_up(entry->group.reduction.task_count, LP_POOL_TILES_PER_PART);
    entry->job.run = run_part;
    entry->job.unfinished = parts + 1;
    for (size_t i = 0; i < parts; i++)
        atomic_store_explicit(&entry->next[i], NULL, memory_order_relaxed);
    for (size_t i = 0; i < parts; i++) {
        if (!earlier || atomic_exchange(&earlier->next[i], entry) != NULL)
            lp_thread_pool_add(pool, LP_POOL_NORMAL, &entry->job, i);
    }
    if (parts == 0)
        finish_part(entry);
    lp_thread_pool_flush(pool);
}

static lpcoll_result submit(struct lp_executor *self, struct lp_reducer *reducer,
                            const struct lp_piece *piece)
{
    struct pool_executor *executor = (struct pool_executor *)self;
    uint64_t number = executor->completed + self->in_flight;
    struct entry **entry = entry_at(executor, number);
    if (!*entry) /* unlike lp_allocate(), it leaves the pages of tasks that never come untouched */
        *entry = calloc(1, sizeof **entry);
    if (!*entry)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "out of memory for the threads' work");
    struct lp_task_group *group = &(*entry)->group;
    if (self->depth == 0)
        return run_at_once(executor, group, reducer, piece);

    LP_TRY(lp_task_group_open(group, reducer, piece, sums_for(executor, piece)));
    if (!piece->is_lent)
        LP_TRY(lp_task_group_retain(group));
    bool follows = piece->source > 0 && executor->summing >= executor->completed;
    start_parts(executor->pool, *entry, follows ? *entry_at(executor, executor->summing) : NULL);
    if (piece->step->source_count > 0)
        executor->summing = number;
    self->in_flight++;
    return LPCOLL_SUCCESS;
}

static struct entry *retire_oldest(struct pool_executor *executor)
{
    executor->base.in_flight--;
    return *entry_at(executor, executor->completed++);
}

static lpcoll_result poll_pool(struct lp_executor *self)
{
    struct pool_executor *executor = (struct pool_executor *)self;
    if (self->in_flight > 0 &&
        lp_pool_job_is_done(&(*entry_at(executor, executor->completed))->job))
        return lp_task_group_close(&retire_oldest(executor)->group);
    bool helps = lp_thread_pool_running(executor->pool) < THREADS_THAT_NEED_NO_HELP;
    return helps && lp_thread_pool_help(executor->pool, &executor->memory->scratch)
               ? LPCOLL_SUCCESS
               : LPCOLL_PENDING;
}

static void end(struct lp_executor *self)
{
    struct pool_executor *executor = (struct pool_executor *)self;
    while (!lp_executor_is_idle(self))
        lp_thread_pool_finish(executor->pool, &retire_oldest(executor)->job,
                              &executor->memory->scratch);
}

static void destroy(struct lp_executor *self)
{
    struct pool_executor *executor = (struct pool_executor *)self;
    for (size_t i = 0; i < LP_MOST_PIECES_LENT; i++) {
        if (executor->entries[i])
            free(executor->entries[i]->group.copy.start);
        free(executor->entries[i]);
    }
    free(executor->sums.start);
    free(executor);
}

static const struct lp_executor_ops ops = {
    .work = "its own threads",
    .works_when_polled = true,
    .scan = lp_host_scan,
    .start = start,
    .submit = submit,
    .poll = poll_pool,
    .end = end,
    .clear_residuals = lp_host_clear_residuals,
    .destroy = destroy,
};

struct lp_executor *lp_pool_executor_create(struct lp_reducer_memory *memory,
                                            struct lp_thread_pool *pool, bool spreads_exact_calls)
{
    struct pool_executor *executor = lp_allocate(1, sizeof *executor);
    if (executor)
        *executor = (struct pool_executor){
            {.ops = &ops}, memory, pool, .spreads_exact_calls = spreads_exact_calls};
    return (struct lp_executor *)executor;
}
