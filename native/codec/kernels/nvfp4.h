/* The kernels of NVFP4: loops over nvfp4_block.h. */
#ifndef LP_CODEC_KERNELS_NVFP4_H
#define LP_CODEC_KERNELS_NVFP4_H

#include "codec/kernels/nvfp4_block.h"

LP_INLINE double nvfp4_encode_as(enum lp_rounding rounding, struct lp_pass pass,
                                 const float *values, uint8_t *codes, uint8_t *scales)
{
    float factor = lp_nvfp4_factor(pass.peak);
    struct errors errors = {0};
    for (size_t start = 0; start < pass.count;) {
        struct minifloat_batch batch;
        vfloat unit = nvfp4_prepare(batch_peaks(values, start, LP_GROUP, pass.count), factor,
                                    rounding, &batch);
        vfloat squares[LANES];
        for (size_t lane = 0; lane < LANES; lane++, start += LP_GROUP) {
            squares[lane] = all_floats(0);
            if (start >= pass.count)
                continue;
            *scales++ = (uint8_t)batch.stored[lane];
            squares[lane] =
                nvfp4_encode_block(rounding, pass.noise, &batch, lane, values, start, codes);
        }
        add_batch_errors(&errors, squares, unit);
    }
    return total_error(&errors);
}

LP_INLINE void nvfp4_decode_as(enum lp_rounding rounding, struct lp_pass pass, const uint8_t *codes,
                               const uint8_t *scales, const float *addend, float *out)
{
    float units[NVFP4_SCALE_NAN + 1];
    for (int32_t first = 0; first <= NVFP4_SCALE_NAN; first += LANES)
        store(units + first, nvfp4_unit(lane_numbers() + first, pass.global_scale));
    for (size_t start = 0; start < pass.count; start += LP_GROUP, scales++)
        nvfp4_decode_block(rounding, pass.noise, *scales, units[*scales & NVFP4_SCALE_NAN], codes,
                           start, addend, out);
}

static bool nvfp4_sample_is_biased(const struct lp_pass *pass, const float *values)
{
    struct sample sample;
    take_sample(values, pass->count, LP_GROUP, &sample);
    struct bias_sums sums = {all_ints(0), all_ints(0), all_ints(0)};
    for (size_t first = 0; first * LP_GROUP < sample.count; first += LANES) {
        struct minifloat_batch batch;
        nvfp4_prepare(load_ints(sample.peaks + first), lp_nvfp4_factor(pass->peak), LP_NEAREST,
                      &batch);
        size_t end = LP_MIN((first + LANES) * LP_GROUP, sample.count);
        for (size_t at = first * LP_GROUP; at < end; at += LANES)
            nvfp4_add_to_sample(&sums, finite_magnitude_bits(load(sample.values + at)),
                                batch.inverse[at / LP_GROUP - first]);
    }
    return nvfp4_is_biased(totals_of_lanes(sums));
}

static double nvfp4_encode(const struct lp_codec *codec, const struct lp_pass *pass,
                           const float *values, uint8_t *codes, uint8_t *scales)
{
    enum lp_rounding rounding = codec->rounding;
    if (rounding == LP_NEAREST && codec->bias == LP_BIAS_AVOIDED &&
        nvfp4_sample_is_biased(pass, values))
        rounding = LP_STOCHASTIC_BY_VALUE;
    if (rounding == LP_NEAREST)
        return nvfp4_encode_as(LP_NEAREST, *pass, values, codes, scales);
    return nvfp4_encode_as(rounding, *pass, values, codes, scales);
}

static void nvfp4_decode(const struct lp_codec *codec, const struct lp_pass *pass,
                         const uint8_t *codes, const uint8_t *scales, const float *addend,
                         float *out)
{
    if (codec->rounding == LP_DITHER)
        nvfp4_decode_as(LP_DITHER, *pass, codes, scales, addend, out);
    else
        nvfp4_decode_as(LP_NEAREST, *pass, codes, scales, addend, out);
}

#endif
