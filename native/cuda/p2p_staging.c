#include "cuda/p2p_staging.h"

#include <stdlib.h>
#include <string.h>

/* Further sends fetch each frame when they need it. */
enum { MOST_READERS_AHEAD = LP_CUDA_SLOTS / 4, WINDOW_BYTES = LP_CUDA_COPY_SLOT_BYTES };

static lpcoll_result leave_with(lpcoll_result result)
{
    lp_cuda_leave();
    return result;
}

static lpcoll_result find_stream(struct lp_p2p_staging *staging, struct lp_cuda_device *device,
                                 struct lp_stream_context **stream)
{
    for (*stream = staging->streams; *stream; *stream = (*stream)->next) {
        if ((*stream)->device == device)
            return LPCOLL_SUCCESS;
    }
    LP_TRY(lp_stream_borrow(device, staging->waiter, stream));
    (*stream)->next = staging->streams;
    staging->streams = *stream;
    return LPCOLL_SUCCESS;
}

static lpcoll_result begin(struct lp_p2p_staging *staging, struct lp_p2p_array *array, char *data)
{
    LP_TRY(find_stream(staging, array->device_op->device, &array->stream));
    LP_TRY(lp_device_op_move_in(array->device_op, array->stream));
    LP_TRY(lp_stream_upload(array->stream, data, array->early, array->early_bytes));
    lp_p2p_array_drop(array);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_p2p_array_open(struct lp_p2p_staging *staging, struct lp_p2p_array *array,
                                char *data)
{
    if (array->stream)
        return LPCOLL_SUCCESS;
    LP_TRY(lp_device_op_test(array->device_op));
    LP_TRY(lp_cuda_enter(array->device_op->device));
    return leave_with(begin(staging, array, data));
}

/* ---- Sends ---- */

static lpcoll_result fetch_window(struct lp_p2p_array *array, const char *data, uint64_t total,
                                  int which)
{
    uint64_t offset = array->window_begin + (uint64_t)which * WINDOW_BYTES;
    array->windows[which] = NULL;
    if (offset >= total)
        return LPCOLL_SUCCESS;
    return lp_stream_fetch(array->stream, data + offset, LP_MIN(total - offset, WINDOW_BYTES),
                           &array->windows[which]);
}

static lpcoll_result read_windows(struct lp_p2p_staging *staging, struct lp_p2p_array *array,
                                  const char *data, uint64_t total, uint64_t offset, char *to,
                                  size_t bytes)
{
    for (uint64_t end = offset + bytes; offset < end && array->windows[0];) {
        uint64_t window_end = LP_MIN(array->window_begin + WINDOW_BYTES, total);
        size_t part = LP_MIN(end, window_end) - offset;
        LP_TRY(lp_slot_await(array->stream, array->windows[0]));
        memcpy(to, array->windows[0]->memory + (offset - array->window_begin), part);
        to += part;
        offset += part;
        if (offset == window_end) {
            lp_slot_release(array->windows[0]);
            array->windows[0] = array->windows[1];
            array->window_begin = offset;
            LP_TRY(fetch_window(array, data, total, 1));
            staging->readers_ahead -= offset == total;
        }
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result read_bytes(struct lp_p2p_staging *staging, struct lp_p2p_array *array,
                                const char *data, uint64_t total, uint64_t offset, void *to,
                                size_t bytes)
{
    /* After its first frame a send may wait for ever, so until the second it holds no slot. */
    if (!array->windows[0] && offset > 0 && staging->readers_ahead < MOST_READERS_AHEAD) {
        staging->readers_ahead++;
        array->window_begin = offset;
        LP_TRY(fetch_window(array, data, total, 0));
        LP_TRY(fetch_window(array, data, total, 1));
    }
    return array->windows[0] ? read_windows(staging, array, data, total, offset, to, bytes)
                             : lp_stream_download(array->stream, to, data + offset, bytes);
}

lpcoll_result lp_p2p_array_read(struct lp_p2p_staging *staging, struct lp_p2p_array *array,
                                const char *data, uint64_t total, uint64_t offset, void *to,
                                size_t bytes)
{
    LP_TRY(lp_cuda_enter(array->device_op->device));
    return leave_with(read_bytes(staging, array, data, total, offset, to, bytes));
}

/* ---- Receives ---- */

lpcoll_result lp_p2p_array_write(struct lp_p2p_array *array, char *data, uint64_t offset,
                                 struct lp_bytes from)
{
    if (array->stream) {
        LP_TRY(lp_cuda_enter(array->device_op->device));
        return leave_with(lp_stream_upload(array->stream, data + offset, from.data, from.size));
    }
    array->early = malloc(from.size);
    if (!array->early)
        return lp_fail_errno("cannot keep a message until its array is ready");
    memcpy(array->early, from.data, from.size);
    array->early_bytes = from.size;
    return LPCOLL_SUCCESS;
}

/* ---- Ending ---- */

lpcoll_result lp_p2p_array_close(struct lp_p2p_array *array)
{
    LP_TRY(lp_cuda_enter(array->device_op->device));
    return leave_with(lp_device_op_move_out(array->device_op, array->stream));
}

void lp_p2p_array_drop(struct lp_p2p_array *array)
{
    free(array->early);
    array->early = NULL;
    array->early_bytes = 0;
}

void lp_p2p_staging_close(struct lp_p2p_staging *staging)
{
    for (struct lp_stream_context *stream; (stream = staging->streams);) {
        staging->streams = stream->next;
        bool entered = lp_cuda_enter_quietly(stream->device);
        lp_stream_return(stream);
        if (entered)
            lp_cuda_leave();
    }
    staging->readers_ahead = 0;
}
