/* A check on the error estimate.
 *
 * The estimate adds squared errors as if they were independent. Where ranks hold nearly the same
 * values they are not, and the error is up to sqrt(ranks) times as large. So for one tile of each
 * piece, partial sums carry a sketch of their exact inputs. The sketch of the result differs from
 * that by a sketch of the true error. */
#ifndef LP_REDUCE_SKETCH_H
#define LP_REDUCE_SKETCH_H

#include "call/message.h"

/* That tile, at one step. */
struct lp_sketched_tile {
    struct lp_sketch exact;
    float result[LP_SKETCH_SUMS]; /* as it is decoded */
    double rounding_error;        /* squared, of this step */
    double squared_norm;          /* of the result, before that rounding */
    bool has_sources;             /* all of them so far came with a sketch */
    bool has_run;                 /* on a processor: a GPU's kernels make no sketches */
};

void lp_sketch_join(struct lp_sketch *sketch, const struct lp_sketch *other);

/* Corrects the sums of a result's message, where the tile shows that they are far off. `divisor` is
 * what the sum was divided by. */
void lp_sketch_correct(const struct lp_sketched_tile *tile, double divisor,
                       struct lp_message *result);

#endif
