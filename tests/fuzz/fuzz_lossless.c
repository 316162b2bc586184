/* Tiles of `lossless`, which have no checksum on the wire. After a few bytes that describe a tile,
 * the input is decoded or refused. Then it is encoded as values, and must come back. */
#include "base/dtype.h"
#include "base/util.h"
#include "codec/family.h"
#include "fuzz.h"

struct description {
    uint8_t dtype, has_base;
    uint16_t count;
};

static struct lp_codec codec;
static _Alignas(64) uint8_t scratch[LP_CODEC_SCRATCH_BYTES];

static void decode(struct lp_tile tile, bool has_base, const uint8_t *data, size_t size)
{
    size_t bytes = tile.count * lp_dtype_info(tile.wide)->size;
    uint8_t *payload = copy_of(data, size, 0), *out = copy_of("", 0, bytes);
    tile.base = has_base ? out : NULL;
    bool valid = codec.family->tile->check(&codec, &tile, has_base, payload, size);
    CHECK(lp_codec_decode(&codec, &tile, payload, size, NULL, out) == valid, "check disagrees");
    CHECK(valid || (out[0] == 0 && memcmp(out, out + 1, bytes - 1) == 0), "a refusal has written");
    free(out);
    free(payload);
}

/* The first half is the base, and the second what is XORed with it to give the values. */
static void go_round(struct lp_tile tile, bool has_base, const uint8_t *data, size_t size)
{
    size_t value_size = lp_dtype_info(tile.wide)->size;
    tile.count = LP_MIN(size / 2 / value_size, (size_t)LP_TILE_VALUES);
    size_t bytes = tile.count * value_size;
    if (bytes == 0)
        return;
    uint8_t *base = copy_of(data, bytes, 0), *values = copy_of(data, bytes, 0);
    for (size_t i = 0; i < bytes; i++)
        values[i] ^= data[bytes + i];
    tile.base = has_base ? base : NULL;
    uint8_t *payload = copy_of("", 0, lp_codec_bound(&codec, tile.wide, tile.count));
    size_t coded = lp_codec_encode(&codec, &tile, values, payload, &(double){0});
    CHECK(lp_codec_decode(&codec, &tile, payload, coded, NULL, base), "its own tile is refused");
    CHECK(memcmp(base, values, bytes) == 0, "the values have changed");
    /* It is also the best start for finding a tile that is nearly valid. */
    payload[data[size - 1] % coded] ^= data[size - 2];
    decode(tile, has_base, payload, coded);
    free(payload);
    free(values);
    free(base);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct description given;
    if (size < sizeof given)
        return 0;
    memcpy(&given, data, sizeof given);
    if (!codec.family)
        CHECK_OK(lp_codec_parse("lossless", &codec));
    lpcoll_dtype dtype = given.dtype % LP_DTYPE_COUNT;
    struct lp_tile tile = {.count = 1 + given.count % LP_TILE_VALUES,
                           .wide = lp_dtype_info(dtype)->value,
                           .dtype = dtype,
                           .scratch = scratch};
    decode(tile, given.has_base % 2, data + sizeof given, size - sizeof given);
    go_round(tile, given.has_base % 2, data + sizeof given, size - sizeof given);
    return 0;
}
