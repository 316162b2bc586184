/* Threads that run tasks for the one thread that runs a call, which helps when it has time. */
#ifndef LP_REDUCE_THREAD_POOL_H
#define LP_REDUCE_THREAD_POOL_H

#include <stdatomic.h>

#include "reduce/task_group.h"

enum {
    LP_MOST_THREADS = 8,
    /* Of any so many jobs for each thread, the first must be done before the next starts. */
    LP_POOL_JOBS_PER_THREAD = 2,
};

struct lp_thread_pool;

/* `threads` counts the one that runs calls, and is cut to the processors in the caller's affinity
 * mask. Destroy the pool even after a failure. */
lpcoll_result lp_thread_pool_create(int threads, struct lp_thread_pool **pool);
void lp_thread_pool_destroy(struct lp_thread_pool *pool);

int lp_thread_pool_threads(const struct lp_thread_pool *pool);

/* The tasks of a group. */
struct lp_pool_job {
    struct lp_task_group *group;
    atomic_size_t unfinished;
};

static inline bool lp_pool_job_is_done(const struct lp_pool_job *job)
{
    return job->unfinished == 0;
}

void lp_thread_pool_start(struct lp_thread_pool *pool, struct lp_pool_job *job,
                          struct lp_task_group *group);

/* Runs one task, of any job, on the caller's `scratch`. False if none was waiting. */
bool lp_thread_pool_help(struct lp_thread_pool *pool, struct lp_scratch *scratch);

/* Helps, and then waits, until the job is done. */
void lp_thread_pool_finish(struct lp_thread_pool *pool, const struct lp_pool_job *job,
                           struct lp_scratch *scratch);

/* Start and finish, but a task that is alone wakes nobody. */
void lp_thread_pool_run(struct lp_thread_pool *pool, struct lp_task_group *group,
                        struct lp_scratch *scratch);

#endif
