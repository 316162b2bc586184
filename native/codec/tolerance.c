/* adaptive:tol: passes of `adaptive`, widened and added until the decoded tile is within the
 * tolerance. If that would take as many bytes as the values themselves, those are sent.
 *
 * Every decision rests on sums that have the same bits on all vector paths. */
#include "codec/tolerance.h"

#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/adaptive.h"
#include "codec/arith.h"
#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"
#include "codec/passes.h"

enum {
    MAX_PASSES = 4,
    MAX_ATTEMPTS = 6,      /* at one pass, before the next is left to make up for it */
    FIRST_LEAST_WIDTH = 2, /* so that blocks of small values keep something */
    MAX_EXPONENT = 1022,
};

/* Below this, no passes are shorter than float64, and squared errors could underflow. */
static const double least_tolerance = 1e-15;
/* Covers the rounding in the check itself. */
static const double check_margin = 1 - 1e-5;

/* A pass of a float64 tile starts with the power of two by which its values were divided. */
typedef int16_t pass_exponent;

struct encoder {
    const struct lp_codec *codec;
    const struct lp_tile *tile;
    const void *values;
    int exponent; /* of the values; the two squared errors below are in units of 4^exponent */
    double allowed, error;
    uint8_t *payload; /* starts with the number of passes */
    size_t bytes;
};

/* ---- Exact tiles ---- */

size_t lp_exact_tile_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    (void)codec;
    return 1 + count * lp_dtype_info(wide)->size;
}

size_t lp_exact_tile_encode(const struct lp_tile *tile, const void *values, uint8_t *payload)
{
    payload[0] = 0;
    lp_deliver(tile->wide, values, NULL, payload + 1, tile->count);
    return lp_exact_tile_bytes(NULL, tile->wide, tile->count);
}

bool lp_exact_tile_decode(const struct lp_tile *tile, const uint8_t *payload, size_t bytes,
                          const void *addend, void *out)
{
    if (bytes != lp_exact_tile_bytes(NULL, tile->wide, tile->count) || payload[0] != 0)
        return false;
    memcpy(tile->scratch, payload + 1, bytes - 1); /* to align the values */
    lp_deliver(tile->wide, tile->scratch, addend, out, tile->count);
    return true;
}

/* ---- Tiles of passes ---- */

/* On Gaussian values. */
static size_t expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    (void)wide;
    size_t bits = 2;
    while (bits < 64 && codec->tolerance * (double)(1ULL << (bits - 2)) < 1)
        bits++;
    return lp_divide_up(count * bits, 8);
}

static size_t exponent_bytes(const struct lp_tile *tile)
{
    return tile->wide == LPCOLL_FLOAT64 ? sizeof(pass_exponent) : 0;
}

static int exponent_of(const struct encoder *encoder, const void *values)
{
    if (encoder->tile->wide == LPCOLL_FLOAT32)
        return 0;
    double peak = encoder->codec->kernels->max_finite(LPCOLL_FLOAT64, values, encoder->tile->count);
    int exponent = (int)(lp_double_bits(peak) >> 52) - 1023;
    return LP_MAX(-MAX_EXPONENT, LP_MIN(exponent, MAX_EXPONENT));
}

static double squared_norm(const struct encoder *encoder, const void *values)
{
    return encoder->codec->kernels->sum_squares(
        encoder->tile->wide, values, lp_double_power(-encoder->exponent), encoder->tile->count);
}

/* out = addend + the passes that `payload` holds. Returns false if it is malformed. */
static bool decode_passes(const struct lp_codec *codec, const struct lp_tile *tile,
                          const uint8_t *payload, size_t bytes, const void *addend, void *out)
{
    struct lp_workspace *work = tile->scratch;
    int passes = payload[0];
    bool is_direct = passes == 1 || !addend;
    void *sum = is_direct ? out : work->sum;
    const void *so_far = is_direct ? addend : NULL;
    size_t used = 1;
    for (int index = 0; index < passes; index++, so_far = sum) {
        pass_exponent exponent = 0;
        if (bytes - used < exponent_bytes(tile))
            return false;
        memcpy(&exponent, payload + used, exponent_bytes(tile));
        used += exponent_bytes(tile);
        if (exponent < -MAX_EXPONENT || exponent > MAX_EXPONENT)
            return false;
        size_t size = lp_tile_decode_pass(codec, tile, index, lp_double_power(exponent),
                                          payload + used, bytes - used, so_far, sum);
        if (!size)
            return false;
        used += size;
    }
    if (!is_direct)
        lp_deliver(tile->wide, sum, addend, out, tile->count);
    return used == bytes;
}

/* Appends a pass over what the earlier ones left, and measures what a receiver would decode.
 * Returns false if that is of no use. */
static bool add_pass(struct encoder *encoder, const void *remainder)
{
    const struct lp_codec *codec = encoder->codec;
    const struct lp_tile *tile = encoder->tile;
    struct lp_workspace *work = tile->scratch;
    int index = encoder->payload[0]++, exponent = exponent_of(encoder, remainder);
    struct lp_pass pass = lp_tile_pass(codec, tile, index);
    size_t start = encoder->bytes + exponent_bytes(tile);
    double rescale = lp_double_power(LP_MAX(-500, LP_MIN(encoder->exponent - exponent, 500)));
    double goal = 0.97 * encoder->allowed * rescale * rescale;

    for (int attempts = 1;; attempts++) {
        if (tile->wide == LPCOLL_FLOAT64)
            codec->kernels->narrow_scaled(remainder, lp_double_power(-exponent), work->narrow,
                                          tile->count);
        struct lp_adaptive_attempt attempt = lp_adaptive_attempt(
            codec, &pass, tile->wide == LPCOLL_FLOAT64 ? work->narrow : remainder, goal,
            index == 0 ? FIRST_LEAST_WIDTH : 0);
        if (start + attempt.bytes >= lp_exact_tile_bytes(codec, tile->wide, tile->count))
            return false;
        memcpy(encoder->payload + start - exponent_bytes(tile),
               &(pass_exponent){(pass_exponent)exponent}, exponent_bytes(tile));
        memcpy(encoder->payload + start, attempt.payload, attempt.bytes);
        encoder->bytes = start + attempt.bytes;

        decode_passes(codec, tile, encoder->payload, encoder->bytes, NULL, work->sum);
        codec->kernels->subtract(tile->wide, encoder->values, work->sum, work->sum, tile->count);
        encoder->error = squared_norm(encoder, work->sum);
        if (!isfinite(encoder->error))
            return false;
        if (encoder->error <= encoder->allowed || attempt.is_capped || attempts == MAX_ATTEMPTS)
            return true;
        goal *= 0.9 * encoder->allowed / encoder->error;
    }
}

static bool encode_passes(struct encoder *encoder)
{
    const struct lp_tile *tile = encoder->tile;
    struct lp_workspace *work = tile->scratch;
    encoder->exponent = exponent_of(encoder, encoder->values);
    double norm = squared_norm(encoder, encoder->values);
    if (!isfinite(norm) || !(tile->tolerance >= least_tolerance))
        return false;
    encoder->allowed = check_margin * tile->tolerance * tile->tolerance * norm;
    encoder->payload[0] = 0;
    const void *remainder = encoder->values;
    while (encoder->payload[0] < MAX_PASSES && add_pass(encoder, remainder)) {
        if (encoder->error <= encoder->allowed)
            return true;
        lp_deliver(tile->wide, work->sum, NULL, work->remainder, tile->count);
        remainder = work->remainder;
    }
    return false;
}

static size_t encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                     uint8_t *payload, double *squared_error)
{
    struct encoder encoder = {
        .codec = codec, .tile = tile, .values = values, .payload = payload, .bytes = 1};
    if (encode_passes(&encoder)) {
        double unit = lp_double_power(encoder.exponent);
        *squared_error += encoder.error * unit * unit;
        return encoder.bytes;
    }
    return lp_exact_tile_encode(tile, values, payload);
}

static bool decode(const struct lp_codec *codec, const struct lp_tile *tile, const uint8_t *payload,
                   size_t bytes, const void *addend, void *out)
{
    if (bytes == 0 || payload[0] > MAX_PASSES)
        return false;
    if (payload[0] > 0)
        return decode_passes(codec, tile, payload, bytes, addend, out);
    return lp_exact_tile_decode(tile, payload, bytes, addend, out);
}

static const struct lp_tile_coder tile_coder = {.bound = lp_exact_tile_bytes,
                                                .expected_bytes = expected_bytes,
                                                .encode = encode,
                                                .decode = decode};

static const struct lp_option tol_option = {
    .key = "tol",
    .values = "a number above 0 and below 1",
    .field = LP_FIELD(tolerance),
    .kind = LP_OPEN_REAL,
    .most = 1,
};

static lpcoll_result complete(struct lp_codec *codec)
{
    if (codec->bits > 0 || codec->refine)
        return lp_fail_argument("tol= chooses the bits itself, so it excludes bits= and refine=");
    return LPCOLL_SUCCESS;
}

const struct lp_family lp_tolerance_family = {
    .forms = "adaptive:tol=T",
    .name = "adaptive",
    .options = {&lp_bits_option, &tol_option, &lp_rounding_option, &lp_seed_option,
                &lp_refine_option},
    .required = &tol_option,
    .complete = complete,
    .payload_version = 3,
    .tile = &tile_coder,
    .pass = &lp_adaptive_pass,
    .speed = {2.6e9, 9.4e9},
    .measured = {5.7e9, 19e9},
};
