/* Tasks that the kernels run. They read and write payloads in pinned memory, so only those cross
 * the bus, and a piece costs one launch for each codec in it and one event. */
#ifndef LP_CUDA_OFFLOAD_H
#define LP_CUDA_OFFLOAD_H

#include "cuda/kernels/catalog.h"
#include "cuda/stream.h"

/* Only pieces of arrays so small that a job outweighs their values have more tiles. */
enum { LP_OFFLOAD_MOST_TASKS = 512 };

struct lp_offload {
    struct lp_stream_context *stream;
    /* Zero at first. By slot: a launch that nobody waits for, and whose reports are unread. */
    struct lp_unread_launch {
        uint64_t number;
        size_t jobs; /* 0 if there is none */
        int peer;
    } unread[LP_CUDA_SLOTS];
    uint64_t launches;
};

/* Queues tasks whose codecs have been approved (see module.h). `peer` sent what they have received.
 */
lpcoll_result lp_offload_launch(struct lp_offload *offload, const struct lp_work *work,
                                const struct lp_task *tasks, size_t count, int peer,
                                struct lp_cuda_slot **launch);

/* One of these two follows. The first waits, and gives the tasks their payloads and outcomes. The
 * second is for tasks that make nothing; a malformed payload then fails a later function. */
lpcoll_result lp_offload_collect(struct lp_offload *offload, const struct lp_work *work,
                                 struct lp_cuda_slot *launch, struct lp_task *tasks, size_t count);
static inline void lp_offload_detach(struct lp_cuda_slot *launch)
{
    lp_slot_release(launch);
}

/* Waits for all launches that were detached. */
lpcoll_result lp_offload_finish(struct lp_offload *offload);

/* The jobs and reports are wherever the device can reach them. */
lpcoll_result lp_offload_start_jobs(struct lp_stream_context *stream,
                                    const struct lp_cuda_kernel *kernel, const struct lp_job *jobs,
                                    struct lp_job_report *reports, size_t count);

#endif
