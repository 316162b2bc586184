#include "codec/array.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/family.h"

struct lp_array_buffers {
    uint8_t scratch[LP_CODEC_SCRATCH_BYTES];
    uint8_t payload[LP_TILE_MAX_BYTES];
    double wide[LP_TILE_VALUES], rounded[LP_TILE_VALUES]; /* tiles of any type */
    struct lp_run_table runs;
};

lpcoll_result lp_array_describe(struct lp_array_coder *coder, uint64_t count, lpcoll_dtype dtype,
                                const char *codec)
{
    *coder = (struct lp_array_coder){.dtype = lp_dtype_info(dtype)};
    if (!coder->dtype)
        return lp_fail_argument("dtype %d is not an lpcoll_dtype", (int)dtype);
    LP_TRY(lp_codec_parse(codec, &coder->codec));
    /* Not `exact` either: its payloads are of a version whose readers know no such type. */
    if (coder->dtype->only_moved && !(coder->codec.lossless && coder->codec.coded))
        return lp_fail_argument("%s can be moved, but not encoded or quantized by '%s'; use "
                                "'lossless', or convert it to bfloat16 or float32",
                                coder->dtype->name, coder->codec.name);
    if (!coder->codec.family->any_dtype && !coder->dtype->is_float)
        return lp_fail_argument("codec '%s' %sneeds a float or complex array, not %s; use 'exact'",
                                coder->codec.name, coder->codec.lossless ? "" : "is lossy and ",
                                coder->dtype->name);
    /* This leaves room for a payload several times the size of the array. */
    if (count > SIZE_MAX / 64)
        return lp_fail_argument("a count of %" PRIu64 " is more than memory can hold", count);
    coder->wide = coder->codec.lossless ? coder->dtype->value : coder->dtype->wide;
    coder->bytes = count * coder->dtype->size;
    coder->values = coder->bytes / lp_dtype_info(coder->dtype->value)->size;
    coder->tiles = lp_divide_up(coder->values, LP_TILE_VALUES);
    return LPCOLL_SUCCESS;
}

static struct lp_tile tile_at(const struct lp_array_coder *coder, size_t index)
{
    return (struct lp_tile){
        .count = lp_array_tile_values(coder, index),
        .wide = coder->wide,
        .key = index,
        .shift = coder->shift,
        .peak = coder->peak,
        .tolerance = coder->codec.tolerance,
        .dtype = (lpcoll_dtype)(coder->dtype - lp_dtypes),
        .base = coder->base ? (const char *)coder->base + lp_array_tile_offset(coder, index) : NULL,
        .scratch = coder->buffers->scratch,
    };
}

/* Each tile lies in the array in one stretch, and as wide values. */
static bool is_dense(const struct lp_array_coder *coder)
{
    return !lp_array_dealing(coder, 0).runs && coder->dtype->value == coder->wide;
}

static void point_at(struct lp_array_coder *coder, const void *array, size_t index,
                     struct lp_tile *tile)
{
    struct lp_dealing dealing = lp_array_dealing(coder, index);
    lpcoll_dtype value = coder->dtype->value;
    lp_tile_point_at(tile, dealing, array, lp_dtype_info(value)->size,
                     lp_codec_takes_runs(&coder->codec, dealing, tile->count, value),
                     &coder->buffers->runs);
}

static const void *wide_values(struct lp_array_coder *coder, const void *input, size_t index)
{
    struct lp_dealing dealing = lp_array_dealing(coder, index);
    if (is_dense(coder))
        return (const char *)input + dealing.first * lp_dtype_info(coder->wide)->size;
    lp_dealing_gather(dealing, lp_array_tile_values(coder, index), coder->dtype->value, input,
                      coder->wide, coder->buffers->wide);
    return coder->buffers->wide;
}

static int run_prepass(struct lp_array_coder *coder, const void *input)
{
    const struct lp_prepass *prepass = coder->codec.prepass;
    double joined = 0;
    for (size_t i = 0; i < coder->tiles; i++) {
        const void *values = wide_values(coder, input, i);
        double measure = prepass->measure(coder->wide, values, tile_at(coder, i).count);
        joined = prepass->op == LPCOLL_SUM ? joined + measure : LP_MAX(joined, measure);
    }
    return prepass->decide(&coder->codec, joined, 1);
}

static float find_peak(struct lp_array_coder *coder, const void *input)
{
    double peak = 0;
    for (size_t i = 0; i < coder->tiles; i++) {
        const void *values = wide_values(coder, input, i);
        size_t count = lp_array_tile_values(coder, i);
        if (coder->wide == LPCOLL_FLOAT64) {
            lp_convert(LPCOLL_FLOAT64, values, LPCOLL_FLOAT32, coder->buffers->rounded, count);
            values = coder->buffers->rounded;
        }
        double of_tile = lp_max_finite(LPCOLL_FLOAT32, values, count);
        peak = LP_MAX(peak, of_tile);
    }
    return (float)peak;
}

lpcoll_result lp_array_open(struct lp_array_coder *coder, const void *input)
{
    coder->buffers = aligned_alloc(64, sizeof *coder->buffers);
    if (!coder->buffers)
        return lp_fail_errno("cannot allocate the codec's buffers");
    coder->callers_mode = lp_float_mode_enter();
    if (input && coder->codec.prepass)
        coder->shift = run_prepass(coder, input);
    if (input && coder->codec.uses_array_peak)
        coder->peak = find_peak(coder, input);
    return LPCOLL_SUCCESS;
}

void lp_array_close(struct lp_array_coder *coder)
{
    lp_float_mode_leave(coder->callers_mode);
    free(coder->buffers);
    coder->buffers = NULL;
}

const void *lp_array_encode_tile(struct lp_array_coder *coder, const void *input, size_t index,
                                 size_t *bytes)
{
    struct lp_tile tile = tile_at(coder, index);
    double squared_error = 0;
    point_at(coder, input, index, &tile);
    const void *values = tile.runs ? input : wide_values(coder, input, index);
    *bytes = lp_codec_encode(&coder->codec, &tile, values, coder->buffers->payload, &squared_error);
    return coder->buffers->payload;
}

bool lp_array_check_tile(struct lp_array_coder *coder, const void *payload, size_t bytes,
                         size_t index, bool has_base)
{
    const struct lp_tile_coder *tiles = coder->codec.family->tile;
    struct lp_tile tile = tile_at(coder, index);
    return !tiles->check || tiles->check(&coder->codec, &tile, has_base, payload, bytes);
}

bool lp_array_decode_tile(struct lp_array_coder *coder, const void *payload, size_t bytes,
                          size_t index, void *output)
{
    struct lp_tile tile = tile_at(coder, index);
    if (is_dense(coder))
        return lp_codec_decode(&coder->codec, &tile, payload, bytes, NULL,
                               (char *)output + lp_array_tile_offset(coder, index));
    point_at(coder, output, index, &tile);
    if (tile.runs)
        return lp_codec_decode(&coder->codec, &tile, payload, bytes, NULL, output);
    if (!lp_codec_decode(&coder->codec, &tile, payload, bytes, NULL, coder->buffers->wide))
        return false;
    lp_dealing_scatter(lp_array_dealing(coder, index), tile.count, tile.wide, coder->buffers->wide,
                       coder->dtype->value, output);
    return true;
}

const void *lp_array_decoded_tile(struct lp_array_coder *coder, size_t bytes, size_t index)
{
    struct lp_array_buffers *buffers = coder->buffers;
    struct lp_tile tile = tile_at(coder, index);
    lp_codec_decode(&coder->codec, &tile, buffers->payload, bytes, NULL, buffers->wide);
    lp_convert(tile.wide, buffers->wide, coder->dtype->value, buffers->rounded, tile.count);
    return buffers->rounded;
}

lpcoll_result lpcoll_quantize(const void *input, void *output, uint64_t count, lpcoll_dtype dtype,
                              const char *codec)
{
    struct lp_array_coder coder;
    LP_TRY(lp_array_describe(&coder, count, dtype, codec));
    if (count == 0)
        return LPCOLL_SUCCESS;
    if (!input || !output)
        return lp_fail_argument("the input and the output must not be NULL");
    if (input != output && lp_overlap(input, coder.bytes, output, coder.bytes))
        return lp_fail_argument("the output must equal the input or not overlap it");
    if (coder.codec.lossless) {
        memmove(output, input, coder.bytes);
        return LPCOLL_SUCCESS;
    }
    LP_TRY(lp_array_open(&coder, input));
    for (size_t i = 0; i < coder.tiles; i++) {
        size_t bytes;
        const void *payload = lp_array_encode_tile(&coder, input, i, &bytes);
        lp_array_decode_tile(&coder, payload, bytes, i, output);
    }
    lp_array_close(&coder);
    return LPCOLL_SUCCESS;
}
