/* The pieces that the kernels do not run: the CPU does, in order, each on a pinned mirror of its
 * memory. Nothing here waits. */
#ifndef LP_CUDA_STAGING_H
#define LP_CUDA_STAGING_H

#include "cuda/stream.h"
#include "reduce/cpu_executor.h"

enum { LP_STAGING_DEPTH = 8, LP_STAGING_PREFETCHED = 4 };

struct lp_staged_piece {
    struct lp_task_group group;
    struct lp_cuda_slot *mirror; /* NULL if the piece is empty */
};

/* All zero at first, but for `cpu`. */
struct lp_staging {
    const struct lp_cpu *cpu;
    struct lp_stream_context *stream;
    struct lp_staged_piece entries[LP_STAGING_DEPTH];
    uint64_t submitted, completed;
    struct lp_cuda_slot *summing_mirror; /* from the first of a piece's sources to the last */

    struct lp_task_group announced;
    struct lp_cuda_slot *prefetched[LP_STAGING_PREFETCHED]; /* mirrors */
    uint64_t prefetched_count, taken_count;
};

/* Abandons the pieces of any earlier call. */
void lp_staging_start(struct lp_staging *staging, struct lp_stream_context *stream);

static inline size_t lp_staging_in_flight(const struct lp_staging *staging)
{
    return staging->submitted - staging->completed;
}

/* These are as in lp_executor_ops. A piece is complete once the copies back have been queued. */
lpcoll_result lp_staging_prefetch(struct lp_staging *staging, struct lp_reducer *reducer,
                                  const struct lp_piece *piece);
lpcoll_result lp_staging_submit(struct lp_staging *staging, struct lp_reducer *reducer,
                                const struct lp_piece *piece);
lpcoll_result lp_staging_poll(struct lp_staging *staging);

void lp_staging_free(struct lp_staging *staging);

#endif
