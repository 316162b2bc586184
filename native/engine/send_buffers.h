/* Where a call's messages wait between the executor that makes them and the wire. */
#ifndef LP_ENGINE_SEND_BUFFERS_H
#define LP_ENGINE_SEND_BUFFERS_H

#include "engine/cursor.h"
#include "engine/pinning.h"
#include "reduce/executor.h"

/* Messages made in one tick are sent while those of the next are made. */
enum { LP_BANKS = 2 };

struct lp_send_buffer {
    const void *message; /* NULL while the executor is making it */
    char *room;          /* which an executor that has a better place never touches */
    /* So many pieces include the last that reads it, or that makes its result in the output. */
    uint64_t pieces;
    const struct lp_step *sender; /* NULL, or the step whose targets the wire may be reading for */
    uint64_t wire_mark;
};

struct lp_send_buffers {
    const struct lp_order *order;
    const struct lp_executor *executor; /* which has been started */
    int *place_in_slot;                 /* room for each step */

    /* The rest is set by lp_send_buffers_plan(). */
    bool buffers_results;
    struct lp_message_places places;
    /* First `banked` buffers, by tick, slot and step; then a ring for the leaves. */
    struct lp_send_buffer *at;
    size_t banked, per_slot;
    size_t leaf_ring; /* 0 if leaves are banked, or made in their frames */
};

lpcoll_result lp_send_buffers_plan(struct lp_send_buffers *buffers, struct lp_buffer *memory);

/* Its pieces do not keep their places among those that the receiving cursor submits. */
static inline bool lp_step_runs_ahead(const struct lp_send_buffers *buffers,
                                      const struct lp_step *step)
{
    return lp_step_is_leaf(step) && !buffers->executor->gathers;
}

static inline bool lp_step_is_banked(const struct lp_send_buffers *buffers,
                                     const struct lp_step *step)
{
    if (step->role == LP_PARTIAL)
        return !lp_step_runs_ahead(buffers, step);
    return buffers->buffers_results && lp_step_makes_message(step);
}

static inline struct lp_send_buffer *lp_banked_buffer(const struct lp_send_buffers *buffers,
                                                      uint64_t tick, uint64_t slot, int step)
{
    size_t first = (tick % LP_BANKS * buffers->order->batch + slot) * buffers->per_slot;
    return &buffers->at[first + (size_t)buffers->place_in_slot[step]];
}

static inline struct lp_send_buffer *lp_leaf_buffer(const struct lp_send_buffers *buffers,
                                                    uint64_t leaf)
{
    return &buffers->at[buffers->banked + leaf % buffers->leaf_ring];
}

static inline bool lp_step_lies_in_output(const struct lp_send_buffers *buffers,
                                          const struct lp_step *step)
{
    return step->role != LP_PARTIAL && buffers->places.results_in_output;
}

#endif
