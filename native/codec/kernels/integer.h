/* The kernels of int2 to int16. A value is its two's-complement code times its block's step. */
#ifndef LP_CODEC_KERNELS_INTEGER_H
#define LP_CODEC_KERNELS_INTEGER_H

#include <float.h>

#include "codec/kernels/lanes.h"

/* The float32 bits of the step of a block whose largest magnitude has the bits `peak`. It is a
 * bfloat16: 0 for a block of zeros, and NaN for one that is not finite. */
LP_INLINE vint integer_step(vint peak, int width, enum lp_rounding rounding)
{
    float top = (float)((1 << (width - 1)) - 1);
    float reach = rounding == LP_DITHER ? top + 0.5F : top;
    vint step = bits_of(from_bits(min_int(peak, all_ints(LP_FLOAT_MAX))) / top);
    /* Always rounding the step up would inflate the peak at each hop of a ring. Up to 8 bits, the
     * nearest step still leaves the peak within half a step of the top code. */
    step += rounding == LP_NEAREST && width <= 8 ? 0x8000 : 0xffff;
    step = min_int(step, all_ints((int32_t)lp_float_bits(FLT_MAX / reach) - 1));
    step = max_int(step, all_ints(LP_FLOAT_MIN_NORMAL)) & ~0xffff & mask_of(peak != 0);
    return select_int(mask_of(peak < LP_FLOAT_INF), step, all_ints(LP_FLOAT_NAN));
}

/* Encodes the values from `start` to `end`. Returns their squared errors, in steps. */
LP_INLINE vfloat integer_encode_block(const float *values, size_t start, size_t end, float inverse,
                                      int width, enum lp_rounding rounding, uint64_t noise,
                                      uint8_t *codes)
{
    float top = (float)((1 << (width - 1)) - 1);
    vfloat squares = all_floats(0);
    for (size_t first = start; first < end; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        for (size_t i = 0; i < GROUP_VECTORS; i++) {
            size_t at = first + i * LANES;
            vfloat steps = load(values + at) * inverse, random = uniform(noise, at);
            vint code = rounding == LP_NEAREST ? to_nearest(clamp(steps, top))
                                               : to_stochastic(clamp(steps, top), random);
            vfloat error = to_float(code) - steps;
            if (rounding == LP_DITHER)
                error += dither_offset(random);
            squares += error * error;
            group[i] = code & ((1 << width) - 1);
        }
        put_group(group, width, codes, first);
        prefetch(values, first + PREFETCH_VALUES);
    }
    return squares;
}

LP_INLINE double integer_encode_as(size_t block, int width, enum lp_rounding rounding,
                                   struct lp_pass pass, const float *values, uint8_t *codes,
                                   uint8_t *scales)
{
    struct errors errors = {0};
    for (size_t start = 0; start < pass.count;) {
        vint step = integer_step(batch_peaks(values, start, block, pass.count), width, rounding);
        vint usable = mask_of(step != 0) & mask_of(step != LP_FLOAT_NAN);
        vfloat unit = select_float(usable, from_bits(step), all_floats(1)), squares[LANES];
        int32_t steps[LANES];
        float inverses[LANES];
        store_ints(steps, step);
        store(inverses, 1 / unit);
        for (size_t lane = 0; lane < LANES; lane++, start += block) {
            size_t end = LP_MIN(start + block, pass.count);
            squares[lane] = all_floats(0);
            if (start >= end)
                continue;
            memcpy(scales, &(uint16_t){(uint16_t)(steps[lane] >> 16)}, 2);
            scales += 2;
            if (steps[lane] == 0 || steps[lane] == LP_FLOAT_NAN)
                clear_codes(width, codes, start, end);
            else
                squares[lane] = integer_encode_block(values, start, end, inverses[lane], width,
                                                     rounding, pass.noise, codes);
        }
        add_batch_errors(&errors, squares, unit);
    }
    return total_error(&errors);
}

LP_INLINE void integer_decode_as(size_t block, int width, bool dither, struct lp_pass pass,
                                 const uint8_t *codes, const uint8_t *scales, const float *addend,
                                 float *out)
{
    for (size_t start = 0; start < pass.count; start += block, scales += 2) {
        size_t end = LP_MIN(start + block, pass.count);
        uint16_t stored;
        memcpy(&stored, scales, sizeof stored);
        if (stored == 0 || stored >= LP_FLOAT_INF >> 16) {
            deliver_constant(lp_float_from(stored ? LP_FLOAT_NAN : 0), addend, out, start, end);
            continue;
        }
        float step = lp_float_from((uint32_t)stored << 16);
        for (size_t first = start; first < end; first += LP_GROUP) {
            vint group[GROUP_VECTORS];
            get_group(codes, first, width, group);
            for (size_t i = 0; i < GROUP_VECTORS; i++) {
                size_t at = first + i * LANES;
                vfloat steps = to_float(shift_left(group[i], 32 - width) >> (32 - width));
                if (dither)
                    steps += dither_offset(uniform(pass.noise, at));
                deliver(steps * step, addend, out, at);
            }
        }
    }
}

/* The common cases get copies in which their parameters are constants. */
static double integer_encode(const struct lp_codec *codec, const struct lp_pass *pass,
                             const float *values, uint8_t *codes, uint8_t *scales)
{
    size_t block = codec->block;
    if (codec->rounding != LP_NEAREST)
        return integer_encode_as(block, codec->width, codec->rounding, *pass, values, codes,
                                 scales);
    if (codec->width == 8)
        return integer_encode_as(block, 8, LP_NEAREST, *pass, values, codes, scales);
    return integer_encode_as(block, codec->width, LP_NEAREST, *pass, values, codes, scales);
}

static void integer_decode(const struct lp_codec *codec, const struct lp_pass *pass,
                           const uint8_t *codes, const uint8_t *scales, const float *addend,
                           float *out)
{
    if (codec->rounding == LP_DITHER)
        integer_decode_as(codec->block, codec->width, true, *pass, codes, scales, addend, out);
    else if (codec->width == 8)
        integer_decode_as(codec->block, 8, false, *pass, codes, scales, addend, out);
    else
        integer_decode_as(codec->block, codec->width, false, *pass, codes, scales, addend, out);
}

#endif
