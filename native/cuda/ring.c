#include "cuda/ring.h"

#include <string.h>

#include "cuda/wait.h"

lpcoll_result lp_ring_set_up(struct lp_ring *ring, size_t slot_count)
{
    ring->slot_count = slot_count;
    ring->queued = ring->ended = ring->filled = 0;
    LP_TRY(lp_cu_need_stream(&ring->stream));
    for (size_t i = 0; i < slot_count; i++)
        LP_TRY(lp_cu_need_event(&ring->events[i]));
    return lp_cu_need_pinned(&ring->memory, slot_count * LP_RING_SLOT_BYTES);
}

static lp_cu_event event_of(const struct lp_ring *ring, uint64_t number)
{
    return ring->events[number % ring->slot_count];
}

lpcoll_result lp_ring_test(struct lp_ring *ring)
{
    if (ring->ended == ring->queued)
        return LPCOLL_PENDING;
    LP_TRY(lp_cuda_test_event(event_of(ring, ring->ended)));
    ring->ended++;
    return LPCOLL_SUCCESS;
}

static lpcoll_result follow(lp_cu_stream stream, lp_cu_event event)
{
    return lp_cu_check(lp_cu.stream_wait(stream, event, 0), "make a stream wait for another");
}

lpcoll_result lp_ring_follow(struct lp_ring *ring, lp_cu_event event)
{
    return follow(ring->stream, event);
}

static lp_cu_address next_slot(const struct lp_ring *ring)
{
    return lp_cu_address_of(lp_ring_slot(ring, ring->queued));
}

static lpcoll_result queue_copy(struct lp_ring *ring, lp_cu_address to, lp_cu_address from,
                                size_t bytes)
{
    LP_TRY(lp_cu_check(lp_cu.copy(to, from, bytes, ring->stream), "copy to or from the GPU"));
    return lp_cu_check(lp_cu.event_record(event_of(ring, ring->queued++), ring->stream),
                       "record an event");
}

lpcoll_result lp_ring_download(struct lp_ring *ring, lp_cu_address from, size_t bytes)
{
    return queue_copy(ring, next_slot(ring), from, bytes);
}

static lpcoll_result queue_filled(struct lp_ring *ring)
{
    size_t bytes = ring->filled;
    ring->filled = 0;
    return queue_copy(ring, ring->target, next_slot(ring), bytes);
}

lpcoll_result lp_ring_upload(struct lp_ring *ring, lp_cu_address to, struct lp_bytes from)
{
    for (size_t done = 0; done < from.size;) {
        if (ring->filled == 0)
            ring->target = to + done;
        size_t part = LP_MIN(from.size - done, LP_RING_SLOT_BYTES - ring->filled);
        memcpy(lp_ring_slot(ring, ring->queued) + ring->filled, (const char *)from.data + done,
               part);
        ring->filled += part;
        done += part;
        if (ring->filled == LP_RING_SLOT_BYTES)
            LP_TRY(queue_filled(ring));
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_ring_flush(struct lp_ring *ring, lp_cu_stream stream)
{
    if (ring->filled > 0)
        LP_TRY(queue_filled(ring));
    return follow(stream, event_of(ring, ring->queued - 1));
}
