/* A stream context: a stream and a fixed pool of pinned memory, which one thread at a time borrows
 * from a device. All functions need the device's context. */
#ifndef LP_CUDA_STREAM_H
#define LP_CUDA_STREAM_H

#include "cuda/wait.h"
#include "cuda/workspace.h"
#include "reduce/executor.h"

enum {
    LP_CUDA_SLOTS = 16,
    LP_CUDA_COPY_SLOT_BYTES =
        2 * LP_ACCUMULATOR_BYTES, /* a piece's values, and residuals or base */
};

/* Completes "has waited for". */
#define LP_CUDA_OWN_WORK "its own copies and kernels on the GPU"

struct lp_cuda_slot {
    char *memory;
    lp_cu_event event;
    bool taken; /* by the host */
    bool busy;  /* the stream may be using it, until the event */
};

struct lp_cuda_pool {
    struct lp_cuda_slot slots[LP_CUDA_SLOTS];
    unsigned next;
};

struct lp_stream_context {
    struct lp_stream_context *next; /* in the list of whoever holds it */
    struct lp_cuda_device *device;
    struct lp_waiter *waiter;
    lp_cu_stream handle;
    struct lp_cuda_pool copies;
    struct lp_workspace *workspace; /* NULL, or one that is returned with it */
};

lpcoll_result lp_stream_borrow(struct lp_cuda_device *device, struct lp_waiter *waiter,
                               struct lp_stream_context **stream);

/* Waits for whatever is left on the stream, also after a failure, and records no error. */
void lp_stream_return(struct lp_stream_context *stream);

/* Waits for all that has been queued. */
lpcoll_result lp_stream_finish(struct lp_stream_context *stream);

/* ---- Slots ---- */

/* Takes the next slot in turn, once the stream is done with it. Not all may be taken. */
lpcoll_result lp_slot_take(struct lp_stream_context *stream, struct lp_cuda_pool *pool,
                           struct lp_cuda_slot **slot);

/* The same at once, for a slot that the host leaves alone until it has tested or awaited it. */
struct lp_cuda_slot *lp_slot_claim(struct lp_cuda_pool *pool);

/* Notes that the work queued so far uses the slot. The other two ask after that work, and wait. */
lpcoll_result lp_slot_mark(struct lp_stream_context *stream, struct lp_cuda_slot *slot);
lpcoll_result lp_slot_test(struct lp_cuda_slot *slot);
lpcoll_result lp_slot_await(struct lp_stream_context *stream, struct lp_cuda_slot *slot);

static inline void lp_slot_release(struct lp_cuda_slot *slot)
{
    slot->taken = false;
}

/* ---- Copies ---- */

/* Queues one between a slot and the device, or within the device. */
lpcoll_result lp_stream_copy(struct lp_stream_context *stream, void *to, const void *from,
                             size_t bytes);

/* Takes a slot, and queues a copy of the device's bytes into it. */
lpcoll_result lp_stream_fetch(struct lp_stream_context *stream, const void *from, size_t bytes,
                              struct lp_cuda_slot **slot);

/* Shows the device's bytes to `consume`, a slot at a time and in order, while later ones travel. */
lpcoll_result lp_stream_scan(struct lp_stream_context *stream, const void *from, size_t bytes,
                             lp_chunk_fn *consume, void *context);

/* To and from any host memory, which is free again on return. An upload may still be on its way. */
lpcoll_result lp_stream_download(struct lp_stream_context *stream, void *to, const void *from,
                                 size_t bytes);
lpcoll_result lp_stream_upload(struct lp_stream_context *stream, void *to, const void *from,
                               size_t bytes);

#endif
