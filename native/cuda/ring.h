/* A ring of pinned slots, through which bytes go one way between the host and a GPU: by DMA, on a
 * stream of their own. Nothing here waits. All functions need the device's context. */
#ifndef LP_CUDA_RING_H
#define LP_CUDA_RING_H

#include "base/bytes.h"
#include "cuda/driver.h"

enum {
    /* Large enough to hide the cost of starting a copy. */
    LP_RING_SLOT_BYTES = 1024 * 1024,
    LP_RING_MOST_SLOTS = 16,
};

/* Slots are numbered without end. All zero at first. */
struct lp_ring {
    lp_cu_stream stream;
    char *memory;
    size_t slot_count;
    lp_cu_event events[LP_RING_MOST_SLOTS];
    uint64_t queued, ended; /* slots whose copies have been queued, and been seen to end */

    /* On the way to the device: the bytes in the next slot, and their place there. */
    size_t filled;
    lp_cu_address target;
};

/* Gets what the ring still lacks, and empties it. Its stream is idle. */
lpcoll_result lp_ring_set_up(struct lp_ring *ring, size_t slot_count);

static inline char *lp_ring_slot(const struct lp_ring *ring, uint64_t number)
{
    return ring->memory + number % ring->slot_count * LP_RING_SLOT_BYTES;
}

/* Counts the oldest copy that is under way as ended, or returns LPCOLL_PENDING. */
lpcoll_result lp_ring_test(struct lp_ring *ring);

/* Later copies wait, on the device, for the work before the event. */
lpcoll_result lp_ring_follow(struct lp_ring *ring, lp_cu_event event);

/* ---- To the host ---- */

/* Queues a copy into the next slot, with which the host is done. */
lpcoll_result lp_ring_download(struct lp_ring *ring, lp_cu_address from, size_t bytes);

/* ---- To the device ---- */

static inline size_t lp_ring_room(const struct lp_ring *ring)
{
    return (ring->slot_count - (ring->queued - ring->ended)) * LP_RING_SLOT_BYTES - ring->filled;
}

/* Takes bytes for which there is room, and queues the copy of each slot that they fill. Until the
 * next flush, each goes where the one before it ended. */
lpcoll_result lp_ring_upload(struct lp_ring *ring, lp_cu_address to, struct lp_bytes from);

/* Queues the copy of the rest, and makes `stream` wait for all. Something has been uploaded. */
lpcoll_result lp_ring_flush(struct lp_ring *ring, lp_cu_stream stream);

#endif
