/* Whoever is awake claims the next task. So the caller never waits for a worker to wake, only for
 * tasks that have been begun. */
#include "reduce/thread_pool.h"

#include <sched.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/float_mode.h"
#include "base/thread.h"

/* Longer than it takes to send a frame, so that nobody sleeps while a fast call goes on. */
static const double spin_seconds = 100e-6;

struct worker {
    struct lp_scratch scratch;
    struct lp_thread_pool *pool;
    pthread_t thread;
};

struct queued_task {
    struct lp_pool_job *job;
    struct lp_task *task;
};

struct lp_thread_pool {
    /* A ring with one writer. It is so long that a place is written again only once the task that
     * was there has finished, even if jobs start out of the order in which they must be done. */
    struct queued_task *queue;
    size_t queue_length;
    _Alignas(64) atomic_size_t queued;
    _Alignas(64) atomic_size_t claimed;

    _Alignas(64) atomic_int sleepers;
    atomic_bool has_waiter; /* the caller waits for a job */
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t change;
    int worker_count;
    struct worker workers[];
};

/* ---- Sleeping ---- */

/* For the job's end or, without one, for anything that a worker should do. */
static bool is_ready(struct lp_thread_pool *pool, const struct lp_pool_job *job)
{
    return job ? lp_pool_job_is_done(job) : pool->claimed < pool->queued || pool->stopping;
}

/* A sleeper counts itself and then looks again; a waker makes its change and then looks at the
 * count. So one of the two sees the other. */
static void await(struct lp_thread_pool *pool, const struct lp_pool_job *job)
{
    for (double start = lp_now(); lp_now() - start < spin_seconds;) {
        if (is_ready(pool, job))
            return;
        if (!job) /* an idle worker gives way to whoever has work */
            sched_yield();
    }
    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    while (!is_ready(pool, job))
        pthread_cond_wait(&pool->change, &pool->lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void wake_all(struct lp_thread_pool *pool)
{
    if (pool->sleepers == 0)
        return;
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->change);
}

/* ---- Jobs ---- */

void lp_thread_pool_start(struct lp_thread_pool *pool, struct lp_pool_job *job,
                          struct lp_task_group *group)
{
    size_t first = pool->queued;
    size_t end = first;
    for (size_t i = 0; i < group->reduction.task_count; i++)
        pool->queue[end++ % pool->queue_length] = (struct queued_task){job, &group->tasks[i]};
    job->group = group;
    job->unfinished = end - first;
    pool->queued = end;
    wake_all(pool);
}

bool lp_thread_pool_help(struct lp_thread_pool *pool, struct lp_scratch *scratch)
{
    size_t next = pool->claimed;
    do {
        if (next >= pool->queued)
            return false;
    } while (!atomic_compare_exchange_weak(&pool->claimed, &next, next + 1));
    struct queued_task mine = pool->queue[next % pool->queue_length];
    lp_task_run(&mine.job->group->reduction.work, mine.task, scratch);
    if (--mine.job->unfinished == 0 && pool->has_waiter)
        wake_all(pool);
    return true;
}

void lp_thread_pool_finish(struct lp_thread_pool *pool, const struct lp_pool_job *job,
                           struct lp_scratch *scratch)
{
    while (!lp_pool_job_is_done(job) && lp_thread_pool_help(pool, scratch)) {
    }
    if (lp_pool_job_is_done(job))
        return;
    pool->has_waiter = true;
    await(pool, job);
    pool->has_waiter = false;
}

void lp_thread_pool_run(struct lp_thread_pool *pool, struct lp_task_group *group,
                        struct lp_scratch *scratch)
{
    if (pool->worker_count > 0 && group->reduction.task_count > 1) {
        struct lp_pool_job job;
        lp_thread_pool_start(pool, &job, group);
        lp_thread_pool_finish(pool, &job, scratch);
        return;
    }
    for (size_t i = 0; i < group->reduction.task_count; i++)
        lp_task_run(&group->reduction.work, &group->tasks[i], scratch);
}

/* ---- The threads ---- */

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct lp_thread_pool *pool = worker->pool;
    lp_float_mode_enter();
    while (!pool->stopping) {
        if (!lp_thread_pool_help(pool, &worker->scratch))
            await(pool, NULL);
    }
    return NULL;
}

static int allowed_processors(void)
{
    cpu_set_t mask; /* too small only on a machine with far more than enough */
    return sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : LP_MOST_THREADS;
}

lpcoll_result lp_thread_pool_create(int threads, struct lp_thread_pool **pool)
{
    int workers = LP_MAX(LP_MIN(LP_MIN(threads, LP_MOST_THREADS), allowed_processors()) - 1, 0);
    struct lp_thread_pool *made = *pool =
        lp_allocate(1, sizeof *made + (size_t)workers * sizeof(struct worker));
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->change, NULL);
    if (workers == 0)
        return LPCOLL_SUCCESS;
    made->queue_length =
        (size_t)(workers + 1) * 2 * LP_POOL_JOBS_PER_THREAD * LP_MOST_TILES_PER_PIECE;
    made->queue = lp_allocate(made->queue_length, sizeof *made->queue);
    if (!made->queue)
        return LPCOLL_ERROR_SYSTEM;
    for (; made->worker_count < workers; made->worker_count++) {
        struct worker *worker = &made->workers[made->worker_count];
        worker->pool = made;
        LP_TRY(lp_thread_start(&worker->thread, "lpcoll-pool", work, worker));
    }
    return LPCOLL_SUCCESS;
}

int lp_thread_pool_threads(const struct lp_thread_pool *pool)
{
    return pool->worker_count + 1;
}

void lp_thread_pool_destroy(struct lp_thread_pool *pool)
{
    if (!pool)
        return;
    pool->stopping = true;
    wake_all(pool);
    for (int i = 0; i < pool->worker_count; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->change);
    pthread_mutex_destroy(&pool->lock);
    free(pool->queue);
    free(pool);
}
