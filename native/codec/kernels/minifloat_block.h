/* One block of a float format, on a processor or a GPU. A code is a sign bit above a magnitude:
 * exponent, then mantissa. */
#ifndef LP_CODEC_KERNELS_MINIFLOAT_BLOCK_H
#define LP_CODEC_KERNELS_MINIFLOAT_BLOCK_H

#include <math.h>

#include "codec/kernels/lanes.h"

enum { SCALE_BIAS = 127, SCALE_NAN = 255 }; /* a block's scale is OCP's E8M0 */

struct minifloat {
    int width, mantissa_bits;
    enum lp_scaling scaling;
    enum lp_rounding rounding;
    int bias;
    bool has_blocks;
    bool saturates;                 /* the peak of a block, by OCP's rule */
    int32_t largest, infinity, nan; /* magnitudes; the last two are the same if it lacks one */
    int32_t flushes_below;          /* float32 bits, under which random rounding gives zero too */
};

LP_INLINE struct minifloat minifloat_of(int width, int mantissa_bits, enum lp_scaling scaling,
                                        enum lp_rounding rounding)
{
    int exponent_bits = width - 1 - mantissa_bits;
    int32_t all_ones = (int32_t)((1U << (width - 1)) - 1);
    struct minifloat format = {
        .width = width,
        .mantissa_bits = mantissa_bits,
        .scaling = scaling,
        .rounding = rounding,
        .bias = (1 << (exponent_bits - 1)) - 1,
        .has_blocks = scaling == LP_SCALE_BLOCK || scaling == LP_SCALE_MX,
        .saturates = scaling == LP_SCALE_MX,
        .infinity = all_ones >> mantissa_bits << mantissa_bits,
    };
    format.nan = format.infinity | (1 << mantissa_bits >> 1);
    if (exponent_bits == 4 && mantissa_bits == 3 && scaling != LP_SCALE_APS)
        format.infinity = format.nan = all_ones;               /* E4M3FN */
    bool is_all_finite = scaling == LP_SCALE_MX && width == 4; /* E2M1 */
    format.largest = is_all_finite ? all_ones : format.infinity - 1;
    return format;
}

/* The float32 bits of a normal magnitude. */
LP_INLINE int32_t normal_bits(struct minifloat format, int32_t code)
{
    return (code << (23 - format.mantissa_bits)) + ((127 - format.bias) << 23);
}

/* The float32 bits of the power of two that starts the binade of `bits`. The subnormal range
 * counts as part of the lowest binade, since its step is the same. */
LP_INLINE vint binade_of(struct minifloat format, vint bits)
{
    return max_int(bits & LP_FLOAT_INF, all_ints((128 - format.bias) << 23));
}

/* What to add to a number of steps within `binade` to get its code. */
LP_INLINE vint code_base(struct minifloat format, vint binade)
{
    return (binade - ((128 - format.bias) << 23)) >> (23 - format.mantissa_bits);
}

/* Rounds finite float32 magnitudes that are within the format's range. */
LP_INLINE vint minifloat_round(struct minifloat format, vint bits, vfloat random)
{
    int dropped = 23 - format.mantissa_bits;
    if (format.bias == 127 && format.rounding == LP_NEAREST && dropped > 0 && dropped < 23)
        return (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;

    vint binade = binade_of(format, bits);
    vfloat steps = from_bits(bits) * from_bits(LP_FLOAT_INF - binade) *
                   lp_float_power(format.mantissa_bits - 1);
    vint base = code_base(format, binade);
    if (format.rounding == LP_NEAREST)
        return base + to_nearest(steps);
    if (format.rounding == LP_DITHER) {
        /* The dither is one step wider at the upper end of a binade's last cell, and of the cell
         * above zero. This threshold takes out the bias which that would cause. */
        vint cell = to_truncated(steps);
        vint widens = mask_of(cell == 0) | mask_of(cell == (2 << format.mantissa_bits) - 1);
        random = select_float(widens, random * (random + 1) * 0.5F, random);
    }
    return base + to_stochastic(steps, random);
}

/* The value of a finite magnitude. */
LP_INLINE vfloat minifloat_value(struct minifloat format, vint code, vfloat random)
{
    vint bits = shift_left(code, 23 - format.mantissa_bits);
    vfloat value = from_bits(bits);
    if (format.bias != 127) {
        float least = lp_float_power(1 - format.bias - format.mantissa_bits);
        value = select_float(mask_of(code < 1 << format.mantissa_bits), to_float(code) * least,
                             from_bits(bits + ((127 - format.bias) << 23)));
    }
    if (format.rounding == LP_DITHER) {
        vfloat binade = from_bits(binade_of(format, bits_of(value)) & mask_of(code != 0));
        value += dither_offset(random) * lp_float_power(-format.mantissa_bits) * binade;
    }
    return value;
}

struct rounded {
    vint code;
    vfloat value;
};

LP_INLINE struct rounded minifloat_quantize(struct minifloat format, vint bits, vfloat random)
{
    int dropped = 23 - format.mantissa_bits;
    if (format.rounding != LP_NEAREST || format.bias == 127 || dropped == 0) {
        vint code = minifloat_round(format, bits, random);
        return (struct rounded){code, minifloat_value(format, code, random)};
    }
    /* A faster way: adding a number whose last bit is worth one step rounds to whole steps. */
    vint binade = binade_of(format, bits), offset = binade + (dropped << 23);
    vfloat sum = from_bits(bits) + from_bits(offset);
    return (struct rounded){code_base(format, binade) + (bits_of(sum) - offset),
                            sum - from_bits(offset)};
}

/* The E8M0 scale of a block whose largest magnitude has the bits `peak`. */
LP_INLINE vint minifloat_scale(struct minifloat format, vint peak)
{
    int32_t largest = normal_bits(format, format.largest);
    vint scale = (peak >> 23) - (largest >> 23) + SCALE_BIAS;
    /* The peak must round to a value that exists. Only in float32's top binade does it saturate,
     * where it would overflow otherwise. */
    int32_t fits = largest & 0x7fffff;
    if (format.rounding == LP_NEAREST)
        fits += format.saturates ? 1 << 23 : 1 << 22 >> format.mantissa_bits;
    scale -= mask_of((peak & 0x7fffff) > fits) & mask_of(peak < 254 << 23);
    scale = max_int(scale, all_ints(0));
    return select_int(mask_of(peak < LP_FLOAT_INF), scale, all_ints(SCALE_NAN));
}

/* What values are multiplied by before they are rounded. To nearest, E2M1 loses 1% of bell-shaped
 * values, since the wide cells round more of them down than up. Exact ones stay within their cells.
 */
LP_INLINE float minifloat_compensation(struct minifloat format)
{
    bool is_e2m1 = format.scaling == LP_SCALE_MX && format.width == 4;
    return is_e2m1 && !format.saturates && format.rounding == LP_NEAREST ? 1 + 0x1p-7F : 1;
}

LP_INLINE vfloat from_e8m0(vint scale)
{
    return from_bits(max_int(shift_left(scale, 23), all_ints(LP_FLOAT_MIN_NORMAL / 2)));
}

/* The float32 bits at which scaled magnitudes are cut off before they are rounded. */
LP_INLINE int32_t minifloat_limit(struct minifloat format, int shift)
{
    if (format.scaling == LP_SCALE_NONE)
        return LP_MIN(normal_bits(format, format.infinity), (int32_t)LP_FLOAT_MAX);
    int dropped = 23 - format.mantissa_bits;
    int32_t still_finite = (LP_FLOAT_MAX >> dropped << dropped) + LP_MIN(shift, 0) * (1 << 23);
    return LP_MIN(normal_bits(format, format.largest), still_finite);
}

/* What the encoder knows of each block of a batch. */
struct minifloat_batch {
    int32_t peak[LANES], stored[LANES];
    float scale[LANES], inverse[LANES];
    float per_unit[LANES]; /* turns an error into the unit of add_batch_errors */
};

/* Fills `batch` for blocks whose largest magnitudes have the bits `peak`. Returns the units of
 * their errors. */
LP_INLINE vfloat minifloat_prepare(struct minifloat format, vint peak, int shift,
                                   struct minifloat_batch *batch)
{
    vint scale = format.has_blocks ? minifloat_scale(format, peak) : all_ints(SCALE_BIAS - shift);
    vint unit = max_int(min_int(peak >> 23, all_ints(253)), all_ints(1));
    store_ints(batch->peak, peak);
    store_ints(batch->stored, scale);
    store(batch->scale, from_e8m0(scale));
    store(batch->inverse, from_e8m0(2 * SCALE_BIAS - scale) * minifloat_compensation(format));
    store(batch->per_unit, from_e8m0(2 * SCALE_BIAS - unit));
    return from_e8m0(unit);
}

/* Encodes the values from `start` to `end`, as block `lane` of the batch, whose scale is not
 * SCALE_NAN. Returns their squared errors. */
LP_INLINE vfloat minifloat_encode_block(struct minifloat format, struct lp_pass pass,
                                        const struct minifloat_batch *batch, size_t lane,
                                        const float *values, size_t start, size_t end,
                                        uint8_t *codes)
{
    float scale = batch->scale[lane], inverse = batch->inverse[lane];
    float per_unit = batch->per_unit[lane];
    bool has_specials = !format.has_blocks && batch->peak[lane] >= LP_FLOAT_INF;
    vint limit = all_ints(minifloat_limit(format, pass.shift));
    vfloat squares = all_floats(0);
    for (size_t first = start; first < end; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        for (size_t i = 0; i < GROUP_VECTORS; i++) {
            size_t at = first + i * LANES;
            vfloat value = load(values + at);
            vfloat random = uniform_for(format.rounding, pass.noise, at, value);
            vint scaled = min_int(magnitude_bits(value * inverse), limit);
            if (format.rounding != LP_NEAREST)
                scaled &= mask_of(scaled >= format.flushes_below);
            struct rounded rounded = minifloat_quantize(format, scaled, random);
            vint code = rounded.code;
            vfloat error = (rounded.value * scale - magnitude(value)) * per_unit;
            squares += error * error;
            if (has_specials) {
                vint bits = magnitude_bits(value);
                code = select_int(mask_of(bits == LP_FLOAT_INF), all_ints(format.infinity), code);
                code = select_int(mask_of(bits > LP_FLOAT_INF), all_ints(format.nan), code);
            }
            group[i] = code | shift_left((vint)((vuint)bits_of(value) >> 31), format.width - 1);
        }
        put_group(group, format.width, codes, first);
        prefetch(values, first + PREFETCH_VALUES);
    }
    return squares;
}

LP_INLINE vfloat minifloat_decode_codes(struct minifloat format, vint codes, float scale,
                                        vfloat random)
{
    vint code = codes & (int32_t)((1U << (format.width - 1)) - 1);
    vfloat value = minifloat_value(format, code, random) * scale;
    vint signs = shift_left(codes, 32 - format.width);
    if (format.has_blocks)
        return flip_signs(value, signs);
    value = select_float(mask_of(code > format.largest), all_floats(INFINITY), value);
    vint is_nan = mask_of(code > format.infinity);
    if (format.mantissa_bits > 0)
        is_nan |= mask_of(code == format.nan);
    return select_float(is_nan, from_bits(all_ints(LP_FLOAT_NAN)), flip_signs(value, signs));
}

/* The block's scale is 2^exponent. */
LP_INLINE void minifloat_decode_block(struct minifloat format, const uint8_t *codes, size_t start,
                                      size_t end, int exponent, uint64_t noise, const float *addend,
                                      float *out)
{
    if (exponent == SCALE_NAN - SCALE_BIAS) {
        deliver_constant(lp_float_from(LP_FLOAT_NAN), addend, out, start, end);
        return;
    }
    float scale = lp_float_power(exponent);
    for (size_t first = start; first < end; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        get_group(codes, first, format.width, group);
        for (size_t i = 0; i < GROUP_VECTORS; i++) {
            size_t at = first + i * LANES;
            deliver(minifloat_decode_codes(format, group[i], scale, uniform(noise, at)), addend,
                    out, at);
        }
    }
}

#endif
