/* A step, for one piece: takes a source's message apart into tasks, has them run, and puts the
 * step's own message together. The pipeline and the simulator both run on this, which is why their
 * bits agree. */
#ifndef LP_REDUCE_REDUCER_H
#define LP_REDUCE_REDUCER_H

#include "reduce/thread_pool.h"
#include "transport/iovec.h"

struct lp_reducer_memory {
    char sums[LP_ACCUMULATOR_BYTES];
    struct lp_scratch scratch;
};

struct lp_reducer {
    const struct lp_layout *layout;
    const struct lp_schedule *schedule;
    struct lp_reducer_memory *workspace;
    struct lp_thread_pool *team; /* or NULL */
    struct lp_adder *adder;      /* or NULL */
    struct lp_cuda_runner *gpu;  /* NULL if the arrays are on the host */

    double carried_error;               /* from the earlier sources of the piece in hand */
    double squared_error, squared_norm; /* of the results stored so far */
};

/* Takes the message from the step's source number `source`; a step without sources is run once,
 * with none. A piece's sources come in order, with only sourceless steps in between.
 *
 * With the last source, the step's own message goes to `produced`, which has room for
 * lp_layout_capacity(). `produced` is NULL if the step makes none, and may be for the result of a
 * call that is all exact. */
lpcoll_result lp_reducer_run(struct lp_reducer *reducer, const struct lp_step *step, uint64_t piece,
                             int source, struct lp_bytes message, void *made,
                             size_t *produced_bytes);

/* Makes the message of a step whose values lie ready on the host and travel exact: those of the
 * output for a result, and else those of the input. */
size_t lp_reducer_quote(const struct lp_reducer *reducer, const struct lp_step *step,
                        uint64_t piece, void *made, struct lp_iovec *iovec);

double lp_relative_error(double squared_error, double squared_norm);

#endif
