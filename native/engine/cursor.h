/* The order in which a rank goes through the pieces of a call, and cursors that walk through it.
 *
 * Time advances in ticks. In a tick, each step works on one batch of its shard's pieces, one batch
 * later than the steps of the next stage. What is sent in a tick is received in the next, so a
 * batch is the window that keeps the links busy. */
#ifndef LP_ENGINE_CURSOR_H
#define LP_ENGINE_CURSOR_H

#include "reduce/task.h"

struct lp_order {
    const struct lp_schedule *schedule;
    const struct lp_layout *layout;
    uint64_t batch; /* pieces */
    uint64_t ticks;
};

/* From nothing but what all ranks share, because it fixes the order of frames on a link. */
static inline struct lp_order lp_order_for(const struct lp_schedule *schedule,
                                           const struct lp_layout *layout, size_t window_bytes)
{
    size_t width = (size_t)schedule->width;
    uint64_t batch =
        LP_MAX(window_bytes / (width * layout->expected_bytes),
               lp_divide_up(layout->call->window_tiles, width * layout->tiles_per_piece));
    batch = LP_MAX(LP_MIN(batch, layout->most_pieces), 1);
    uint64_t batches = lp_divide_up(layout->most_pieces, batch);
    uint64_t stages = (uint64_t)schedule->stage_count;
    return (struct lp_order){schedule, layout, batch,
                             schedule->sequential ? batches * stages : batches + stages - 1};
}

/* The first piece on which the step works in a tick, which is not before its stage. */
static inline uint64_t lp_order_first_piece(const struct lp_order *order,
                                            const struct lp_step *step, uint64_t tick)
{
    uint64_t batch = tick - (uint64_t)step->stage;
    if (order->schedule->sequential)
        batch /= (uint64_t)order->schedule->stage_count;
    return batch * order->batch;
}

/* How many tiles this rank's steps work on in a tick. */
static inline uint64_t lp_order_tiles(const struct lp_order *order, uint64_t tick)
{
    const struct lp_schedule *schedule = order->schedule;
    int first = schedule->sequential ? (int)(tick % (uint64_t)schedule->step_count) : 0;
    int end = schedule->sequential ? first + 1 : schedule->step_count;
    uint64_t per_piece = order->layout->tiles_per_piece;
    uint64_t tiles = 0;
    for (const struct lp_step *step = schedule->steps + first; step < schedule->steps + end;
         step++) {
        if (tick < (uint64_t)step->stage)
            continue;
        uint64_t all = order->layout->shards[step->shard].tiles;
        uint64_t before = LP_MIN(lp_order_first_piece(order, step, tick) * per_piece, all);
        tiles += LP_MIN(all - before, order->batch * per_piece);
    }
    return tiles;
}

/* The steps at which a cursor stops. */
enum lp_cursor_kind {
    LP_AT_ALL,
    LP_AT_LEAVES,
    LP_AT_ALL_BUT_LEAVES,
    LP_AT_OTHER_INPUTS,
    LP_AT_SENDERS
};

struct lp_cursor {
    const struct lp_order *order;
    enum lp_cursor_kind kind;
    bool done;
    uint64_t tick;
    uint64_t slot; /* within the batch */
    int step;
    int peer; /* index among the step's sources or targets */
    uint64_t piece;
};

static inline const struct lp_step *lp_cursor_step(const struct lp_cursor *cursor)
{
    return &cursor->order->schedule->steps[cursor->step];
}

static inline void lp_cursor_move(struct lp_cursor *cursor)
{
    const struct lp_schedule *schedule = cursor->order->schedule;
    cursor->peer = 0;
    if (!schedule->sequential && ++cursor->step < schedule->step_count)
        return;
    if (++cursor->slot == cursor->order->batch) {
        cursor->slot = 0;
        cursor->done = ++cursor->tick == cursor->order->ticks;
    }
    cursor->step = schedule->sequential ? (int)(cursor->tick % (uint64_t)schedule->step_count) : 0;
}

static inline bool lp_cursor_is_for(const struct lp_cursor *cursor, const struct lp_step *step)
{
    switch (cursor->kind) {
    case LP_AT_ALL:
        return true;
    case LP_AT_LEAVES:
        return lp_step_is_leaf(step);
    case LP_AT_ALL_BUT_LEAVES:
        return !lp_step_is_leaf(step);
    case LP_AT_OTHER_INPUTS:
        return !lp_step_is_leaf(step) && step->adds_input;
    default:
        return step->target_count > 0;
    }
}

/* Sets its piece, if it has one here. */
static inline bool lp_cursor_stops(struct lp_cursor *cursor)
{
    const struct lp_order *order = cursor->order;
    const struct lp_step *step = lp_cursor_step(cursor);
    if (!lp_cursor_is_for(cursor, step) || cursor->tick < (uint64_t)step->stage)
        return false;
    cursor->piece = lp_order_first_piece(order, step, cursor->tick) + cursor->slot;
    return cursor->piece < order->layout->shards[step->shard].pieces;
}

static inline void lp_cursor_start(struct lp_cursor *cursor, const struct lp_order *order,
                                   enum lp_cursor_kind kind)
{
    *cursor = (struct lp_cursor){order, kind, .done = false};
    while (!cursor->done && !lp_cursor_stops(cursor))
        lp_cursor_move(cursor);
}

/* To the next of the step's `peer_count` peers or, after the last, to the next stop. */
static inline void lp_cursor_advance(struct lp_cursor *cursor, int peer_count)
{
    if (++cursor->peer < peer_count)
        return;
    do
        lp_cursor_move(cursor);
    while (!cursor->done && !lp_cursor_stops(cursor));
}

static inline bool lp_cursor_is_past(const struct lp_cursor *cursor, uint64_t tick, uint64_t slot,
                                     int step)
{
    if (cursor->done || cursor->tick != tick)
        return cursor->done || cursor->tick > tick;
    return cursor->slot != slot ? cursor->slot > slot : cursor->step > step;
}

#endif
