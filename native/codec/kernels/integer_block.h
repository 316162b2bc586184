/* One block of int2 to int16, on a processor or a GPU. A value is its two's-complement code times
 * its block's step. */
#ifndef LP_CODEC_KERNELS_INTEGER_BLOCK_H
#define LP_CODEC_KERNELS_INTEGER_BLOCK_H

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

/* What a block's values are divided by. */
LP_INLINE vfloat integer_unit(vint step)
{
    vint usable = mask_of(step != 0) & mask_of(step != LP_FLOAT_NAN);
    return select_float(usable, from_bits(step), all_floats(1));
}

/* Encodes the values from `start` to `end`. Returns their squared errors, in steps, if the step
 * that is stored is `gain` times as large. */
LP_INLINE vfloat integer_encode_block(const float *values, size_t start, size_t end, int32_t step,
                                      float inverse, float gain, int width,
                                      enum lp_rounding rounding, uint64_t noise, uint8_t *codes)
{
    float top = (float)((1 << (width - 1)) - 1);
    vfloat squares = all_floats(0);
    if (step == 0 || step == LP_FLOAT_NAN) {
        clear_codes(width, codes, start, end);
        return squares;
    }
    for (size_t first = start; first < end; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        for (size_t i = 0; i < GROUP_VECTORS; i++) {
            size_t at = first + i * LANES;
            vfloat value = load(values + at), steps = value * inverse;
            vfloat random = uniform_for(rounding, noise, at, value);
            vint code = rounding == LP_NEAREST ? to_nearest(clamp(steps, top))
                                               : to_stochastic(clamp(steps, top), random);
            vfloat error = to_float(code) * gain - steps;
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

/* `stored` is the top half of the block's step. */
LP_INLINE void integer_decode_block(const uint8_t *codes, size_t start, size_t end, uint16_t stored,
                                    int width, bool dither, uint64_t noise, const float *addend,
                                    float *out)
{
    if (stored == 0 || stored >= LP_FLOAT_INF >> 16) {
        deliver_constant(lp_float_from(stored ? LP_FLOAT_NAN : 0), addend, out, start, end);
        return;
    }
    float step = lp_from_bfloat16(stored);
    for (size_t first = start; first < end; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        get_group(codes, first, width, group);
        for (size_t i = 0; i < GROUP_VECTORS; i++) {
            size_t at = first + i * LANES;
            vfloat steps = to_float(shift_left(group[i], 32 - width) >> (32 - width));
            if (dither)
                steps += dither_offset(uniform(noise, at));
            deliver(steps * step, addend, out, at);
        }
    }
}

#endif
