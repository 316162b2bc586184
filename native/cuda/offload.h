/* Tasks that the kernels run. They read and write payloads in pinned memory, so only those cross
 * the bus, and a piece costs one launch and one event. */
#ifndef LP_CUDA_OFFLOAD_H
#define LP_CUDA_OFFLOAD_H

#include "cuda/kernels/catalog.h"
#include "cuda/stream.h"

/* Queues those of the tasks that are offloaded, whose codecs have been approved (see approval.h).
 * It is done with what they have received when it returns. */
lpcoll_result lp_offload_launch(struct lp_stream_context *stream, const struct lp_work *work,
                                const struct lp_task *tasks, size_t count,
                                struct lp_cuda_slot **launch);

/* Once the slot's work has ended: gives the same tasks their payloads and outcomes, and releases
 * the slot. */
lpcoll_result lp_offload_collect(struct lp_cuda_slot *launch, const struct lp_work *work,
                                 struct lp_task *tasks, size_t count);

#endif
