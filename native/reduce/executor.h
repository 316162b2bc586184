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

/* An executor that gathers runs at least so many tiles at once, unless their tick has fewer: two
 * for each multiprocessor of a large GPU, and 16 MiB of float32. */
enum { LP_LAUNCH_TILES = 256 };

/* The greatest depth of an executor that has a pool. */
enum { LP_MOST_PIECES_LENT = 256 };

typedef void lp_chunk_fn(void *context, const void *chunk, size_t bytes);

/* The first member of each executor's own state. */
struct lp_executor {
    const struct lp_executor_ops *ops;
    /* The most pieces that may be in flight; 0 if each is complete when submit() returns. It is
     * this rank's own choice, and may change in start(). */
    size_t depth;
    /* It may hold a piece back until the last of its tick (see engine/cursor.h) has come, and until
     * earlier messages have been sent. So it gets all pieces, leaves too, in the order of their
     * messages. It is set by begin(), and may be cleared in start(). */
    bool gathers;
    /* Set in start() if host threads work on the pieces in flight, and else NULL. Those complete in
     * order, and read lent messages where they lie. The threads may be given copies too. */
    struct lp_thread_pool *pool;
    size_t in_flight; /* pieces */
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

    /* Optional. Comes before the reducer's pieces, of which a tick has up to `batch` for each step.
     * None is in flight. */
    lpcoll_result (*start)(struct lp_executor *self, const struct lp_reducer *reducer,
                           uint64_t batch);
    /* Optional. Announces, in the order in which they will be submitted, the pieces that add the
     * input and are no leaves. LPCOLL_PENDING if enough are announced. */
    lpcoll_result (*prefetch)(struct lp_executor *self, struct lp_reducer *reducer,
                              const struct lp_piece *piece);
    /* Only while it gathers. Comes before the pieces of a tick, which have so many tiles if each
     * is counted once. */
    void (*begin_tick)(struct lp_executor *self, uint64_t tiles);
    /* Optional, in place of the limit that `depth` sets. */
    bool (*has_room)(const struct lp_executor *self);
    /* Is done with piece->received when it returns, unless that is lent. The reducer outlives the
     * piece. */
    lpcoll_result (*submit)(struct lp_executor *self, struct lp_reducer *reducer,
                            const struct lp_piece *piece);
    /* Optional, if a piece in flight does not mean so: polling will get further, whatever the peers
     * do. */
    bool (*is_busy)(const struct lp_executor *self);
    /* Only while it is busy. Takes one short step, or returns LPCOLL_PENDING. */
    lpcoll_result (*poll)(struct lp_executor *self);
    /* Only while it gathers. A message that it has published has gone to all its targets. */
    lpcoll_result (*release)(struct lp_executor *self, const void *message);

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
    return executor->in_flight == 0;
}

static inline bool lp_executor_is_busy(const struct lp_executor *executor)
{
    return executor->ops->is_busy ? executor->ops->is_busy(executor) : executor->in_flight > 0;
}

static inline bool lp_executor_has_room(const struct lp_executor *executor)
{
    return executor->ops->has_room ? executor->ops->has_room(executor)
                                   : executor->in_flight < LP_MAX(executor->depth, 1);
}

#endif
