#include "cuda/device_op.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- On the caller's thread ---- */

/* The legacy default stream counts as captured while a stream that it would wait for is. */
static bool is_captured(lp_cu_stream stream)
{
    unsigned capture = LP_CU_STREAM_CAPTURE_STATUS_NONE;
    lp_cu_status status = lp_cu.stream_is_capturing(stream, &capture);
    return status == LP_CUDA_SUCCESS ? capture != LP_CU_STREAM_CAPTURE_STATUS_NONE
                                     : status == LP_CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

static lpcoll_result follow_stream(struct lp_cuda_visit *visit, uintptr_t handle)
{
    lp_cu_stream stream = (lp_cu_stream)handle; /* NOLINT(performance-no-int-to-ptr) */
    if (is_captured(stream))
        return lp_fail_argument("the array's stream is being captured, and a CUDA graph cannot "
                                "hold a collective; make the call outside the capture");
    lp_cu_event *event = &visit->events[visit->event_count];
    LP_TRY(lp_cu_check(lp_cu.event_create(event, LP_CU_EVENT_DISABLE_TIMING), "create an event"));
    visit->event_count++;
    lp_cu_status status = lp_cu.event_record(*event, stream);
    if (status == LP_CUDA_ERROR_INVALID_HANDLE)
        return lp_fail_argument("the array's stream, %#" PRIxPTR ", is not a stream of GPU %d, "
                                "which holds the array",
                                handle, visit->device->ordinal);
    return lp_cu_check(status, "record an event on the caller's stream");
}

static lpcoll_result follow_streams(struct lp_cuda_visit *visit, int ordinal,
                                    const uintptr_t *streams, size_t count)
{
    struct lp_cuda_device *device = NULL;
    LP_TRY(lp_cuda_device_open(ordinal, &device));
    LP_TRY(lp_cuda_enter(device));
    visit->device = device;
    lpcoll_result result = LPCOLL_SUCCESS;
    for (size_t i = 0; i < count && result == LPCOLL_SUCCESS; i++)
        result = follow_stream(visit, streams[i]);
    lp_cuda_leave();
    return result;
}

lpcoll_result lp_cuda_visit_create(int ordinal, const uintptr_t *streams, size_t stream_count,
                                   const struct lp_cuda_move *moves, size_t moves_before,
                                   size_t move_count, struct lp_cuda_visit **visit)
{
    /* The moves and the events follow it. */
    struct lp_cuda_visit *made = lp_allocate(1, sizeof *made + move_count * sizeof *moves +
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
        lp_cuda_visit_free(made);
        return result;
    }
    if (result != LPCOLL_SUCCESS)
        made->refusal = *lp_error_last();
    *visit = made;
    return LPCOLL_SUCCESS;
}

void lp_cuda_visit_free(struct lp_cuda_visit *visit)
{
    if (visit->event_count > 0 && lp_cuda_enter_quietly(visit->device)) {
        for (size_t i = 0; i < visit->event_count; i++)
            lp_cu.event_destroy(visit->events[i]);
        lp_cuda_leave();
    }
    free(visit);
}

/* ---- On the thread that runs the call ---- */

static lpcoll_result enter(const struct lp_cuda_visit *visit)
{
    return visit->refusal.code == LPCOLL_SUCCESS ? lp_cuda_enter(visit->device)
                                                 : lp_error_raise(&visit->refusal);
}

lpcoll_result lp_cuda_visit_test(const struct lp_cuda_visit *visit)
{
    LP_TRY(enter(visit));
    lp_cu_status status = LP_CUDA_SUCCESS;
    for (size_t i = 0; i < visit->event_count && status == LP_CUDA_SUCCESS; i++)
        status = lp_cu.event_query(visit->events[i]);
    lp_cuda_leave();
    return status == LP_CUDA_ERROR_NOT_READY ? LPCOLL_PENDING
                                             : lp_cu_check(status, "finish the work on the GPU");
}

static lpcoll_result make_moves(const struct lp_cuda_visit *visit, struct lp_cuda_station *station,
                                size_t begin, size_t end)
{
    for (size_t i = begin; i < end; i++)
        LP_TRY(lp_cuda_move(station, &visit->moves[i]));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_cuda_visit_move_in(const struct lp_cuda_visit *visit,
                                    struct lp_cuda_station *station)
{
    return make_moves(visit, station, 0, visit->moves_before);
}

lpcoll_result lp_cuda_visit_move_out(const struct lp_cuda_visit *visit,
                                     struct lp_cuda_station *station)
{
    LP_TRY(make_moves(visit, station, visit->moves_before, visit->move_count));
    return lp_station_finish(station);
}

static lpcoll_result await_caller(const struct lp_cuda_visit *visit,
                                  struct lp_cuda_patience patience)
{
    for (size_t i = 0; i < visit->event_count; i++)
        LP_TRY(lp_cuda_await_event(visit->events[i], patience,
                                   "the work that was on the CUDA stream before the call"));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_cuda_visit_begin(struct lp_cuda_visit *visit, struct lp_cuda_patience patience)
{
    LP_TRY(enter(visit));
    lpcoll_result result = await_caller(visit, patience);
    if (result == LPCOLL_SUCCESS)
        result = lp_station_borrow(visit->device, patience, &visit->station);
    if (result == LPCOLL_SUCCESS)
        return lp_cuda_visit_move_in(visit, visit->station);
    lp_cuda_leave();
    return result;
}

lpcoll_result lp_cuda_visit_finish(struct lp_cuda_visit *visit)
{
    return lp_cuda_visit_move_out(visit, visit->station);
}

void lp_cuda_visit_end(struct lp_cuda_visit *visit)
{
    if (!visit->station)
        return;
    lp_station_return(visit->station);
    visit->station = NULL;
    lp_cuda_leave();
}

lpcoll_result lp_cuda_visit_run(struct lp_cuda_visit *visit, const lpcoll_options *options)
{
    lpcoll_result result =
        lp_cuda_visit_begin(visit, (struct lp_cuda_patience){.options = options});
    if (result == LPCOLL_SUCCESS)
        result = lp_cuda_visit_finish(visit);
    lp_cuda_visit_end(visit);
    return result;
}

/* Residuals are lpcoll's own memory, so this need not wait for the caller's streams. */
void lp_cuda_clear_residuals(const struct lp_call *call)
{
    const struct lp_cuda_device *device = call->visit->device;
    if (!device || !lp_cuda_enter_quietly(device))
        return;
    bool any = false;
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (segment->residual && segment->count > 0)
            any |= lp_cu.fill(lp_cu_address_of(segment->residual), 0,
                              segment->count * sizeof(float), device->chores) == LP_CUDA_SUCCESS;
    }
    if (any)
        lp_cuda_drain_stream(device->chores);
    lp_cuda_leave();
}
