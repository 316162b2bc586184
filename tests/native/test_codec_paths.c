/* Every vector path gives the scalar reference's bytes and values, and no decoder reads or writes
 * out of bounds. Buffers end at a guard page, so that one byte too far is a crash. */
#include <float.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/util.h"
#include "check.h"
#include "codec/arith.h"
#include "codec/family.h"
#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"

enum { REGION_BYTES = LP_CODEC_SCRATCH_BYTES };
enum { VALUES, ADDEND, PAYLOAD, OUT, SCRATCH, REGIONS };
enum pattern { BELL, HEAVY_TAILS, MIXED_BLOCKS, ANY_FINITE, EDGES, PATTERNS };

static uint8_t *region_ends[REGIONS];
static const struct lp_vector_path *paths;
static size_t path_count;

static void map_regions(void)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (int i = 0; i < REGIONS; i++) {
        uint8_t *start = mmap(NULL, REGION_BYTES + page, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(start != MAP_FAILED, "mmap");
        region_ends[i] = start + REGION_BYTES;
        CHECK(mprotect(region_ends[i], page, PROT_NONE) == 0, "mprotect");
    }
}

static void *guarded(int region, size_t bytes)
{
    return region_ends[region] - bytes;
}

static uint64_t next_random(void)
{
    static uint64_t counter;
    return lp_hash(7, counter++);
}

static double sample(enum pattern pattern, size_t i)
{
    static const float edges[] = {0,        -0.0F,       1,        -1.5F,     448,
                                  464,      65504,       FLT_MAX,  FLT_MIN,   1e-45F,
                                  -FLT_MAX, FLT_MAX / 2, INFINITY, -INFINITY, NAN};
    uint64_t random = next_random(), of_block = lp_hash(3, i / 32);
    double bell = ((int16_t)random + (int16_t)(random >> 16) + 0.3) / 3e4;
    switch (pattern) {
    case HEAVY_TAILS:
        return bell * lp_double_power((int)(random >> 60)) * (random >> 40 & 1);
    case MIXED_BLOCKS:
        return of_block % 5 ? bell * lp_double_power((int)(of_block % 271) - 146) : 0;
    case ANY_FINITE:
        return lp_float_from((uint32_t)(random % LP_FLOAT_INF)) * (random >> 63 ? -1 : 1);
    case EDGES:
        return edges[random % (1 + of_block % LP_LENGTH(edges))];
    default:
        return bell;
    }
}

static void *fill(int region, lpcoll_dtype wide, enum pattern pattern, size_t count)
{
    void *values = guarded(region, count * lp_dtype_info(wide)->size);
    for (size_t i = 0; i < count; i++) {
        if (wide == LPCOLL_FLOAT32)
            ((float *)values)[i] = (float)sample(pattern, i);
        else
            ((double *)values)[i] = sample(pattern, i);
    }
    return values;
}

/* One path's results for one tile. */
struct outcome {
    size_t bytes;
    double squared_error;
    uint8_t payload[LP_TILE_MAX_BYTES];
    double decoded[LP_TILE_VALUES];
};

static bool decode_guarded(const struct lp_codec *codec, const struct lp_tile *tile,
                           const uint8_t *payload, size_t bytes, const void *addend, void *out)
{
    memcpy(guarded(PAYLOAD, bytes), payload, bytes);
    return lp_codec_decode(codec, tile, guarded(PAYLOAD, bytes), bytes, addend, out);
}

static void run(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                const void *addend, struct outcome *outcome)
{
    static double expected_sum[LP_TILE_VALUES];
    size_t bound = lp_codec_bound(codec, tile->wide, tile->count);
    size_t value_bytes = tile->count * lp_dtype_info(tile->wide)->size;
    uint8_t *payload = guarded(PAYLOAD, bound), *out = guarded(OUT, value_bytes);
    memset(payload, (int)(next_random() & 0xff), bound); /* so that unwritten bytes differ */
    outcome->squared_error = 0;
    outcome->bytes = lp_codec_encode(codec, tile, values, payload, &outcome->squared_error);
    CHECK(outcome->bytes <= bound, "%s: %zu bytes for %zu", codec->name, outcome->bytes,
          tile->count);
    memcpy(outcome->payload, payload, outcome->bytes);

    CHECK(decode_guarded(codec, tile, outcome->payload, outcome->bytes, NULL, out), "%s",
          codec->name);
    memcpy(outcome->decoded, out, value_bytes);
    lp_combine(tile->wide, LPCOLL_SUM, addend, out, expected_sum, tile->count);
    memcpy(out, addend, value_bytes);
    CHECK(decode_guarded(codec, tile, outcome->payload, outcome->bytes, out, out), "%s",
          codec->name);
    CHECK(memcmp(out, expected_sum, value_bytes) == 0, "%s: the fused sum differs", codec->name);
}

/* A damaged payload may decode to anything, but a wrong size must be noticed. */
static void check_damage(const struct lp_codec *codec, const struct lp_tile *tile,
                         struct outcome *outcome)
{
    void *out = guarded(OUT, tile->count * lp_dtype_info(tile->wide)->size);
    size_t sizes[] = {0, next_random() % outcome->bytes, outcome->bytes - 1, outcome->bytes + 1};
    for (size_t i = 0; i < LP_LENGTH(sizes); i++)
        CHECK(!decode_guarded(codec, tile, outcome->payload, sizes[i], NULL, out),
              "%s took %zu bytes for %zu", codec->name, sizes[i], outcome->bytes);
    for (int i = 0; i < 4; i++) {
        size_t reach = i % 2 ? outcome->bytes : LP_MIN(outcome->bytes, (size_t)12);
        outcome->payload[next_random() % reach] = (uint8_t)next_random();
        decode_guarded(codec, tile, outcome->payload, outcome->bytes, NULL, out);
    }
}

static void check_error_estimate(const struct lp_codec *codec, const struct lp_tile *tile,
                                 const void *values, const struct outcome *outcome)
{
    static double errors[LP_TILE_VALUES];
    lp_scalar_kernels.subtract(tile->wide, values, outcome->decoded, errors, tile->count);
    double truth = lp_sum_squares(tile->wide, errors, tile->count);
    double rounding = 1e-13 * lp_sum_squares(tile->wide, values, tile->count);
    CHECK(fabs(outcome->squared_error - truth) <= 0.25 * truth + rounding,
          "%s reports a squared error of %g for %g", codec->name, outcome->squared_error, truth);
}

static void check_tile(struct lp_codec codec, lpcoll_dtype wide, enum pattern pattern, size_t count)
{
    static struct outcome reference, outcome;
    const void *values = fill(VALUES, wide, pattern, count);
    void *addend = fill(ADDEND, wide, pattern, count);
    if (codec.family->sparsifies) /* which adds no +0 to a -0 */
        lp_combine(wide, LPCOLL_SUM, addend, (const double[LP_TILE_VALUES]){0}, addend, count);
    struct lp_tile tile = {.count = count,
                           .wide = wide,
                           .key = next_random(),
                           .tolerance = codec.tolerance,
                           .scratch = guarded(SCRATCH, LP_CODEC_SCRATCH_BYTES)};
    codec.bias = next_random() % (LP_BIAS_KEPT + 1);
    codec.log2_terms = next_random() % 11;
    if (codec.rounding == LP_STOCHASTIC && codec.width && next_random() % 2)
        codec.rounding = LP_STOCHASTIC_BY_VALUE;
    if (codec.prepass)
        tile.shift = codec.prepass->decide(&codec, codec.prepass->measure(wide, values, count), 1);
    for (size_t i = 0; i < path_count; i++) {
        codec.kernels = paths[i].kernels;
        run(&codec, &tile, values, addend, &outcome);
        if (i == 0)
            reference = outcome;
        CHECK(outcome.bytes == reference.bytes &&
                  memcmp(outcome.payload, reference.payload, outcome.bytes) == 0,
              "%s on %s: other bytes for %zu of pattern %d", codec.name, paths[i].name, count,
              pattern);
        CHECK(memcmp(outcome.decoded, reference.decoded, count * lp_dtype_info(wide)->size) == 0,
              "%s on %s: other values for %zu of pattern %d", codec.name, paths[i].name, count,
              pattern);
        CHECK(isfinite(outcome.squared_error), "%s on %s: pattern %d", codec.name, paths[i].name,
              pattern);
        bool padding_counts = count >= 64 && count % 32 != 0;
        if (pattern <= MIXED_BLOCKS && !padding_counts && codec.scaling != LP_SCALE_NONE)
            check_error_estimate(&codec, &tile, values, &outcome);
        check_damage(&codec, &tile, &outcome);
    }
}

static void check_codec(const char *name, bool at_every_count)
{
    static const size_t counts[] = {1, 16, 31, 257, 1024, 1111, LP_TILE_VALUES - 1, LP_TILE_VALUES};
    static const char *const roundings[] = {"nearest", "stochastic", "dither"};
    struct lp_codec codec;
    CHECK_OK(lp_codec_parse(name, &codec));
    bool has_roundings = !codec.family->sparsifies;
    for (size_t r = 0; r < (has_roundings ? LP_LENGTH(roundings) : 1); r++) {
        char text[LP_CODEC_NAME_BYTES];
        snprintf(text, sizeof text, "%s:rounding=%s:seed=5", name, roundings[r]);
        CHECK_OK(lp_codec_parse(has_roundings ? text : name, &codec));
        for (enum pattern pattern = BELL; pattern < PATTERNS; pattern++) {
            check_tile(codec, LPCOLL_FLOAT64, pattern, 1 + next_random() % 600);
            check_tile(codec, LPCOLL_FLOAT32, pattern, 1 + next_random() % 600);
            for (size_t i = 0; at_every_count && i < LP_LENGTH(counts); i++)
                check_tile(codec, LPCOLL_FLOAT32, pattern, counts[i]);
        }
    }
}

static void check_codecs(void)
{
    static const char *const names[] = {"bf16",
                                        "fp16",
                                        "int8",
                                        "int4",
                                        "e4m3",
                                        "e5m2",
                                        "mxfp8",
                                        "mxfp4",
                                        "nvfp4",
                                        "int5:block=16",
                                        "int8:block=16384",
                                        "e4m3:scale=none",
                                        "e4m3:scale=aps",
                                        "e3m0:scale=aps",
                                        "e8m7:scale=none",
                                        "e8m23:scale=aps",
                                        "int4:refine=2",
                                        "nvfp4:refine=1",
                                        "topk",
                                        "topk:density=1e-9:bits=1:block=16384",
                                        "topk:density=0.06:bits=16:block=16384",
                                        "topk:density=0.3:bits=5:block=16",
                                        "topk:density=1:bits=32",
                                        "adaptive:bits=2",
                                        "adaptive:bits=3",
                                        "adaptive:bits=4.5",
                                        "adaptive:bits=8",
                                        "adaptive:bits=12",
                                        "adaptive:bits=6:refine=1",
                                        "adaptive:atol=0.3",
                                        "adaptive:atol=1e-6",
                                        "adaptive:atol=1e-12",
                                        "adaptive:atol=1e36",
                                        "adaptive:tol=0.3",
                                        "adaptive:tol=1e-3",
                                        "adaptive:tol=1e-6",
                                        "adaptive:tol=1e-10"};
    for (size_t i = 0; i < LP_LENGTH(names); i++)
        check_codec(names[i], true);
    char name[32];
    for (int width = 2; width <= 16; width++) {
        snprintf(name, sizeof name, "int%d", width);
        check_codec(name, false);
    }
    for (int exponent = 2; exponent <= 8; exponent++) {
        for (int mantissa = 0; mantissa <= 23; mantissa++) {
            snprintf(name, sizeof name, "e%dm%d", exponent, mantissa);
            check_codec(name, false);
        }
    }
}

/* Sizes must never fall as the count grows, and bits= must hold from 256 values up. */
static void check_adaptive_sizes(void)
{
    for (int tenths = 20; tenths <= 120; tenths += 5) {
        char text[32];
        snprintf(text, sizeof text, "adaptive:bits=%d.%d", tenths / 10, tenths % 10);
        struct lp_codec codec;
        CHECK_OK(lp_codec_parse(text, &codec));
        for (size_t count = 2; count <= LP_TILE_VALUES; count++) {
            size_t bound = lp_codec_bound(&codec, LPCOLL_FLOAT32, count);
            CHECK(bound >= lp_codec_bound(&codec, LPCOLL_FLOAT32, count - 1), "%s: %zu", text,
                  count);
            CHECK(count < 256 || 80 * bound <= tenths * count, "%s: %zu", text, count);
            if (count < 400 && count % 32 == 1)
                check_tile(codec, LPCOLL_FLOAT32, MIXED_BLOCKS, count);
        }
    }
}

int main(void)
{
    map_regions();
    paths = lp_vector_paths(&path_count);
    for (size_t i = 0; i < path_count; i++)
        printf("checking %s\n", paths[i].name);
    check_codecs();
    check_adaptive_sizes();
    return EXIT_SUCCESS;
}
