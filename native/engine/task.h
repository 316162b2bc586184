/* The arithmetic of a step, for one tile: decode, add, encode and store while it is in cache.
 *
 * The tasks of a piece share no memory that they write, so they may run in any order, or at once.
 */
#ifndef LP_ENGINE_TASK_H
#define LP_ENGINE_TASK_H

#include "engine/layout.h"
#include "engine/message.h"

enum { LP_WIDE_TILE_BYTES = sizeof(double) * LP_TILE_VALUES };

/* One for each thread. Nothing in it lasts from one task to the next. */
struct lp_scratch {
    _Alignas(64) char values[LP_WIDE_TILE_BYTES];
    char term[LP_WIDE_TILE_BYTES];
    char codec[LP_CODEC_SCRATCH_BYTES];
};

/* Replaces wide addition, for the simulator's study of narrow accumulators. */
struct lp_adder {
    /* sum = left + term. `left` is NULL or the rank's own input if `first`, and `sum` if not.
     * `offset` is where the tile's sum lies among those of its piece. */
    void (*add)(struct lp_adder *self, const struct lp_codec *codec, const struct lp_tile *tile,
                size_t offset, bool first, const void *left, const void *term, void *sum);
};

struct lp_bytes {
    const void *data;
    size_t size;
};

/* What the tasks of a piece have in common, at one source of a step. */
struct lp_work {
    const struct lp_call *call;
    const struct lp_schedule *schedule;
    const struct lp_step *step;
    bool first, last;               /* of the step's sources; both, if it has none */
    const struct lp_message *heard; /* the header of that source's message */
    uint32_t stream;                /* of the message being made */
    char *sums;                     /* these last from one source to the next */
    struct lp_adder *adder;         /* or NULL */
};

struct lp_task {
    struct lp_span span;
    size_t sum_offset;     /* among the sums of its piece */
    struct lp_bytes heard; /* its payload from the source */
    void *made;            /* where its own payload goes, or NULL */

    /* The outcome; zero at first. */
    bool malformed; /* the payload that was heard */
    size_t made_bytes;
    double squared_error, squared_norm;
};

void lp_task_run(const struct lp_work *work, struct lp_task *task, struct lp_scratch *scratch);

/* The largest payload that the task makes. */
size_t lp_task_bound(const struct lp_work *work, const struct lp_task *task);

/* What a finished sum is divided by. */
double lp_final_divisor(const struct lp_call *call, const struct lp_segment *segment);

#endif
