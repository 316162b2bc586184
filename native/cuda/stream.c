#include "cuda/stream.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"

enum { SCANS_AHEAD = 2 };

/* ---- Borrowing ---- */

/* Gets what the stream still lacks, so one whose set-up failed can be tried again. */
static lpcoll_result set_up(struct lp_stream_context *stream)
{
    struct lp_cuda_slot *slots = stream->copies.slots;
    LP_TRY(lp_cu_need_stream(&stream->handle));
    LP_TRY(lp_cu_need_pinned(&slots[0].memory, LP_CUDA_SLOTS * (size_t)LP_CUDA_COPY_SLOT_BYTES));
    for (size_t i = 0; i < LP_CUDA_SLOTS; i++) {
        slots[i].memory = slots[0].memory + i * LP_CUDA_COPY_SLOT_BYTES;
        slots[i].taken = slots[i].busy = false;
        LP_TRY(lp_cu_need_event(&slots[i].event));
    }
    return LPCOLL_SUCCESS;
}

static void put_back(struct lp_stream_context *stream)
{
    struct lp_cuda_device *device = stream->device;
    pthread_mutex_lock(&device->lock);
    stream->next = device->idle_streams;
    device->idle_streams = stream;
    pthread_mutex_unlock(&device->lock);
}

lpcoll_result lp_stream_borrow(struct lp_cuda_device *device, struct lp_waiter *waiter,
                               struct lp_stream_context **stream)
{
    pthread_mutex_lock(&device->lock);
    struct lp_stream_context *found = device->idle_streams;
    if (found)
        device->idle_streams = found->next;
    pthread_mutex_unlock(&device->lock);
    if (!found && !(found = calloc(1, sizeof *found)))
        return lp_fail_errno("cannot allocate memory for a call on a GPU");
    found->next = NULL;
    found->device = device;
    found->waiter = waiter;
    lpcoll_result result = set_up(found);
    if (result == LPCOLL_SUCCESS)
        *stream = found;
    else
        put_back(found);
    return result;
}

void lp_stream_return(struct lp_stream_context *stream)
{
    struct lp_workspace *workspace = stream->workspace;
    stream->workspace = NULL;
    if (lp_cuda_drain_stream(stream->handle) && (!workspace || lp_workspace_drain(workspace))) {
        if (workspace)
            lp_workspace_return(workspace);
        put_back(stream);
        return;
    }
    /* The device may yet write the stream's memory, so nobody gets it again. */
    lp_log(stream->waiter->options, LPCOLL_LOG_WARNING,
           "GPU %d does not answer; if it ever does, it may still touch the failed call's arrays",
           stream->device->ordinal);
    free(workspace);
    free(stream);
}

lpcoll_result lp_stream_finish(struct lp_stream_context *stream)
{
    return lp_cuda_await_stream(stream->handle, stream->waiter, LP_CUDA_OWN_WORK);
}

/* ---- Slots ---- */

struct lp_cuda_slot *lp_slot_claim(struct lp_cuda_pool *pool)
{
    struct lp_cuda_slot *slot = NULL;
    do
        slot = &pool->slots[pool->next++ % LP_CUDA_SLOTS];
    while (slot->taken);
    slot->taken = true;
    return slot;
}

lpcoll_result lp_slot_take(struct lp_stream_context *stream, struct lp_cuda_pool *pool,
                           struct lp_cuda_slot **slot)
{
    *slot = lp_slot_claim(pool);
    return lp_slot_await(stream, *slot);
}

lpcoll_result lp_slot_mark(struct lp_stream_context *stream, struct lp_cuda_slot *slot)
{
    slot->busy = true;
    return lp_cu_check(lp_cu.event_record(slot->event, stream->handle), "record an event");
}

lpcoll_result lp_slot_test(struct lp_cuda_slot *slot)
{
    if (slot->busy)
        LP_TRY(lp_cuda_test_event(slot->event));
    slot->busy = false;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_slot_await(struct lp_stream_context *stream, struct lp_cuda_slot *slot)
{
    if (slot->busy)
        LP_TRY(lp_cuda_await_event(slot->event, stream->waiter, LP_CUDA_OWN_WORK));
    slot->busy = false;
    return LPCOLL_SUCCESS;
}

/* ---- Copies ---- */

lpcoll_result lp_stream_copy(struct lp_stream_context *stream, void *to, const void *from,
                             size_t bytes)
{
    return lp_cu_check(
        lp_cu.copy(lp_cu_address_of(to), lp_cu_address_of(from), bytes, stream->handle),
        "copy to or from the GPU");
}

lpcoll_result lp_stream_fetch(struct lp_stream_context *stream, const void *from, size_t bytes,
                              struct lp_cuda_slot **slot)
{
    LP_TRY(lp_slot_take(stream, &stream->copies, slot));
    LP_TRY(lp_stream_copy(stream, (*slot)->memory, from, bytes));
    return lp_slot_mark(stream, *slot);
}

static size_t chunk_bytes(size_t bytes, size_t chunk)
{
    return LP_MIN(bytes - chunk * LP_CUDA_COPY_SLOT_BYTES, (size_t)LP_CUDA_COPY_SLOT_BYTES);
}

lpcoll_result lp_stream_scan(struct lp_stream_context *stream, const void *from, size_t bytes,
                             lp_chunk_fn *consume, void *context)
{
    struct lp_cuda_slot *slots[SCANS_AHEAD];
    size_t chunks = lp_divide_up(bytes, LP_CUDA_COPY_SLOT_BYTES);
    for (size_t seen = 0, asked = 0; seen < chunks; seen++) {
        for (; asked < LP_MIN(seen + SCANS_AHEAD, chunks); asked++)
            LP_TRY(lp_stream_fetch(stream, (const char *)from + asked * LP_CUDA_COPY_SLOT_BYTES,
                                   chunk_bytes(bytes, asked), &slots[asked % SCANS_AHEAD]));
        struct lp_cuda_slot *slot = slots[seen % SCANS_AHEAD];
        LP_TRY(lp_slot_await(stream, slot));
        consume(context, slot->memory, chunk_bytes(bytes, seen));
        lp_slot_release(slot);
    }
    return LPCOLL_SUCCESS;
}

static void append(void *context, const void *chunk, size_t bytes)
{
    char **end = context;
    memcpy(*end, chunk, bytes);
    *end += bytes;
}

lpcoll_result lp_stream_download(struct lp_stream_context *stream, void *to, const void *from,
                                 size_t bytes)
{
    char *end = to;
    return lp_stream_scan(stream, from, bytes, append, &end);
}

lpcoll_result lp_stream_upload(struct lp_stream_context *stream, void *to, const void *from,
                               size_t bytes)
{
    for (size_t chunk = 0; chunk < lp_divide_up(bytes, LP_CUDA_COPY_SLOT_BYTES); chunk++) {
        size_t offset = chunk * LP_CUDA_COPY_SLOT_BYTES;
        struct lp_cuda_slot *slot = NULL;
        LP_TRY(lp_slot_take(stream, &stream->copies, &slot));
        memcpy(slot->memory, (const char *)from + offset, chunk_bytes(bytes, chunk));
        LP_TRY(
            lp_stream_copy(stream, (char *)to + offset, slot->memory, chunk_bytes(bytes, chunk)));
        LP_TRY(lp_slot_mark(stream, slot));
        lp_slot_release(slot);
    }
    return LPCOLL_SUCCESS;
}
