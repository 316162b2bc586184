/* A tile is one or more passes of its codec's family, each over what the earlier ones left. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "codec/arith.h"
#include "codec/kernels/kernels.h"
#include "codec/passes.h"

static_assert(sizeof(struct lp_workspace) <= LP_CODEC_SCRATCH_BYTES, "the scratch is too small");

void lp_deliver(lpcoll_dtype wide, const void *decoded, const void *addend, void *out, size_t count)
{
    if (addend)
        lp_combine(wide, LPCOLL_SUM, addend, decoded, out, count);
    else
        memcpy(out, decoded, count * lp_dtype_info(wide)->size);
}

struct lp_pass lp_tile_pass(const struct lp_codec *codec, const struct lp_tile *tile, int index)
{
    struct lp_workspace *work = tile->scratch;
    return (struct lp_pass){
        .count = tile->count,
        .noise = lp_pass_noise(codec->seed, tile->key, index),
        .shift = codec->aps ? LP_MAX(-LP_MAX_SHIFT, LP_MIN(tile->shift, LP_MAX_SHIFT)) : 0,
        .scratch = work->pass,
    };
}

size_t lp_codec_bound(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    if (codec->exact)
        return count * lp_dtype_info(wide)->size;
    if (codec->tolerance > 0)
        return lp_tolerance_bound(wide, count);
    return (size_t)(codec->refine + 1) * codec->family->bound(codec, count);
}

size_t lp_codec_expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    size_t bound = lp_codec_bound(codec, wide, count);
    if (codec->tolerance <= 0)
        return bound;
    size_t bits = 2; /* on Gaussian values */
    while (bits < 64 && codec->tolerance * (double)(1ULL << (bits - 2)) < 1)
        bits++;
    return LP_MIN(lp_divide_up(count * bits, 8), bound);
}

size_t lp_tile_decode_pass(const struct lp_codec *codec, const struct lp_tile *tile, int index,
                           double factor, const uint8_t *payload, size_t bytes, const void *addend,
                           void *out)
{
    struct lp_pass pass = lp_tile_pass(codec, tile, index);
    if (tile->wide == LPCOLL_FLOAT32)
        return codec->family->decode(codec, &pass, payload, bytes, addend, out);
    struct lp_workspace *work = tile->scratch;
    size_t size = codec->family->decode(codec, &pass, payload, bytes, NULL, work->narrow);
    if (size)
        codec->kernels->widen_scaled(work->narrow, factor, addend, out, tile->count);
    return size;
}

size_t lp_codec_encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                       void *payload, double *squared_error)
{
    if (codec->exact) {
        lp_deliver(tile->wide, values, NULL, payload, tile->count);
        return lp_codec_bound(codec, tile->wide, tile->count);
    }
    if (codec->tolerance > 0)
        return lp_tolerance_encode(codec, tile, values, payload, squared_error);

    struct lp_workspace *work = tile->scratch;
    const void *remainder = values;
    bool is_measured = tile->count < LP_SHORT_TILE;
    size_t bytes = 0;
    for (int index = 0;; index++) {
        struct lp_pass pass = lp_tile_pass(codec, tile, index);
        uint8_t *start = (uint8_t *)payload + bytes;
        double error = 0;
        if (tile->wide == LPCOLL_FLOAT64) {
            error = codec->kernels->narrow_scaled(remainder, 1, work->narrow, tile->count);
            remainder = work->narrow;
        }
        size_t size = codec->family->encode(codec, &pass, remainder, start, &error);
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

bool lp_codec_decode(const struct lp_codec *codec, const struct lp_tile *tile, const void *payload,
                     size_t bytes, const void *addend, void *out)
{
    if (codec->exact) {
        bool fits = bytes == lp_codec_bound(codec, tile->wide, tile->count);
        if (fits)
            lp_deliver(tile->wide, payload, addend, out, tile->count);
        return fits;
    }
    if (codec->tolerance > 0)
        return lp_tolerance_decode(codec, tile, payload, bytes, addend, out);
    if (!codec->refine)
        return bytes > 0 &&
               lp_tile_decode_pass(codec, tile, 0, 1, payload, bytes, addend, out) == bytes;

    struct lp_workspace *work = tile->scratch;
    size_t used = 0;
    for (int index = 0; index <= codec->refine; index++) {
        size_t size = lp_tile_decode_pass(codec, tile, index, 1, (const uint8_t *)payload + used,
                                          bytes - used, index ? work->sum : NULL, work->sum);
        if (!size)
            return false;
        used += size;
    }
    lp_deliver(tile->wide, work->sum, addend, out, tile->count);
    return used == bytes;
}
