/* lossless: exact's bits in fewer bytes. */
#include <string.h>

#include "base/dtype.h"
#include "codec/family.h"

enum { PLAIN, ZEROS, CHANGES };

static size_t bound(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    (void)codec;
    return 1 + count * lp_dtype_info(wide)->size;
}

static size_t encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                     uint8_t *payload, double *squared_error)
{
    (void)squared_error;
    size_t size = lp_dtype_info(tile->wide)->size, most = bound(codec, tile->wide, tile->count);
    size_t bytes = 1;
    payload[0] = tile->base ? CHANGES : ZEROS;
    for (uint16_t i = 0; i < tile->count; i++) {
        const char *value = (const char *)values + i * size;
        if (!memcmp(value, tile->base ? (const char *)tile->base + i * size : (char[8]){0}, size))
            continue;
        if (bytes + 2 + size >= most) {
            payload[0] = PLAIN;
            memcpy(payload + 1, values, most - 1);
            return most;
        }
        memcpy(payload + bytes, &i, 2);
        memcpy(payload + bytes + 2, value, size);
        bytes += 2 + size;
    }
    return bytes;
}

static bool check(const struct lp_codec *codec, const struct lp_tile *tile, const uint8_t *payload,
                  size_t bytes)
{
    size_t step = 2 + lp_dtype_info(tile->wide)->size;
    if (bytes == 0 || payload[0] > (tile->base ? CHANGES : ZEROS))
        return false;
    if (payload[0] == PLAIN)
        return bytes == bound(codec, tile->wide, tile->count);
    for (size_t at = 1; at < bytes; at += step)
        if (at + step > bytes || (size_t)(payload[at] | payload[at + 1] << 8) >= tile->count)
            return false;
    return true;
}

static bool decode(const struct lp_codec *codec, const struct lp_tile *tile, const uint8_t *payload,
                   size_t bytes, const void *addend, void *out)
{
    if (!check(codec, tile, payload, bytes))
        return false;
    size_t size = lp_dtype_info(tile->wide)->size;
    char *values = addend ? tile->scratch : out;
    if (payload[0] == PLAIN)
        memcpy(values, payload + 1, bytes - 1);
    else if (payload[0] == ZEROS)
        memset(values, 0, tile->count * size);
    else if (values != tile->base)
        memcpy(values, tile->base, tile->count * size);
    for (size_t at = 1; payload[0] != PLAIN && at < bytes; at += 2 + size)
        memcpy(values + size * (payload[at] | payload[at + 1] << 8), payload + at + 2, size);
    if (addend)
        lp_deliver(tile->wide, values, addend, out, tile->count);
    return true;
}

/* Of floats, the exponents shrink by about 5 bits. */
static size_t expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    return bound(codec, wide, count) - (lp_dtype_info(wide)->size > 1 ? 5 * count / 8 : 0);
}

const struct lp_family lp_lossless_family = {
    .forms = "lossless",
    .name = "lossless",
    .lossless = true,
    .any_dtype = true,
    .any_op = true,
    .takes_base = true,
    .payload_version = 4,
    .tile = &(const struct lp_tile_coder){bound, expected_bytes, encode, decode, check},
    .speed = {5e9, 5e9},
};
