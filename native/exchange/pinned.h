/* Pinned memory for work on a caller's stream, which the host must never wait for.
 *
 * A block is lent again only once a query has shown that its work has run. If none has, the pool
 * grows, and it never shrinks. Every function but the last needs the device's context. */
#ifndef LP_EXCHANGE_PINNED_H
#define LP_EXCHANGE_PINNED_H

#include <sys/queue.h>

#include "cuda/device.h"

struct lp_pinned_block {
    TAILQ_ENTRY(lp_pinned_block) link;
    const struct lp_cuda_device *device;
    char *memory;
    size_t bytes;
    lp_cu_event event;
    bool is_busy; /* until the event */
    bool is_lost; /* nothing will tell when its work has run */
};

/* Pins the pool's first memory, in set-up, because the driver may wait for the device to do it. */
lpcoll_result lp_pinned_prepare(const struct lp_cuda_device *device);

lpcoll_result lp_pinned_borrow(const struct lp_cuda_device *device, size_t bytes,
                               struct lp_pinned_block **block);

/* Notes that the stream's work so far uses the block, and comes after all that has used it. */
lpcoll_result lp_pinned_mark(struct lp_pinned_block *block, lp_cu_stream stream);

/* LPCOLL_PENDING until that work has run. */
lpcoll_result lp_pinned_test(struct lp_pinned_block *block);

/* At any time. */
void lp_pinned_return(struct lp_pinned_block *block);

#endif
