/* Threads that help a rank with the tasks of a piece. */
#ifndef LP_REDUCE_THREAD_POOL_H
#define LP_REDUCE_THREAD_POOL_H

#include "reduce/task.h"

/* A piece has no more full tiles than this, so further threads would find nothing to do. */
enum { LP_MOST_THREADS = LP_ACCUMULATOR_BYTES / (sizeof(float) * LP_TILE_VALUES) };

struct lp_thread_pool;

/* `threads` counts the one that runs calls, and is cut to the processors in the caller's affinity
 * mask. If that leaves one, *team is NULL. */
lpcoll_result lp_thread_pool_create(int threads, struct lp_thread_pool **team);
void lp_thread_pool_destroy(struct lp_thread_pool *team);

/* With the caller's; 1 for NULL. */
int lp_thread_pool_threads(const struct lp_thread_pool *team);

/* Returns when all tasks are done. The caller works too, on its own `scratch`. */
void lp_thread_pool_run(struct lp_thread_pool *team, const struct lp_work *work,
                        struct lp_task *tasks, size_t count, struct lp_scratch *scratch);

#endif
