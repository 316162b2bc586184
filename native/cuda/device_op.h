/* One call's use of a GPU: the caller's work that must end first, and the moves around the call.
 *
 * lpcoll's stream is never made to wait for a caller's: what was queued behind a stream that never
 * finishes could not be called back, and would touch the arrays after the call had failed. The
 * thread that runs the call waits instead, and queues nothing until then. */
#ifndef LP_CUDA_DEVICE_OP_H
#define LP_CUDA_DEVICE_OP_H

#include "cuda/move.h"

struct lp_device_op {
    struct lp_cuda_device *device;
    struct lp_error refusal; /* by the driver, before the call began */
    lp_cu_event *events;     /* one on each of the caller's streams */
    size_t event_count;
    struct lp_cuda_move *moves;
    size_t moves_before, move_count;
    struct lp_stream_context *stream; /* from begin to end */
};

/* On the caller's thread. The call follows what is on the streams now.
 *
 * Trouble with the driver is kept for the call to fail with, so that other ranks hear of it. */
lpcoll_result lp_device_op_create(int ordinal, const uintptr_t *streams, size_t stream_count,
                                  const struct lp_cuda_move *moves, size_t moves_before,
                                  size_t move_count, struct lp_device_op **device_op);
void lp_device_op_free(struct lp_device_op *device_op);

/* LPCOLL_PENDING while the caller's streams have not come far enough. */
lpcoll_result lp_device_op_test(const struct lp_device_op *device_op);

/* Waits for the caller's streams, enters the context, borrows a stream context and makes the first
 * moves. `finish` makes the last ones and waits. `end` follows `begin` in any case, and records no
 * error; after it, the device is done with the call's memory. */
lpcoll_result lp_device_op_begin(struct lp_device_op *device_op, struct lp_waiter *waiter);
lpcoll_result lp_device_op_finish(struct lp_device_op *device_op);
void lp_device_op_end(struct lp_device_op *device_op);

/* All three, for a device op that consists of its moves. */
lpcoll_result lp_device_op_run(struct lp_device_op *device_op, const lpcoll_options *options);

/* The moves alone, on a stream context that someone else holds. */
lpcoll_result lp_device_op_move_in(const struct lp_device_op *device_op,
                                   struct lp_stream_context *stream);
lpcoll_result lp_device_op_move_out(const struct lp_device_op *device_op,
                                    struct lp_stream_context *stream);

/* For a caller's stream, with its device's context. */
lpcoll_result lp_cuda_refuse_capture(lp_cu_stream stream);

#endif
