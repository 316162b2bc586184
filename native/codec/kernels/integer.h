/* The kernels of int2 to int16. A value is its two's-complement code times its block's step. */
#ifndef LP_CODEC_KERNELS_INTEGER_H
#define LP_CODEC_KERNELS_INTEGER_H

#include <float.h>

#include "codec/kernels/lanes.h"

/* The step, as a bfloat16, of a block whose largest magnitude has the bits `peak`. */
LP_INLINE uint16_t integer_step(int32_t peak, int width, enum lp_rounding rounding)
{
    if (peak == 0)
        return 0;
    if (peak >= LP_FLOAT_INF)
        return LP_FLOAT_NAN >> 16;
    float top = (float)((1 << (width - 1)) - 1);
    uint32_t ideal = lp_float_bits(lp_float_from((uint32_t)peak) / top);
    /* Always rounding the step up would inflate the peak at each hop of a ring. Up to 8 bits, the
     * nearest step still leaves the peak within half a step of the top code. */
    uint32_t step = (ideal + (rounding == LP_NEAREST && width <= 8 ? 0x8000 : 0xffff)) >> 16;
    float reach = rounding == LP_DITHER ? top + 0.5F : top;
    uint32_t largest = (lp_float_bits(FLT_MAX / reach) - 1) >> 16;
    return (uint16_t)LP_MAX(LP_MIN(step, largest), (uint32_t)LP_FLOAT_MIN_NORMAL >> 16);
}

/* Encodes the values from `start` to `end`. Returns their squared error, in steps. */
LP_INLINE float integer_encode_block(const float *values, size_t start, size_t end, float step,
                                     int width, enum lp_rounding rounding, uint64_t noise,
                                     uint8_t *codes)
{
    float top = (float)((1 << (width - 1)) - 1), inverse = 1 / step;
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
    }
    return sum_across(squares);
}

LP_INLINE double integer_encode_as(size_t block, int width, enum lp_rounding rounding,
                                   struct lp_pass pass, const float *values, uint8_t *codes,
                                   uint8_t *scales)
{
    double squared_error = 0;
    for (size_t start = 0; start < pass.count; start += block, scales += 2) {
        size_t end = LP_MIN(start + block, pass.count);
        int32_t peak = peak_bits(values + start, end - start);
        uint16_t stored = integer_step(peak, width, rounding);
        memcpy(scales, &stored, sizeof stored);
        if (peak == 0 || peak >= LP_FLOAT_INF) {
            clear_codes(width, codes, start, end);
            continue;
        }
        float step = lp_float_from((uint32_t)stored << 16);
        squared_error +=
            (double)step * step *
            integer_encode_block(values, start, end, step, width, rounding, pass.noise, codes);
    }
    return squared_error;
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
