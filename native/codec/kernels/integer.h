/* The kernels of int2 to int16: loops over integer_block.h. */
#ifndef LP_CODEC_KERNELS_INTEGER_H
#define LP_CODEC_KERNELS_INTEGER_H

#include "codec/kernels/integer_block.h"

LP_INLINE double integer_encode_as(size_t block, int width, enum lp_rounding rounding,
                                   struct lp_pass pass, const float *values, uint8_t *codes,
                                   uint8_t *scales)
{
    struct errors errors = {0};
    for (size_t start = 0; start < pass.count;) {
        vint step = integer_step(batch_peaks(values, start, block, pass.count), width, rounding);
        vfloat unit = integer_unit(step), squares[LANES];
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
            squares[lane] = integer_encode_block(values, start, end, steps[lane], inverses[lane],
                                                 width, rounding, pass.noise, codes);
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
