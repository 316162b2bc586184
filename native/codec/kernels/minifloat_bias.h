/* How a float format avoids bias in a sum, on a processor or a GPU: where the sample shows one, the
 * tile rounds at random. That has twice the squared error. */
#ifndef LP_CODEC_KERNELS_MINIFLOAT_BIAS_H
#define LP_CODEC_KERNELS_MINIFLOAT_BIAS_H

#include "codec/kernels/minifloat_block.h"
#include "codec/kernels/sample.h"

enum { MOST_BIASED_MANTISSA = 6 }; /* bits; with more, no value is off by 0.4% */

/* The format as a sum of up to 2^log2_terms terms uses it. With no scale per block, a term may be
 * any distance below the least step. Where all terms together would not reach an eighth of that,
 * the error of an unbiased sum would be many times the sum, so the term becomes zero. */
LP_INLINE struct minifloat minifloat_in_sum(struct minifloat format, int log2_terms)
{
    format.saturates = false;
    int log2_least_step = 1 - format.bias - format.mantissa_bits;
    if (!format.has_blocks)
        format.flushes_below = LP_MAX(127 + log2_least_step - 3 - log2_terms, 0) << 23;
    return format;
}

/* Below 4 bits, random rounding's error would be as large as the values. */
LP_INLINE bool minifloat_needs_sample(struct minifloat format, enum lp_bias bias)
{
    return bias == LP_BIAS_AVOIDED && format.rounding == LP_NEAREST && format.width >= 4 &&
           format.mantissa_bits <= MOST_BIASED_MANTISSA;
}

/* The magnitudes that count. `peak` has the bits of the largest in their block. */
LP_INLINE vint minifloat_sampled_bits(struct minifloat format, vfloat values, int32_t peak)
{
    return finite_magnitude_bits(values) & -(int32_t)(!format.has_blocks || peak < LP_FLOAT_INF);
}

/* `top` is the largest of the sample's `bits`. */
LP_INLINE void minifloat_add_to_sample(struct bias_sums *sums, struct minifloat format, int shift,
                                       vint bits, int32_t peak, int32_t top)
{
    format.saturates = false;
    vint finite_peak = all_ints(LP_MIN(peak, (int32_t)LP_FLOAT_MAX));
    vint scale =
        format.has_blocks ? minifloat_scale(format, finite_peak) : all_ints(SCALE_BIAS - shift);
    vfloat inverse = from_e8m0(2 * SCALE_BIAS - scale) * minifloat_compensation(format);
    vint scaled =
        min_int(bits_of(from_bits(bits) * inverse), all_ints(minifloat_limit(format, shift)));
    vfloat rounded = minifloat_quantize(format, scaled, all_floats(0)).value * from_e8m0(scale);

    float per_unit = lp_float_power(126 - (top >> 23));
    vfloat x = from_bits(bits) * per_unit;
    add_to_sample(sums, format.mantissa_bits, x, min_float(rounded * per_unit, all_floats(2)) - x);
}

/* A bias is taken for granted where a format has only powers of two, or only five magnitudes. A
 * loss beyond any rounding of a normal number is no chance either: it comes from underflow. So do
 * errors whose squares are that large, and their signs may have cancelled only by being clamped. */
LP_INLINE bool minifloat_is_biased(struct minifloat format, struct bias_totals totals)
{
    int precision = format.mantissa_bits;
    /* With one mantissa bit, 3.5 standard errors would be 2%. */
    bool is_shown = shows_bias(totals, precision, precision == 1 ? 4 : 12);
    return precision == 0 || format.largest <= 5 || is_shown ||
           changes_by(totals, precision, precision + 1) || totals.xe_squares > totals.xx;
}

#endif
