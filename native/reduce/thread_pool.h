/* Threads that work for the one thread that runs a call, which helps when it has time. Only that
 * thread calls these functions. */
#ifndef LP_REDUCE_THREAD_POOL_H
#define LP_REDUCE_THREAD_POOL_H

#include <stdatomic.h>

#include "reduce/task_group.h"

/* So many parts of each priority may wait at once. */
enum { LP_POOL_QUEUE_PARTS = 4096 };

struct lp_thread_pool;

/* `threads` counts the one that runs calls, and is cut to the processors in the caller's affinity
 * mask. The others stay near the caller and `numa_node`, which may be negative. They start when
 * there is work for them, or with lp_thread_pool_start(). */
lpcoll_result lp_thread_pool_create(int threads, int numa_node, struct lp_thread_pool **pool);
lpcoll_result lp_thread_pool_start(struct lp_thread_pool *pool);
void lp_thread_pool_destroy(struct lp_thread_pool *pool);

/* How many it may have, and how many of those have started. Both count the caller. */
int lp_thread_pool_threads(const struct lp_thread_pool *pool);
int lp_thread_pool_running(const struct lp_thread_pool *pool);

/* Work in parts that may run at once. */
struct lp_pool_job {
    /* On any thread. It must not touch the job once it has brought `unfinished` to 0. */
    void (*run)(struct lp_pool_job *job, size_t part, struct lp_scratch *scratch);
    atomic_size_t unfinished;
};

static inline bool lp_pool_job_is_done(const struct lp_pool_job *job)
{
    return job->unfinished == 0;
}

/* What the network waits for comes first. */
enum lp_pool_priority { LP_POOL_URGENT, LP_POOL_NORMAL, LP_POOL_PRIORITIES };

/* The parts that have been added begin to run with the flush. */
void lp_thread_pool_add(struct lp_thread_pool *pool, enum lp_pool_priority priority,
                        struct lp_pool_job *job, size_t part);
void lp_thread_pool_flush(struct lp_thread_pool *pool);

/* Runs one part, of any job, on the caller's `scratch`. False if none was waiting. */
bool lp_thread_pool_help(struct lp_thread_pool *pool, struct lp_scratch *scratch);

/* Helps, and then waits, until the job is done. */
void lp_thread_pool_finish(struct lp_thread_pool *pool, const struct lp_pool_job *job,
                           struct lp_scratch *scratch);

/* Returns once the group's tasks have run. A task that is alone wakes nobody. */
void lp_thread_pool_run(struct lp_thread_pool *pool, struct lp_task_group *group,
                        struct lp_scratch *scratch);

#endif
