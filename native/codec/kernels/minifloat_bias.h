/* How a float format avoids bias in a sum, on a processor or a GPU.
 *
 * Values that lie close together round the same way, by up to 6% in E4M3. Random rounding has no
 * bias but twice the squared error, so a tile gets it only if a sample of its values shows the
 * need. The sample's sums are whole numbers, and so the same in any order. */
#ifndef LP_CODEC_KERNELS_MINIFLOAT_BIAS_H
#define LP_CODEC_KERNELS_MINIFLOAT_BIAS_H

#include "codec/kernels/minifloat_block.h"

enum {
    SAMPLE_GROUPS = 32,
    MOST_BIASED_MANTISSA = 6, /* bits; with more, no value is off by 0.4% */
    SAMPLE_XE_SHIFT = 11,     /* plus the mantissa's bits */
    SAMPLE_XX_SHIFT = 20,
    MOST_SAMPLE_XE = 2047, /* so that the sum of the squares fits */
};

/* Of the values x, over a power of two above them all, and of their errors e. */
struct bias_sums {
    vint xe, xe_squares, xx;
};

/* Below 4 bits, random rounding's error would be as large as the values. */
LP_INLINE bool needs_sample(struct minifloat format, enum lp_bias bias)
{
    return bias == LP_BIAS_AVOIDED && format.rounding == LP_NEAREST && format.width >= 4 &&
           format.mantissa_bits <= MOST_BIASED_MANTISSA;
}

/* Where group `index` of the sample starts, which is beyond a tile that is too short for it. */
LP_INLINE size_t sample_start(size_t index, size_t count)
{
    size_t stride = LP_MAX(lp_divide_up(count, LP_GROUP) / SAMPLE_GROUPS, (size_t)1);
    return (index * stride + index % stride) * LP_GROUP;
}

LP_INLINE vint finite_magnitude_bits(vfloat values)
{
    vint bits = magnitude_bits(values);
    return bits & mask_of(bits < LP_FLOAT_INF);
}

/* `bits` are finite magnitudes, and `peak` is the largest in the sample. Under a scale for each
 * block, every value counts as its block's peak. */
LP_INLINE void add_to_sample(struct bias_sums *sums, struct minifloat format, int shift, vint bits,
                             int32_t peak)
{
    format.saturates = false;
    vint scale = format.has_blocks ? minifloat_scale(format, bits) : all_ints(SCALE_BIAS - shift);
    vfloat inverse = from_e8m0(2 * SCALE_BIAS - scale) * minifloat_compensation(format);
    vint scaled =
        min_int(bits_of(from_bits(bits) * inverse), all_ints(minifloat_limit(format, shift)));
    vfloat rounded = minifloat_quantize(format, scaled, all_floats(0)).value * from_e8m0(scale);

    float per_unit = lp_float_power(126 - (peak >> 23));
    vfloat x = from_bits(bits) * per_unit;
    vfloat e = min_float(rounded * per_unit, all_floats(2)) - x;
    vint xe = to_nearest(
        clamp(x * e * lp_float_power(SAMPLE_XE_SHIFT + format.mantissa_bits), MOST_SAMPLE_XE));
    sums->xe += xe;
    sums->xe_squares += xe * xe;
    sums->xx += to_nearest(x * x * lp_float_power(SAMPLE_XX_SHIFT));
}

/* Whether the values grow or shrink by more than 1/256, and by 3.5 standard errors. That is taken
 * for granted where a format has only powers of two, or only five magnitudes. */
LP_INLINE bool is_biased(struct minifloat format, int64_t xe, int64_t xe_squares, int64_t xx)
{
    int64_t change = (xe < 0 ? -xe : xe) << (SAMPLE_XX_SHIFT - SAMPLE_XE_SHIFT + 8);
    return format.mantissa_bits == 0 || format.largest <= 5 ||
           (change > xx << format.mantissa_bits && xe * xe > 12 * xe_squares);
}

#endif
