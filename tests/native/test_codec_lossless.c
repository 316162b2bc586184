/* Tiles of `lossless` on every vector path. Each array lies in an allocation of exactly its size,
 * so that under AddressSanitizer one byte too far is an error. */
#include "check.h"
#include "codec/arith.h"
#include "codec/family.h"
#include "codec/fingerprint.h"
#include "codec/kernels/kernels.h"
#include "lossless_cases.h"

static const struct lp_vector_path *paths;
static size_t path_count;
static struct lp_codec codec;
static _Alignas(64) uint8_t scratch[LP_CODEC_SCRATCH_BYTES];
static char label[128];

static uint8_t *copy_of(const void *data, size_t bytes)
{
    uint8_t *copy = malloc(LP_MAX(bytes, (size_t)1));
    CHECK(copy, "malloc");
    return data ? memcpy(copy, data, bytes) : memset(copy, 0xa5, bytes);
}

static size_t array_bytes(const struct lp_tile *tile)
{
    return tile->count * lp_dtype_info(tile->wide)->size;
}

/* Decodes over a copy of `base`, in place. A refusal must be check's too, and write nothing. */
static uint8_t *decoded(struct lp_tile tile, const uint8_t *base, const uint8_t *payload,
                        size_t bytes)
{
    uint8_t *out = copy_of(base, array_bytes(&tile)), *exact_fit = copy_of(payload, bytes);
    tile.base = tile.base ? out : NULL;
    bool valid = codec.family->tile->check(&codec, &tile, tile.base, exact_fit, bytes);
    CHECK(lp_codec_decode(&codec, &tile, exact_fit, bytes, NULL, out) == valid, "%s", label);
    free(exact_fit);
    if (valid)
        return out;
    CHECK(memcmp(out, base, array_bytes(&tile)) == 0, "%s: a refused tile has written", label);
    free(out);
    return NULL;
}

static void check_damage(const struct lp_tile *tile, const uint8_t *base, uint8_t *payload,
                         size_t bytes)
{
    for (size_t at = 0; at < bytes; at += at < 12 ? 1 : 1 + bytes / 8) {
        CHECK(!decoded(*tile, base, payload, at), "%s: cut at %zu", label, at);
        uint8_t flip = (uint8_t)(1 << lp_hash(bytes, at) % 8);
        payload[at] ^= flip;
        free(decoded(*tile, base, payload, bytes));
        payload[at] ^= flip;
    }
}

static size_t encode(const struct lp_tile *tile, const void *values, uint8_t **payload)
{
    size_t bound = lp_codec_bound(&codec, tile->wide, tile->count);
    double squared_error = 0;
    *payload = copy_of(NULL, bound + 8);
    size_t bytes = lp_codec_encode(&codec, tile, values, *payload, &squared_error);
    CHECK(bytes <= bound && squared_error == 0, "%s", label);
    CHECK(memcmp(*payload + bound, "\xa5\xa5\xa5\xa5\xa5\xa5\xa5\xa5", 8) == 0, "%s", label);
    return bytes;
}

static void check_case(lpcoll_dtype dtype, size_t count, enum values kind, enum changes changes)
{
    struct lp_tile tile = {.count = count, .wide = dtype, .dtype = dtype, .scratch = scratch};
    size_t size = array_bytes(&tile);
    uint8_t *values = copy_of(NULL, size), *base = copy_of(NULL, size), *first, *payload;
    fill_case(kind, changes, size / count, count, values, base);
    snprintf(label, sizeof label, "%zu of %s, values %d, changes %d", count,
             lp_dtype_info(dtype)->name, kind, changes);

    /* As values that are only moved, and with no base. */
    struct lp_tile moved = tile;
    moved.wide = lp_plain_bits(size / count);
    size_t alone = encode(&moved, values, &payload);
    free(payload);
    tile.base = changes == NO_BASE ? NULL : base;
    size_t bytes = encode(&tile, values, &first);
    CHECK(tile.base ? bytes <= alone : bytes == alone, "%s: %zu, %zu", label, bytes, alone);

    for (size_t i = 0; i < path_count; i++) {
        codec.kernels = paths[i].kernels;
        CHECK(encode(&tile, values, &payload) == bytes && memcmp(payload, first, bytes) == 0,
              "%s: %s has other bytes", label, paths[i].name);
        uint8_t *out = decoded(tile, base, payload, bytes);
        CHECK(out && memcmp(out, values, size) == 0, "%s on %s", label, paths[i].name);
        memset(out, 0xa5, size);
        CHECK(lp_codec_decode(&codec, &tile, payload, bytes, NULL, out) &&
                  memcmp(out, values, size) == 0,
              "%s on %s, beside the base", label, paths[i].name);
        free(out);
        free(payload);
    }
    if (count < 1000)
        check_damage(&tile, base, first, bytes);
    free(first);
    free(base);
    free(values);
}

static void check_addend(void)
{
    enum { COUNT = 700 };
    int32_t values[COUNT], sums[COUNT];
    for (int i = 0; i < COUNT; i++) {
        values[i] = i % 9 - 4;
        sums[i] = i;
    }
    struct lp_tile tile = {.count = COUNT, .wide = LPCOLL_INT32, .scratch = scratch};
    uint8_t *payload;
    size_t bytes = encode(&tile, values, &payload);
    CHECK(lp_codec_decode(&codec, &tile, payload, bytes, sums, sums), "an addend");
    for (int i = 0; i < COUNT; i++)
        CHECK(sums[i] == i + values[i], "sum %d", i);
    free(payload);
}

static void check_fingerprints(void)
{
    enum { BYTES = 2 * LP_FINGERPRINT_CHUNK + 77 };
    static uint8_t data[BYTES];
    for (size_t i = 0; i < BYTES; i++)
        data[i] = (uint8_t)lp_hash(5, i);
    uint64_t first = lp_fingerprint(data, LP_FINGERPRINT_CHUNK);
    uint64_t rest = lp_fingerprint_part(data + LP_FINGERPRINT_CHUNK, BYTES - LP_FINGERPRINT_CHUNK,
                                        LP_FINGERPRINT_CHUNK);
    CHECK(first + rest == lp_fingerprint(data, BYTES), "the parts do not add up");
    for (size_t bytes = 1; bytes <= LP_FINGERPRINT_CHUNK; bytes += bytes < 300 ? 1 : 4021)
        for (size_t i = 1; i < path_count; i++)
            CHECK(paths[i].kernels->fingerprint(data + 1, bytes, 7) ==
                      paths[0].kernels->fingerprint(data + 1, bytes, 7),
                  "%zu bytes on %s", bytes, paths[i].name);
}

int main(void)
{
    static const size_t counts[] = {1, 9, 64, 259, 1543, LP_TILE_VALUES};
    paths = lp_vector_paths(&path_count);
    CHECK_OK(lp_codec_parse("lossless", &codec));
    for (size_t i = 0; i < LP_LENGTH(case_dtypes); i++)
        for (size_t j = 0; j < LP_LENGTH(counts); j++)
            for (enum values values = RANDOM; values < VALUE_CASES; values++)
                for (enum changes changes = NO_BASE; changes < CHANGE_CASES; changes++)
                    check_case(case_dtypes[i], counts[j], values, changes);
    check_addend();
    check_fingerprints();
    return EXIT_SUCCESS;
}
