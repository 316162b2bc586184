/* The tasks of a group that are not offloaded: the CPU runs them, on a pinned mirror of their
 * piece's memory. */
#ifndef LP_CUDA_STAGING_H
#define LP_CUDA_STAGING_H

#include "cuda/stream.h"
#include "reduce/cpu_executor.h"

/* With a piece's first source: claims a slot for the mirror, and queues copies into it of what the
 * step will read. */
lpcoll_result lp_staging_fetch(struct lp_stream_context *stream, const struct lp_task_group *group,
                               struct lp_cuda_slot **mirror);

/* Once the mirror's work has ended. After the last source, it queues the copies back and releases
 * the mirror. The tasks' addresses are changed. */
lpcoll_result lp_staging_run(struct lp_stream_context *stream, struct lp_task_group *group,
                             struct lp_cuda_slot *mirror, const struct lp_cpu *cpu);

#endif
