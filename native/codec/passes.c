#include "codec/passes.h"

#include <assert.h>
#include <math.h>

#include "base/util.h"
#include "codec/arith.h"
#include "codec/kernels/kernels.h"

static_assert(sizeof(struct lp_workspace) <= LP_CODEC_SCRATCH_BYTES, "the scratch is too small");

struct lp_pass lp_tile_pass(const struct lp_codec *codec, const struct lp_tile *tile, int index)
{
    struct lp_workspace *work = tile->scratch;
    return (struct lp_pass){
        .count = tile->count,
        .noise = lp_pass_noise(codec->seed, tile->key, index),
        .shift = tile->shift,
        .peak = index == 0 ? tile->peak : 0,
        .scratch = work->pass,
        .runs = tile->runs,
        .upcoming = tile->upcoming,
    };
}

static size_t bound(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    (void)wide;
    return (size_t)(codec->refine + 1) * codec->family->pass->bound(codec, count);
}

size_t lp_tile_decode_pass(const struct lp_codec *codec, const struct lp_tile *tile, int index,
                           double factor, const uint8_t *payload, size_t bytes, const void *addend,
                           void *out)
{
    struct lp_pass pass = lp_tile_pass(codec, tile, index);
    if (tile->wide == LPCOLL_FLOAT32)
        return codec->family->pass->decode(codec, &pass, payload, bytes, addend, out);
    struct lp_workspace *work = tile->scratch;
    size_t size = codec->family->pass->decode(codec, &pass, payload, bytes, NULL, work->narrow);
    if (size)
        codec->kernels->widen_scaled(work->narrow, factor, addend, out, tile->count);
    return size;
}

/* A later pass takes up a fixed format's bias, so only the last needs a remedy. From int4 on, what
 * is left for that is too small to need a gain. */
static struct lp_codec pass_codec(const struct lp_codec *codec, int index)
{
    struct lp_codec of_pass = *codec;
    bool is_fine_integer = !codec->mantissa_bits && codec->significant_bits >= 3;
    bool is_spared =
        index < codec->refine || (index > 0 && is_fine_integer && codec->rounding == LP_NEAREST);
    if (is_spared && codec->width && codec->bias == LP_BIAS_AVOIDED) {
        of_pass.rounding = codec->rounding == LP_STOCHASTIC_BY_VALUE ? LP_NEAREST : codec->rounding;
        of_pass.bias = LP_BIAS_BY_FORMAT;
    }
    return of_pass;
}

static size_t encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                     uint8_t *payload, double *squared_error)
{
    struct lp_workspace *work = tile->scratch;
    const void *remainder = values;
    bool is_measured = tile->count < LP_SHORT_TILE;
    size_t bytes = 0;
    for (int index = 0;; index++) {
        struct lp_pass pass = lp_tile_pass(codec, tile, index);
        uint8_t *start = payload + bytes;
        double error = 0;
        if (tile->wide == LPCOLL_FLOAT64) {
            error = codec->kernels->narrow_scaled(remainder, 1, work->narrow, tile->count);
            remainder = work->narrow;
        }
        struct lp_codec of_pass = pass_codec(codec, index);
        size_t size = codec->family->pass->encode(&of_pass, &pass, remainder, start, &error);
        bytes += size;
        if (index < codec->refine || is_measured) {
            lp_tile_decode_pass(codec, tile, index, 1, start, size, index ? work->sum : NULL,
                                work->sum);
            codec->kernels->subtract(tile->wide, values, work->sum, work->remainder, tile->count);
            remainder = work->remainder;
        }
        if (index == codec->refine) {
            double measured =
                is_measured ? lp_sum_squares(tile->wide, remainder, tile->count) : NAN;
            *squared_error += isfinite(measured) ? measured : error;
            return bytes;
        }
    }
}

static bool decode(const struct lp_codec *codec, const struct lp_tile *tile, const uint8_t *payload,
                   size_t bytes, const void *addend, void *out)
{
    if (!codec->refine)
        return bytes > 0 &&
               lp_tile_decode_pass(codec, tile, 0, 1, payload, bytes, addend, out) == bytes;

    struct lp_workspace *work = tile->scratch;
    size_t used = 0;
    for (int index = 0; index <= codec->refine; index++) {
        size_t size = lp_tile_decode_pass(codec, tile, index, 1, payload + used, bytes - used,
                                          index ? work->sum : NULL, work->sum);
        if (!size)
            return false;
        used += size;
    }
    lp_deliver(tile->wide, work->sum, addend, out, tile->count);
    return used == bytes;
}

const struct lp_tile_coder lp_refined_passes = {.bound = bound, .encode = encode, .decode = decode};
