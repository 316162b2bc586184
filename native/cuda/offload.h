/* Gathers the pieces that the kernels run into launches. Nothing here waits.
 *
 * Each message that is received goes to the device at once. With its last source, a piece becomes
 * one job for each tile, which adds all the sources. A launch takes the jobs of many pieces, of any
 * steps but of one tick: those cannot depend on each other. */
#ifndef LP_CUDA_OFFLOAD_H
#define LP_CUDA_OFFLOAD_H

#include "cuda/outbox.h"
#include "cuda/stream.h"

/* All zero at first. */
struct lp_offload {
    struct lp_stream_context *stream;
    struct lp_outbox outbox;
    size_t most_jobs;                               /* in a launch */
    size_t table_bytes, message_bytes, piece_bytes; /* the most that each uploads */

    /* The workspace's device memory: what is uploaded, and two banks that the ticks take in turn
     * for what the jobs write. */
    lp_cu_address inbox, banks[2];
    lp_cu_address next_in, next_out;

    uint64_t ticks;
    uint64_t tiles_to_come;                      /* in this tick */
    uint64_t before_this_tick, before_last_tick; /* entries of the outbox */

    struct lp_job_table table;
    struct lp_buffer table_memory;
    struct lp_buffer sources; /* of the current piece, by tile and then by source */
    struct lp_task_group group;
    struct lp_job_places places[LP_MOST_TILES_PER_PIECE];
};

/* Gives the stream context a workspace for ticks of `batch` pieces a step. Fails only for want of
 * memory, or if the driver does. */
lpcoll_result lp_offload_start(struct lp_offload *offload, struct lp_stream_context *stream,
                               const struct lp_reducer *reducer, uint64_t batch);

/* These are as in lp_executor_ops. The piece has tiles, all of approved codecs (see approval.h). */
void lp_offload_begin_tick(struct lp_offload *offload, uint64_t tiles);
bool lp_offload_has_room(const struct lp_offload *offload);
lpcoll_result lp_offload_submit(struct lp_offload *offload, struct lp_reducer *reducer,
                                const struct lp_piece *piece);
bool lp_offload_is_busy(const struct lp_offload *offload);
lpcoll_result lp_offload_poll(struct lp_offload *offload);

/* After the last source of any piece, also of one that was staged. Launches, if it is time. */
lpcoll_result lp_offload_advance(struct lp_offload *offload, size_t tiles);

void lp_offload_free(struct lp_offload *offload);

#endif
