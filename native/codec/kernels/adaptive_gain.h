/* The gain of a pass of `adaptive`, on a processor or a GPU.
 *
 * Narrow grids clip, and equal values all round the same way. So what is decoded may be smaller
 * or larger than the values as a whole, and that compounds at each rounding of a sum. The gain is
 * the factor with which <decoded, x> = <x, x>. */
#ifndef LP_CODEC_KERNELS_ADAPTIVE_GAIN_H
#define LP_CODEC_KERNELS_ADAPTIVE_GAIN_H

#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"

enum {
    LP_GAIN_BITS = 7, /* a sign, above a magnitude m: the gain is 1 +- m^2 / 2^LP_GAIN_SHIFT */
    LP_GAIN_SIGN = 1 << (LP_GAIN_BITS - 1),
    LP_GAIN_SHIFT = 14,
    /* The top scale's square is 2^this units of the sums. Those of 64 blocks fit an int32. */
    LP_GAIN_SUM_SHIFT = 19,
};

/* From 8 bits on even equal values stay within about 1%, and the sums would take a seventh of the
 * encoder's time.
 * `bits` is 0 under an error bound. */
LP_INLINE bool lp_adaptive_has_gain(double bits, enum lp_rounding rounding, enum lp_bias bias)
{
    return rounding == LP_NEAREST && bias != LP_BIAS_KEPT && bits < 8;
}

LP_INLINE float lp_adaptive_gain(int32_t code)
{
    int32_t magnitude = code & (LP_GAIN_SIGN - 1);
    int32_t change = code & LP_GAIN_SIGN ? -magnitude * magnitude : magnitude * magnitude;
    return 1 + (float)change * lp_float_power(-LP_GAIN_SHIFT);
}

LP_INLINE float lp_adaptive_top(const struct lp_adaptive_plan *plan)
{
    return lp_float_from(LP_MAX(plan->top_scale << LP_SCALE_SHIFT, (int32_t)LP_FLOAT_MIN_NORMAL));
}

/* The code of the gain that is nearest to xx / (xx + xe). */
LP_INLINE int32_t lp_adaptive_gain_code(struct lp_adaptive_sums sums)
{
    double change = (sums.xe < 0 ? -sums.xe : sums.xe) * (1 << LP_GAIN_SHIFT);
    int32_t magnitude = 0;
    for (int32_t bit = LP_GAIN_SIGN / 2; bit > 0; bit /= 2) {
        int32_t next = magnitude + bit;
        if (change > (next * next - next + 0.5) * (sums.xx + sums.xe))
            magnitude = next;
    }
    return magnitude > 0 && sums.xe > 0 ? LP_GAIN_SIGN | magnitude : magnitude;
}

/* The squared error under the plan's gain g, of g (x + e) - x. */
LP_INLINE double lp_adaptive_error_with_gain(const struct lp_adaptive_plan *plan,
                                             struct lp_adaptive_sums sums)
{
    double gain = lp_adaptive_gain(plan->gain), top = lp_adaptive_top(plan);
    double unit = top * top * lp_double_power(-LP_GAIN_SUM_SHIFT);
    double error = gain * gain * sums.squared_error +
                   (gain - 1) * (2 * gain * sums.xe + (gain - 1) * sums.xx) * unit;
    return LP_MAX(error, 0.0);
}

#endif
