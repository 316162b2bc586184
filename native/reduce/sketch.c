#include "reduce/sketch.h"

#include <math.h>

/* Below these, a squared error is lost in float32's own: relative to the norm's, and in all. */
static const double least_relative_error = 1e-10, least_error = 1e-70;
/* From this share of the norm's square on, errors change the norm too much to stand for it. */
static const double large_error = 0.25;

void lp_sketch_join(struct lp_sketch *sketch, const struct lp_sketch *other)
{
    for (size_t i = 0; i < LP_SKETCH_SUMS; i++)
        sketch->sums[i] += other->sums[i];
    sketch->squared_error += other->squared_error;
}

/* Whether independent errors would give this ratio less than once in a million times. It is then
 * about a chi-square variable over its degrees of freedom, which are few where a few errors
 * dominate. This is Chernoff's bound, without the logarithm, whose last bits vary between machines.
 */
static bool is_significant(double ratio, double freedom)
{
    double excess = ratio - 1;
    if (excess > 0) /* ln r <= (r - 1) / sqrt(r) */
        return freedom * excess * (1 - 1 / sqrt(ratio)) > 28;
    return 2 * freedom > LP_SKETCH_SUMS && ratio < 0.33;
}

void lp_sketch_correct(const struct lp_sketched_tile *tile, double divisor,
                       struct lp_message *result)
{
    double predicted = tile->exact.squared_error / (divisor * divisor) + tile->rounding_error;
    double norm = 0, measured = 0, fourth_powers = 0;
    for (size_t i = 0; i < LP_SKETCH_SUMS; i++) {
        double exact = tile->exact.sums[i] / divisor, error = tile->result[i] - exact;
        norm += exact * exact;
        measured += error * error;
        fourth_powers += error * error * error * error;
    }
    if (!isfinite(norm + measured) || !(predicted > least_error) ||
        LP_MAX(predicted, measured) < least_relative_error * norm)
        return;
    double freedom = measured > 0 ? 3 * measured * measured / fourth_powers : LP_SKETCH_SUMS;
    if (is_significant(measured / predicted, LP_MIN(freedom, LP_SKETCH_SUMS)))
        result->squared_error *= measured / predicted;
    if (LP_MIN(predicted, measured) > large_error * tile->squared_norm && tile->squared_norm > 0)
        result->squared_norm *= norm / tile->squared_norm;
}
