#include "cuda/device_op.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/approval.h"

/* ---- On the caller's thread ---- */

/* The legacy default stream counts as captured while a stream that it would wait for is. */
static bool is_captured(lp_cu_stream stream)
{
    unsigned capture = LP_CU_STREAM_CAPTURE_STATUS_NONE;
    lp_cu_status status = lp_cu.stream_is_capturing(stream, &capture);
    return status == LP_CUDA_SUCCESS ? capture != LP_CU_STREAM_CAPTURE_STATUS_NONE
                                     : status == LP_CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

lpcoll_result lp_cuda_refuse_capture(lp_cu_stream stream)
{
    if (is_captured(stream))
        return lp_fail_argument("the array's stream is being captured, and a CUDA graph cannot "
                                "hold a collective; make the call outside the capture");
    return LPCOLL_SUCCESS;
}

static lpcoll_result follow_stream(struct lp_device_op *device_op, uintptr_t handle)
{
    lp_cu_stream stream = (lp_cu_stream)handle; /* NOLINT(performance-no-int-to-ptr) */
    LP_TRY(lp_cuda_refuse_capture(stream));
    lp_cu_event *event = &device_op->events[device_op->event_count];
    LP_TRY(lp_cu_check(lp_cu.event_create(event, LP_CU_EVENT_DISABLE_TIMING), "create an event"));
    device_op->event_count++;
    lp_cu_status status = lp_cu.event_record(*event, stream);
    if (status == LP_CUDA_ERROR_INVALID_HANDLE)
        return lp_fail_argument("the array's stream, %#" PRIxPTR ", is not a stream of GPU %d, "
                                "which holds the array",
                                handle, device_op->device->ordinal);
    return lp_cu_check(status, "record an event on the caller's stream");
}

static lpcoll_result follow_streams(struct lp_device_op *device_op, int ordinal,
                                    const uintptr_t *streams, size_t count)
{
    struct lp_cuda_device *device = NULL;
    LP_TRY(lp_cuda_device_open(ordinal, &device));
    LP_TRY(lp_cuda_enter(device));
    device_op->device = device;
    lpcoll_result result = LPCOLL_SUCCESS;
    for (size_t i = 0; i < count && result == LPCOLL_SUCCESS; i++)
        result = follow_stream(device_op, streams[i]);
    lp_cuda_leave();
    return result;
}

lpcoll_result lp_device_op_create(int ordinal, const uintptr_t *streams, size_t stream_count,
                                  const struct lp_cuda_move *moves, size_t moves_before,
                                  size_t move_count, struct lp_device_op **device_op)
{
    /* The moves and the events follow it. */
    struct lp_device_op *made = lp_allocate(1, sizeof *made + move_count * sizeof *moves +
                                                   stream_count * sizeof(lp_cu_event));
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->moves = (struct lp_cuda_move *)(made + 1);
    made->moves_before = moves_before;
    made->move_count = move_count;
    made->events = (lp_cu_event *)(made->moves + move_count);
    if (move_count > 0)
        memcpy(made->moves, moves, move_count * sizeof *moves);

    lpcoll_result result = follow_streams(made, ordinal, streams, stream_count);
    if (result == LPCOLL_ERROR_ARGUMENT) {
        lp_device_op_free(made);
        return result;
    }
    if (result != LPCOLL_SUCCESS)
        made->refusal = *lp_error_last();
    *device_op = made;
    return LPCOLL_SUCCESS;
}

void lp_device_op_free(struct lp_device_op *device_op)
{
    if (device_op->event_count > 0 && lp_cuda_enter_quietly(device_op->device)) {
        for (size_t i = 0; i < device_op->event_count; i++)
            lp_cu.event_destroy(device_op->events[i]);
        lp_cuda_leave();
    }
    free(device_op);
}

/* ---- On the thread that runs the call ---- */

static lpcoll_result enter(const struct lp_device_op *device_op)
{
    return device_op->refusal.code == LPCOLL_SUCCESS ? lp_cuda_enter(device_op->device)
                                                     : lp_error_raise(&device_op->refusal);
}

lpcoll_result lp_device_op_test(const struct lp_device_op *device_op)
{
    LP_TRY(enter(device_op));
    lpcoll_result result = LPCOLL_SUCCESS;
    for (size_t i = 0; i < device_op->event_count && result == LPCOLL_SUCCESS; i++)
        result = lp_cuda_test_event(device_op->events[i]);
    lp_cuda_leave();
    return result;
}

static lpcoll_result make_moves(const struct lp_device_op *device_op,
                                struct lp_stream_context *stream, size_t begin, size_t end)
{
    for (size_t i = begin; i < end; i++) {
        lp_cu_function kernel = NULL;
        if (lp_cuda_move_suits_kernel(&device_op->moves[i]))
            LP_TRY(lp_cuda_approve_copy(stream, &kernel));
        LP_TRY(lp_cuda_move(stream, &device_op->moves[i], kernel));
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_device_op_move_in(const struct lp_device_op *device_op,
                                   struct lp_stream_context *stream)
{
    return make_moves(device_op, stream, 0, device_op->moves_before);
}

lpcoll_result lp_device_op_move_out(const struct lp_device_op *device_op,
                                    struct lp_stream_context *stream)
{
    LP_TRY(make_moves(device_op, stream, device_op->moves_before, device_op->move_count));
    return lp_stream_finish(stream);
}

static lpcoll_result await_caller(const struct lp_device_op *device_op, struct lp_waiter *waiter)
{
    for (size_t i = 0; i < device_op->event_count; i++)
        LP_TRY(lp_cuda_await_event(device_op->events[i], waiter,
                                   "the work that was on the CUDA stream before the call"));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_device_op_begin(struct lp_device_op *device_op, struct lp_waiter *waiter)
{
    LP_TRY(enter(device_op));
    lpcoll_result result = await_caller(device_op, waiter);
    if (result == LPCOLL_SUCCESS)
        result = lp_stream_borrow(device_op->device, waiter, &device_op->stream);
    if (result == LPCOLL_SUCCESS)
        return lp_device_op_move_in(device_op, device_op->stream);
    lp_cuda_leave();
    return result;
}

lpcoll_result lp_device_op_finish(struct lp_device_op *device_op)
{
    return lp_device_op_move_out(device_op, device_op->stream);
}

void lp_device_op_end(struct lp_device_op *device_op)
{
    if (!device_op->stream)
        return;
    lp_stream_return(device_op->stream);
    device_op->stream = NULL;
    lp_cuda_leave();
}

lpcoll_result lp_device_op_run(struct lp_device_op *device_op, const lpcoll_options *options)
{
    struct lp_waiter waiter = lp_cuda_lone_waiter(options);
    lpcoll_result result = lp_device_op_begin(device_op, &waiter);
    if (result == LPCOLL_SUCCESS)
        result = lp_device_op_finish(device_op);
    lp_device_op_end(device_op);
    return result;
}
