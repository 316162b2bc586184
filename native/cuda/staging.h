/* Tasks that the CPU runs for a GPU, on a pinned mirror of their piece's memory. */
#ifndef LP_CUDA_STAGING_H
#define LP_CUDA_STAGING_H

#include "cuda/stream.h"
#include "reduce/thread_pool.h"

/* Takes a slot for the mirror, and queues copies into it of what the step will read. */
lpcoll_result lp_staging_fetch(struct lp_stream_context *stream, const struct lp_work *work,
                               const struct lp_task *tasks, size_t count,
                               struct lp_cuda_slot **mirror);

/* Runs the same tasks for one source. After the last, it queues the copies back, and releases the
 * mirror. The tasks' addresses are changed. */
lpcoll_result lp_staging_run(struct lp_stream_context *stream, const struct lp_work *work,
                             struct lp_task *tasks, size_t count, struct lp_cuda_slot *mirror,
                             struct lp_thread_pool *team, struct lp_scratch *scratch);

#endif
