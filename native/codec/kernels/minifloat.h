/* The kernels of float formats: loops over minifloat_block.h. */
#ifndef LP_CODEC_KERNELS_MINIFLOAT_H
#define LP_CODEC_KERNELS_MINIFLOAT_H

#include "codec/kernels/minifloat_bias.h"

static bool minifloat_sample_is_biased(struct minifloat format, size_t block,
                                       const struct lp_pass *pass, const float *values)
{
    struct sample sample;
    take_sample(values, pass->count, block, &sample);
    int32_t bits[LP_LENGTH(sample.values)];
    vint largest = all_ints(0);
    for (size_t at = 0; at < sample.count; at += LANES) {
        store_ints(bits + at, minifloat_sampled_bits(format, load(sample.values + at),
                                                     sample.peaks[at / LP_GROUP]));
        largest = max_int(largest, load_ints(bits + at));
    }
    int32_t top = largest_lane(largest);
    struct bias_sums sums = {all_ints(0), all_ints(0), all_ints(0)};
    for (size_t at = 0; at < sample.count; at += LANES)
        minifloat_add_to_sample(&sums, format, pass->shift, load_ints(bits + at),
                                sample.peaks[at / LP_GROUP], top);
    return minifloat_is_biased(format, totals_of_lanes(sums));
}

LP_INLINE double minifloat_encode_as(struct minifloat format, const struct lp_codec *codec,
                                     struct lp_pass pass, const float *values, uint8_t *codes,
                                     uint8_t *scales)
{
    size_t block = codec->block;
    if (codec->bias == LP_BIAS_AVOIDED)
        format = minifloat_in_sum(format, codec->log2_terms);
    struct errors errors = {0};
    for (size_t start = 0; start < pass.count;) {
        vint peak = batch_peaks(values, start, block, pass.count);
        struct minifloat_batch batch;
        vfloat unit = minifloat_prepare(format, peak, pass.shift, &batch);

        vfloat squares[LANES];
        for (size_t lane = 0; lane < LANES; lane++, start += block) {
            size_t end = LP_MIN(start + block, pass.count);
            squares[lane] = all_floats(0);
            if (start >= end)
                continue;
            if (format.has_blocks)
                *scales++ = (uint8_t)batch.stored[lane];
            if (batch.stored[lane] == SCALE_NAN)
                clear_codes(format.width, codes, start, end);
            else
                squares[lane] =
                    minifloat_encode_block(format, pass, &batch, lane, values, start, end, codes);
        }
        add_batch_errors(&errors, squares, unit);
    }
    return total_error(&errors);
}

LP_INLINE void minifloat_decode_as(struct minifloat format, size_t block, struct lp_pass pass,
                                   const uint8_t *codes, const uint8_t *scales, const float *addend,
                                   float *out)
{
    for (size_t start = 0; start < pass.count; start += block) {
        size_t end = LP_MIN(start + block, pass.count);
        int exponent = -pass.shift;
        if (format.has_blocks)
            exponent = *scales++ - SCALE_BIAS;
        minifloat_decode_block(format, codes, start, end, exponent, pass.noise, addend, out);
    }
}

/* The common cases get copies in which their parameters are constants. */
#define WITH_FORMAT(function, codec, ...)                                                          \
    ((codec)->rounding != LP_NEAREST                                                               \
         ? function(minifloat_of((codec)->width, (codec)->mantissa_bits, (codec)->scaling,         \
                                 (codec)->rounding),                                               \
                    __VA_ARGS__)                                                                   \
     : (codec)->scaling == LP_SCALE_CLAMP                                                          \
         ? function(minifloat_of(16, 7, LP_SCALE_CLAMP, LP_NEAREST), __VA_ARGS__)                  \
         : function(                                                                               \
               minifloat_of((codec)->width, (codec)->mantissa_bits, (codec)->scaling, LP_NEAREST), \
               __VA_ARGS__))

static double minifloat_encode(const struct lp_codec *codec, const struct lp_pass *pass,
                               const float *values, uint8_t *codes, uint8_t *scales)
{
    struct lp_codec chosen = *codec;
    struct minifloat format =
        minifloat_of(codec->width, codec->mantissa_bits, codec->scaling, codec->rounding);
    if (minifloat_needs_sample(format, codec->bias) &&
        minifloat_sample_is_biased(format, codec->block, pass, values))
        chosen.rounding = LP_STOCHASTIC_BY_VALUE;
    return WITH_FORMAT(minifloat_encode_as, &chosen, codec, *pass, values, codes, scales);
}

static void minifloat_decode(const struct lp_codec *codec, const struct lp_pass *pass,
                             const uint8_t *codes, const uint8_t *scales, const float *addend,
                             float *out)
{
    WITH_FORMAT(minifloat_decode_as, codec, codec->block, *pass, codes, scales, addend, out);
}

#endif
