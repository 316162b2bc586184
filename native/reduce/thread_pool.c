/* Whoever is awake claims the next part. So the caller never waits for a worker to wake, only for
 * parts that have been begun. */
#include "reduce/thread_pool.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/cpus.h"
#include "base/error.h"
#include "base/float_mode.h"
#include "base/thread.h"

/* Longer than it takes to send a frame, so that nobody sleeps while a fast call goes on. */
static const double spin_seconds = 100e-6;

enum { PAUSE_MICROSECONDS = 50 };

/* A ring with one writer. */
struct queue {
    _Alignas(64) size_t added; /* the writer's own */
    _Alignas(64) atomic_size_t flushed;
    _Alignas(64) atomic_size_t claimed;
    _Alignas(64) struct {
        _Atomic(struct lp_pool_job *) job;
        atomic_size_t part;
    } at[LP_POOL_QUEUE_PARTS];
};

struct lp_thread_pool {
    struct queue *queues; /* by priority; NULL if there are to be no workers */
    cpu_set_t cpus;       /* the workers'; empty for any */
    int worker_count, started;
    bool has_tried_to_start;
    atomic_int callers_cpu; /* at its latest flush */

    _Alignas(64) atomic_int spinners;
    atomic_int sleepers;
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t change;
    pthread_t workers[];
};

/* ---- Sleeping ---- */

static bool has_work(const struct lp_thread_pool *pool)
{
    for (const struct queue *queue = pool->queues; queue < pool->queues + LP_POOL_PRIORITIES;
         queue++) {
        if (queue->claimed < queue->flushed)
            return true;
    }
    return false;
}

static bool spin_for_work(struct lp_thread_pool *pool)
{
    pool->spinners++;
    bool found = false;
    for (double start = lp_now(); !found && lp_now() - start < spin_seconds;) {
        sched_yield(); /* to whoever has work */
        found = has_work(pool);
    }
    pool->spinners--;
    return found;
}

/* A sleeper counts itself and then looks again; a waker makes its change and then looks at the
 * counts. So one of the two sees the other. */
static void sleep_until_work(struct lp_thread_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    while (!has_work(pool) && !pool->stopping)
        pthread_cond_wait(&pool->change, &pool->lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

/* Each worker that finds more work than it takes wakes the next. So only as many are awake as the
 * work needs, and the thread that serves the network makes at most one system call. */
static void wake_one(struct lp_thread_pool *pool)
{
    if (pool->sleepers == 0 || pool->spinners > 0 || !has_work(pool))
        return;
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->change);
}

/* ---- Parts ---- */

struct claim {
    struct lp_pool_job *job;
    size_t part;
};

/* A place may be written again as soon as it is claimed, so it is read before. */
static bool claim_from(struct queue *queue, struct claim *claim)
{
    size_t next = queue->claimed;
    do {
        if (next >= queue->flushed)
            return false;
        size_t place = next % LP_POOL_QUEUE_PARTS;
        claim->job = atomic_load_explicit(&queue->at[place].job, memory_order_relaxed);
        claim->part = atomic_load_explicit(&queue->at[place].part, memory_order_relaxed);
    } while (!atomic_compare_exchange_weak(&queue->claimed, &next, next + 1));
    return true;
}

static bool claim_next(struct lp_thread_pool *pool, struct claim *claim)
{
    return claim_from(&pool->queues[LP_POOL_URGENT], claim) ||
           claim_from(&pool->queues[LP_POOL_NORMAL], claim);
}

void lp_thread_pool_add(struct lp_thread_pool *pool, enum lp_pool_priority priority,
                        struct lp_pool_job *job, size_t part)
{
    struct queue *queue = &pool->queues[priority];
    size_t place = queue->added++ % LP_POOL_QUEUE_PARTS;
    atomic_store_explicit(&queue->at[place].job, job, memory_order_relaxed);
    atomic_store_explicit(&queue->at[place].part, part, memory_order_relaxed);
}

void lp_thread_pool_flush(struct lp_thread_pool *pool)
{
    int cpu = sched_getcpu();
    if (pool->callers_cpu != cpu)
        pool->callers_cpu = cpu;
    for (struct queue *queue = pool->queues; queue < pool->queues + LP_POOL_PRIORITIES; queue++) {
        if (queue->flushed != queue->added)
            queue->flushed = queue->added;
    }
    if (!pool->has_tried_to_start) /* the caller does the work of any that fail to */
        lp_thread_pool_start(pool);
    wake_one(pool);
}

bool lp_thread_pool_help(struct lp_thread_pool *pool, struct lp_scratch *scratch)
{
    struct claim claim;
    if (!claim_next(pool, &claim))
        return false;
    claim.job->run(claim.job, claim.part, scratch);
    return true;
}

void lp_thread_pool_finish(struct lp_thread_pool *pool, const struct lp_pool_job *job,
                           struct lp_scratch *scratch)
{
    while (!lp_pool_job_is_done(job) && lp_thread_pool_help(pool, scratch)) {
    }
    for (double start = lp_now(); !lp_pool_job_is_done(job);) {
        if (lp_now() - start > spin_seconds) /* a worker has lost its processor */
            usleep(PAUSE_MICROSECONDS);
    }
}

/* ---- A group at a time ---- */

struct group_job {
    struct lp_pool_job base;
    struct lp_task_group *group;
};

static void run_task(struct lp_pool_job *job, size_t part, struct lp_scratch *scratch)
{
    struct lp_task_group *group = ((struct group_job *)job)->group;
    lp_task_run(&group->reduction.work, &group->tasks[part], scratch);
    job->unfinished--;
}

void lp_thread_pool_run(struct lp_thread_pool *pool, struct lp_task_group *group,
                        struct lp_scratch *scratch)
{
    size_t count = group->reduction.task_count;
    if (pool->worker_count == 0 || count < 2) {
        for (size_t i = 0; i < count; i++)
            lp_task_run(&group->reduction.work, &group->tasks[i], scratch);
        return;
    }
    struct group_job job = {{run_task, count}, group};
    for (size_t i = 0; i < count; i++)
        lp_thread_pool_add(pool, LP_POOL_NORMAL, &job.base, i);
    lp_thread_pool_flush(pool);
    lp_thread_pool_finish(pool, &job.base, scratch);
}

/* ---- The threads ---- */

/* Linux often wakes a thread on its waker's processor, and leaves the two to take turns there for
 * longer than a call lasts. */
static void leave_callers_cpu(const struct lp_thread_pool *pool)
{
    int cpu = pool->callers_cpu;
    if (cpu < 0 || sched_getcpu() != cpu)
        return;
    cpu_set_t others = pool->cpus;
    CPU_CLR(cpu, &others);
    sched_setaffinity(0, sizeof others, &others);
}

static void *work(void *argument)
{
    struct lp_thread_pool *pool = argument;
    if (CPU_COUNT(&pool->cpus) > 0)
        sched_setaffinity(0, sizeof pool->cpus, &pool->cpus);
    /* Made here, so that it lies on this thread's NUMA node. */
    struct lp_scratch *scratch = lp_allocate(1, sizeof *scratch);
    lp_float_mode_enter();
    while (scratch && !pool->stopping) {
        leave_callers_cpu(pool);
        struct claim claim;
        if (claim_next(pool, &claim)) {
            wake_one(pool);
            claim.job->run(claim.job, claim.part, scratch);
        } else if (!spin_for_work(pool)) {
            sleep_until_work(pool);
        }
    }
    free(scratch);
    return NULL;
}

lpcoll_result lp_thread_pool_create(int threads, int numa_node, struct lp_thread_pool **pool)
{
    cpu_set_t cpus; /* too small only on a machine with far more than enough */
    CPU_ZERO(&cpus);
    if (threads > 1 && sched_getaffinity(0, sizeof cpus, &cpus) == 0) {
        threads = LP_MIN(threads, CPU_COUNT(&cpus));
        lp_cpus_keep_near("", numa_node, threads, &cpus);
    }
    int workers = LP_MAX(LP_MIN(threads, CPU_SETSIZE) - 1, 0);
    struct lp_thread_pool *made = *pool =
        lp_allocate(1, sizeof *made + (size_t)workers * sizeof(pthread_t));
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->change, NULL);
    if (workers == 0)
        return LPCOLL_SUCCESS;
    made->cpus = cpus;
    made->callers_cpu = -1;
    made->queues = lp_allocate(LP_POOL_PRIORITIES, sizeof *made->queues);
    made->worker_count = made->queues ? workers : 0;
    return made->queues ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

lpcoll_result lp_thread_pool_start(struct lp_thread_pool *pool)
{
    pool->has_tried_to_start = true;
    for (; pool->started < pool->worker_count; pool->started++)
        LP_TRY(lp_thread_start(&pool->workers[pool->started], "lpcoll-pool", work, pool));
    return LPCOLL_SUCCESS;
}

int lp_thread_pool_threads(const struct lp_thread_pool *pool)
{
    return pool->worker_count + 1;
}

int lp_thread_pool_running(const struct lp_thread_pool *pool)
{
    return pool->started + 1;
}

void lp_thread_pool_destroy(struct lp_thread_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->change);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->workers[i], NULL);
    pthread_cond_destroy(&pool->change);
    pthread_mutex_destroy(&pool->lock);
    free(pool->queues);
    free(pool);
}
