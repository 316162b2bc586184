/* Stored payloads, as docs/payload-format.md specifies them. */
#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/array.h"
#include "codec/checksum.h"

enum { FORMAT_VERSION = 1 };
static const char magic[4] = "LPCQ";

/* Then come the codec's name, the body, and a checksum of all that. */
struct header {
    char magic[4];
    uint16_t version;
    uint8_t dtype;
    uint8_t name_bytes;
    uint64_t count;
    uint64_t body_bytes;
    int32_t shift;
    uint32_t reserved;
};
static_assert(sizeof(struct header) == 32, "the header must have no padding");

typedef uint32_t checksum;
typedef uint32_t tile_size; /* stands before each tile of a coded body */

static size_t payload_bound(const struct lp_array_coder *coder)
{
    size_t bytes = sizeof(struct header) + strlen(coder->codec.name) + sizeof(checksum);
    if (!coder->codec.coded)
        return bytes + coder->bytes;
    size_t whole = coder->values / LP_TILE_VALUES, rest = coder->values % LP_TILE_VALUES;
    bytes += whole * lp_codec_bound(&coder->codec, coder->wide, LP_TILE_VALUES);
    if (rest)
        bytes += lp_codec_bound(&coder->codec, coder->wide, rest);
    return bytes + coder->tiles * sizeof(tile_size);
}

lpcoll_result lpcoll_encode_bound(uint64_t count, lpcoll_dtype dtype, const char *codec,
                                  size_t *bytes)
{
    struct lp_array_coder coder;
    LP_TRY(lp_array_describe(&coder, count, dtype, codec));
    if (!bytes)
        return lp_fail_argument("bytes must not be NULL");
    *bytes = payload_bound(&coder);
    return LPCOLL_SUCCESS;
}

static uint8_t *put(uint8_t *at, const void *data, size_t bytes)
{
    if (bytes)
        memcpy(at, data, bytes);
    return at + bytes;
}

lpcoll_result lpcoll_encode(const void *input, uint64_t count, lpcoll_dtype dtype,
                            const char *codec, void *payload, size_t capacity, size_t *bytes)
{
    struct lp_array_coder coder;
    LP_TRY(lp_array_describe(&coder, count, dtype, codec));
    if ((count && !input) || !payload || !bytes)
        return lp_fail_argument("the input, the payload and bytes must not be NULL");
    if (capacity < payload_bound(&coder))
        return lp_fail_argument("the capacity is %zu bytes, but lpcoll_encode_bound asks for %zu",
                                capacity, payload_bound(&coder));
    if (lp_overlap(input, coder.bytes, payload, capacity))
        return lp_fail_argument("the payload must not overlap the input");

    struct header header = {.version = FORMAT_VERSION,
                            .dtype = (uint8_t)dtype,
                            .name_bytes = (uint8_t)strlen(coder.codec.name),
                            .count = count};
    memcpy(header.magic, magic, sizeof magic);
    uint8_t *start = payload;
    uint8_t *body = put(start + sizeof header, coder.codec.name, header.name_bytes), *end = body;
    if (!coder.codec.coded) {
        end = put(end, input, coder.bytes);
    } else {
        LP_TRY(lp_array_open(&coder, input));
        for (size_t i = 0; i < coder.tiles; i++) {
            size_t size;
            const void *tile = lp_array_encode_tile(&coder, input, i, &size);
            end = put(end, &(tile_size){(tile_size)size}, sizeof(tile_size));
            end = put(end, tile, size);
        }
        lp_array_close(&coder);
    }
    header.body_bytes = (uint64_t)(end - body);
    header.shift = coder.shift;
    put(start, &header, sizeof header);
    end = put(end, &(checksum){lp_crc32(start, (size_t)(end - start))}, sizeof(checksum));
    *bytes = (size_t)(end - start);
    return LPCOLL_SUCCESS;
}

/* A payload whose framing and checksum are right. */
struct contents {
    struct header header;
    struct lp_array_coder coder;
    const uint8_t *body;
};

static lpcoll_result corrupt(const char *reason)
{
    return lp_fail_argument("the payload is corrupt: %s", reason);
}

static tile_size size_at(const uint8_t *at)
{
    tile_size size;
    memcpy(&size, at, sizeof size);
    return size;
}

static bool body_fits_count(const struct contents *contents)
{
    uint64_t left = contents->header.body_bytes;
    if (!contents->coder.codec.coded)
        return left == contents->coder.bytes;
    const uint8_t *at = contents->body;
    for (size_t i = 0; i < contents->coder.tiles; i++) {
        if (left < sizeof(tile_size) || size_at(at) == 0 || size_at(at) > left - sizeof(tile_size))
            return false;
        size_t step = sizeof(tile_size) + size_at(at);
        at += step;
        left -= step;
    }
    return left == 0;
}

static lpcoll_result read_header(const uint8_t *payload, size_t bytes, struct header *header)
{
    if (!payload || memcmp(payload, magic, LP_MIN(bytes, sizeof magic)) != 0)
        return lp_fail_argument("this is not a payload from lpcoll's encode: those start with %.4s",
                                magic);
    if (bytes < sizeof *header + sizeof(checksum))
        return lp_fail_argument("the payload is truncated: %zu bytes do not hold a header", bytes);
    memcpy(header, payload, sizeof *header);
    if (header->version != FORMAT_VERSION)
        return lp_fail_argument("the payload has format version %d, but this lpcoll reads version "
                                "%d; it is corrupt, or needs a newer lpcoll",
                                header->version, FORMAT_VERSION);
    size_t between = bytes - sizeof *header - sizeof(checksum);
    if (between < header->name_bytes || between - header->name_bytes != header->body_bytes)
        return lp_fail_argument("the payload is truncated or corrupt: its header does not match "
                                "its %zu bytes",
                                bytes);
    checksum stored;
    memcpy(&stored, payload + bytes - sizeof stored, sizeof stored);
    if (stored != lp_crc32(payload, bytes - sizeof stored))
        return corrupt("its checksum does not match");
    return LPCOLL_SUCCESS;
}

static lpcoll_result read_contents(const uint8_t *payload, size_t bytes, struct contents *contents)
{
    struct header *header = &contents->header;
    LP_TRY(read_header(payload, bytes, header));
    char name[UINT8_MAX + 1] = "";
    memcpy(name, payload + sizeof *header, header->name_bytes);
    if (lp_array_describe(&contents->coder, header->count, header->dtype, name) != LPCOLL_SUCCESS)
        return lp_fail_argument("the payload cannot be decoded: %s", lpcoll_last_error());
    contents->coder.shift = header->shift;
    contents->body = payload + sizeof *header + header->name_bytes;
    if (header->reserved)
        return corrupt("a reserved field is not zero");
    if (!body_fits_count(contents))
        return corrupt("its body does not match its count");
    return LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_payload_info(const void *payload, size_t bytes, uint64_t *count,
                                  lpcoll_dtype *dtype)
{
    struct contents contents = {0};
    LP_TRY(read_contents(payload, bytes, &contents));
    if (count)
        *count = contents.header.count;
    if (dtype)
        *dtype = contents.header.dtype;
    return LPCOLL_SUCCESS;
}

static lpcoll_result decode_tiles(struct contents *contents, void *output)
{
    struct lp_array_coder *coder = &contents->coder;
    LP_TRY(lp_array_open(coder, NULL));
    const uint8_t *at = contents->body;
    bool valid = true;
    for (size_t i = 0; valid && i < coder->tiles; i++) {
        valid = lp_array_decode_tile(coder, at + sizeof(tile_size), size_at(at), i, output);
        at += sizeof(tile_size) + size_at(at);
    }
    lp_array_close(coder);
    return valid ? LPCOLL_SUCCESS : corrupt("a tile is malformed");
}

lpcoll_result lpcoll_decode(const void *payload, size_t bytes, void *output, uint64_t count,
                            lpcoll_dtype dtype)
{
    struct contents contents = {0};
    LP_TRY(read_contents(payload, bytes, &contents));
    const struct lp_array_coder *coder = &contents.coder;
    if (count != contents.header.count || dtype != contents.header.dtype)
        return lp_fail_argument("the payload holds %" PRIu64 " elements of %s, but the output has "
                                "%" PRIu64 " of %s",
                                contents.header.count, coder->dtype->name, count,
                                lp_dtype_info(dtype) ? lp_dtype_info(dtype)->name
                                                     : "no known type");
    if (count == 0)
        return LPCOLL_SUCCESS;
    if (!output || lp_overlap(output, coder->bytes, payload, bytes))
        return lp_fail_argument("the output must not be NULL, nor overlap the payload");
    if (coder->codec.coded)
        return decode_tiles(&contents, output);
    memcpy(output, contents.body, coder->bytes);
    return LPCOLL_SUCCESS;
}
