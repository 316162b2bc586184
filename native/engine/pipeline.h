/* Runs a schedule over the wire, so that encoding, transfer and decoding overlap.
 *
 * Time advances in ticks. In a tick, each step works on one batch of its shard's pieces, one batch
 * later than the steps of the next stage. Two cursors walk through the same sequence of (tick,
 * piece, step): one receives and computes, the other sends what was computed. What is sent in a
 * tick is received in the next, so a batch is the window that keeps the links busy. */
#ifndef LP_ENGINE_PIPELINE_H
#define LP_ENGINE_PIPELINE_H

#include "engine/wire.h"

struct lp_buffer {
    char *start;
    size_t bytes;
};

/* Memory that outlives a call. Its size follows from the window and the schedules used, not from
 * any message. */
struct lp_pipeline_memory {
    struct lp_reducer_memory *workspace;
    struct lp_thread_pool *team; /* NULL for one thread */
    size_t window_bytes;         /* see window.h */
    struct lp_buffer tables;     /* the shards, and then the steps' lanes */
    struct lp_buffer held;       /* messages that wait to be sent */
};

lpcoll_result lp_pipeline_memory_init(struct lp_pipeline_memory *memory, int threads);
void lp_pipeline_memory_free(struct lp_pipeline_memory *memory);

lpcoll_result lp_pipeline_run(const struct lp_call *call, const struct lp_schedule *schedule,
                              struct lp_wire *wire, struct lp_pipeline_memory *memory,
                              double *relative_error);

#endif
