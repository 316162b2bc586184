/* Runs a schedule over the wire, so that encoding, transfer and decoding overlap.
 *
 * Cursors walk through one order, each at its own pace. One receives messages and submits them to
 * the executor, and one sends what has been completed. For an executor that keeps pieces in flight,
 * two more run ahead: one submits the leaves, and one announces the other steps' inputs. An
 * executor that gathers gets its leaves from the receiving cursor. */
#ifndef LP_ENGINE_PIPELINE_H
#define LP_ENGINE_PIPELINE_H

#include "engine/wire.h"
#include "reduce/executor.h"

/* Memory that outlives a call. Its size follows from the window and the schedules used, not from
 * any array. All zero at first, but for the window. */
struct lp_pipeline_memory {
    size_t window_bytes;     /* see window.h */
    struct lp_buffer tables; /* the shards, and then each step's place among a slot's buffers */
    struct lp_buffer send_buffers; /* messages that wait to be sent */
    struct lp_buffer measures;
    struct lp_wire_memory wire;
};

lpcoll_result lp_pipeline_memory_init(struct lp_pipeline_memory *memory, int size);
void lp_pipeline_memory_free(struct lp_pipeline_memory *memory);

struct lp_pipeline_report {
    /* Set by the caller, or NULL. The first is told whenever the executor has had pieces. */
    struct lp_telemetry *codec_timer;
    struct lp_sampler *sampler;

    double relative_error;
};

/* After a failure, pieces may be in flight until the executor's end(). */
lpcoll_result lp_pipeline_run(const struct lp_call *call, const struct lp_schedule *schedule,
                              struct lp_executor *executor, struct lp_wire *wire,
                              struct lp_pipeline_memory *memory, struct lp_pipeline_report *report);

#endif
