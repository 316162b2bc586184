/* The kernels of int2 to int16: loops over integer_block.h. */
#ifndef LP_CODEC_KERNELS_INTEGER_H
#define LP_CODEC_KERNELS_INTEGER_H

#include "codec/kernels/integer_bias.h"

static bool integer_sample_is_biased(size_t block, int width, size_t count, const float *values)
{
    struct sample sample;
    take_sample(values, count, block, &sample);
    struct bias_sums sums = {all_ints(0), all_ints(0), all_ints(0)};
    for (size_t at = 0; at < sample.count; at += LANES)
        integer_add_to_sample(&sums, width, load(sample.values + at), sample.peaks[at / LP_GROUP]);
    return integer_is_biased(width, totals_of_lanes(sums));
}

LP_INLINE int32_t step_with_gain(const float *values, size_t start, size_t end, int32_t step,
                                 float inverse, int width, size_t block)
{
    struct gain_sums sums = {all_ints(0), all_ints(0)};
    for (size_t at = start; at < end; at += LANES)
        add_to_gain(&sums, integer_steps(load(values + at) * inverse, step != LP_FLOAT_NAN, width),
                    width, (uint32_t)block);
    return integer_step_with_gain(step, width, sum_of_lanes(sums.xc), sum_of_lanes(sums.xe));
}

LP_INLINE bool is_flat(const float *values, size_t start, size_t end, int32_t peak)
{
    vint uneven = all_ints(0);
    for (size_t at = start; at < end; at += LANES)
        uneven = max_int(uneven, unevenness(load(values + at), peak));
    return largest_lane(uneven) == 0;
}

LP_INLINE double integer_encode_as(size_t block, int width, enum lp_rounding rounding,
                                   enum integer_remedy remedy, struct lp_pass pass,
                                   const float *values, uint8_t *codes, uint8_t *scales)
{
    struct errors errors = {0};
    for (size_t start = 0; start < pass.count;) {
        vint peak = batch_peaks(values, start, block, pass.count);
        vint step = integer_step(peak, width, rounding);
        vfloat unit = integer_unit(step), squares[LANES];
        int32_t peaks[LANES], steps[LANES];
        float inverses[LANES];
        store_ints(peaks, peak);
        store_ints(steps, step);
        store(inverses, 1 / unit);
        for (size_t lane = 0; lane < LANES; lane++, start += block) {
            size_t end = LP_MIN(start + block, pass.count);
            squares[lane] = all_floats(0);
            if (start >= end)
                continue;
            int32_t stored = remedy == KEEPING_FLAT_BLOCKS ? flat_step(peaks[lane], width) : 0;
            if (stored && is_flat(values, start, end, peaks[lane])) {
                integer_encode_block(values, start, end, stored,
                                     1 / lp_float_from((uint32_t)stored), 1, width, LP_NEAREST, 0,
                                     codes);
            } else {
                float inverse = inverses[lane], gain = 1;
                stored = steps[lane];
                if (remedy == WITH_GAINS) {
                    stored = step_with_gain(values, start, end, stored, inverse, width, block);
                    gain = lp_float_from((uint32_t)stored) * inverse;
                }
                squares[lane] = integer_encode_block(values, start, end, stored, inverse, gain,
                                                     width, rounding, pass.noise, codes);
            }
            memcpy(scales, &(uint16_t){(uint16_t)(stored >> 16)}, 2);
            scales += 2;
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
        integer_decode_block(codes, start, end, stored, width, dither, pass.noise, addend, out);
    }
}

/* The common cases get copies in which their parameters are constants. */
static double integer_encode(const struct lp_codec *codec, const struct lp_pass *pass,
                             const float *values, uint8_t *codes, uint8_t *scales)
{
    size_t block = codec->block;
    int width = codec->width;
    enum integer_remedy remedy =
        integer_remedy_for(width, codec->block, codec->rounding, codec->bias);
    if (remedy == WITH_GAINS && !always_has_gains(width, block) &&
        !integer_sample_is_biased(block, width, pass->count, values))
        remedy = NO_REMEDY;
    if (codec->rounding != LP_NEAREST || remedy != NO_REMEDY)
        return integer_encode_as(block, width, codec->rounding, remedy, *pass, values, codes,
                                 scales);
    if (width == 8)
        return integer_encode_as(block, 8, LP_NEAREST, NO_REMEDY, *pass, values, codes, scales);
    return integer_encode_as(block, width, LP_NEAREST, NO_REMEDY, *pass, values, codes, scales);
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
