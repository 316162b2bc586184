/* An executor does the arithmetic of a call, where the call's arrays are.
 *
 * The pipeline submits pieces and polls for them, and serves the network meanwhile. How the tiles
 * of those pieces become units of work is the executor's own business: one thread takes a tile at a
 * time, the pool spreads the tiles of many pieces, and a GPU launches kernels. None of that changes
 * a bit of the result. */
#ifndef LP_REDUCE_EXECUTOR_H
#define LP_REDUCE_EXECUTOR_H

#include "control/wait.h"
#include "reduce/reducer.h"

typedef void lp_chunk_fn(void *context, const void *chunk, size_t bytes);

/* The first member of each executor's own state. */
struct lp_executor {
    const struct lp_executor_ops *ops;
    /* The most pieces that may be in flight; 0 if each is complete when submit() returns. It is
     * this rank's own choice, and may change in start(). */
    size_t depth;
    /* Pieces complete in the order in which they were submitted. */
    uint64_t submitted, completed;
};

struct lp_executor_ops {
    const char *work; /* completes "has waited for" */
    /* Polling gets work done, so it is worth it even while no cursor waits for a piece. */
    bool works_when_polled;

    /* Optional. Makes the call's arrays usable. end() follows in any case. */
    lpcoll_result (*begin)(struct lp_executor *self, const struct lp_call *call,
                           struct lp_waiter *waiter);
    /* Shows the bytes of one of those arrays to the host, in order and in whole tiles. */
    lpcoll_result (*scan)(struct lp_executor *self, const void *values, size_t bytes,
                          lp_chunk_fn *consume, void *context);

    /* Optional. Comes before the pieces of a layout, while none is in flight. */
    lpcoll_result (*start)(struct lp_executor *self, const struct lp_layout *layout);
    /* Optional. Announces, in the order in which they will be submitted, the pieces that add the
     * input and are no leaves. LPCOLL_PENDING if enough are announced. */
    lpcoll_result (*prefetch)(struct lp_executor *self, struct lp_reducer *reducer,
                              const struct lp_piece *piece);
    /* Is done with piece->received when it returns. The reducer outlives the piece. */
    lpcoll_result (*submit)(struct lp_executor *self, struct lp_reducer *reducer,
                            const struct lp_piece *piece);
    /* Only while a piece is in flight. Takes one short step, or returns LPCOLL_PENDING. */
    lpcoll_result (*poll)(struct lp_executor *self);

    /* Optional. After all pieces have completed: waits until the results are in the arrays. */
    lpcoll_result (*finish)(struct lp_executor *self);
    /* Optional. Abandons the pieces in flight; afterwards nothing touches the call's memory. It
     * records no error, and neither does the next. */
    void (*end)(struct lp_executor *self);
    void (*clear_residuals)(const struct lp_call *call);

    void (*destroy)(struct lp_executor *self);
};

static inline bool lp_executor_is_idle(const struct lp_executor *executor)
{
    return executor->completed == executor->submitted;
}

static inline bool lp_executor_has_room(const struct lp_executor *executor)
{
    return executor->submitted - executor->completed < LP_MAX(executor->depth, 1);
}

#endif
