/* How an integer format avoids bias in a sum, on a processor or a GPU. Neither way changes how a
 * block is decoded. */
#ifndef LP_CODEC_KERNELS_INTEGER_BIAS_H
#define LP_CODEC_KERNELS_INTEGER_BIAS_H

#include "codec/kernels/integer_block.h"
#include "codec/kernels/sample.h"

enum integer_remedy {
    NO_REMEDY,
    /* To nearest, if the sample shows a bias: each block stores the step with which
     * <decoded, x> = <x, x>. Random rounding would multiply the error of a block with an outlier.
     */
    WITH_GAINS,
    /* At random. A block is flat if it has one magnitude besides 0, as a sum of ones or of masks
     * has. It gets a step that divides that magnitude, and stays exact. */
    KEEPING_FLAT_BLOCKS,
};

LP_INLINE enum integer_remedy integer_remedy_for(int width, uint32_t block,
                                                 enum lp_rounding rounding, enum lp_bias bias)
{
    if (bias != LP_BIAS_AVOIDED || rounding == LP_DITHER)
        return NO_REMEDY;
    if (rounding == LP_STOCHASTIC_BY_VALUE)
        return KEEPING_FLAT_BLOCKS;
    /* What rounds to zero is about block / 4^width of a block's energy, at most. */
    bool is_coarse = width <= 6 || (width <= 8 && block * 128 >= 1U << 2 * width);
    return width >= 3 && is_coarse ? WITH_GAINS : NO_REMEDY;
}

/* ---- Gains ---- */

/* One outlier empties a long, narrow block, and the sample has too few blocks to find it. */
LP_INLINE bool always_has_gains(int width, size_t block)
{
    return width <= 6 && block >= 256;
}

/* The magnitudes of values that are given in steps: 0 throughout a block that is not finite. */
LP_INLINE vfloat integer_steps(vfloat steps, bool is_finite, int width)
{
    vint bits = magnitude_bits(steps) & -(int32_t)is_finite;
    return min_float(from_bits(bits), all_floats((float)(1 << (width - 1))));
}

LP_INLINE vfloat integer_nearest(vfloat steps, int width)
{
    return to_float(min_int(to_nearest(steps), all_ints((1 << (width - 1)) - 1)));
}

/* `peak` has the bits of the largest magnitude in the values' block. */
LP_INLINE void integer_add_to_sample(struct bias_sums *sums, int width, vfloat values, int32_t peak)
{
    vfloat inverse = 1 / integer_unit(integer_step(all_ints(peak), width, LP_NEAREST));
    vfloat steps = integer_steps(values * inverse, peak < LP_FLOAT_INF, width);
    float per_unit = lp_float_power(1 - width);
    add_to_sample(sums, width - 1, steps * per_unit,
                  (integer_nearest(steps, width) - steps) * per_unit);
}

LP_INLINE bool integer_is_biased(int width, struct bias_totals totals)
{
    return shows_bias(totals, width - 1, 12);
}

/* Of a block's magnitudes x, their codes c and their errors e. The units are the finest in which a
 * block's sums fit. */
struct gain_sums {
    vint xc, xe;
};

LP_INLINE void add_to_gain(struct gain_sums *sums, vfloat steps, int width, uint32_t block)
{
    vfloat code = integer_nearest(steps, width);
    vfloat x = steps * (lp_float_power(31 - width) / (float)block);
    sums->xc += to_nearest(x * code * lp_float_power(1 - width));
    sums->xe += to_nearest(x * (code - steps));
}

/* The step to store. An outlier pays for all that was lost beside it, so the gain has a limit. */
LP_INLINE int32_t integer_step_with_gain(int32_t step, int width, int32_t xc, int32_t xe)
{
    if (xc == 0)
        return step;
    float gain = LP_MIN(1 - (float)xe * lp_float_power(1 - width) / (float)xc, 1.25F);
    int32_t bits = (int32_t)lp_float_bits(lp_float_from((uint32_t)step) * gain) + 0x8000;
    int32_t most = (int32_t)lp_float_bits(FLT_MAX / (float)((1 << (width - 1)) - 1)) - 1;
    return LP_MAX(LP_MIN(bits, most), (int32_t)LP_FLOAT_MIN_NORMAL) & ~0xffff;
}

/* ---- Flat blocks ---- */

/* For a block whose largest magnitude has the bits `peak`; 0 if no step holds that exactly. */
LP_INLINE int32_t flat_step(int32_t peak, int width)
{
    int32_t step = peak - ((width - 2) << 23);
    return peak < LP_FLOAT_INF && step >= LP_FLOAT_MIN_NORMAL && !(step & 0xffff) ? step : 0;
}

/* Above 0 in the lanes that are neither 0 nor the peak. */
LP_INLINE vint unevenness(vfloat values, int32_t peak)
{
    return min_int(magnitude_bits(values), peak - magnitude_bits(values));
}

#endif
