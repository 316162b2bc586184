/* Stored payloads, as docs/payload-format.md specifies them. */
#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/array.h"
#include "codec/checksum.h"
#include "codec/family.h"

/* A payload has the lowest version that can hold it, so that earlier releases read most. */
enum { FIRST_VERSION = 1, TAGGED_VERSION = 2, DEALT_VERSION = 3, LATEST_VERSION = DEALT_VERSION };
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

/* Stands before each tile of a coded body. */
struct tile_header {
    uint32_t bytes : 24;
    uint32_t format : 8;
};
static_assert(sizeof(struct tile_header) == 4, "a tile's header is one word");

enum tile_format {
    TILE_CODED,
    TILE_PLAIN, /* what the coded tile decodes to, in the array's type; from TAGGED_VERSION on */
};

static size_t largest_coded_tile(const struct lp_array_coder *coder, size_t index)
{
    return lp_array_tile_bytes(coder, index) + LP_TILE_ALLOWANCE;
}

static size_t tile_bound(const struct lp_array_coder *coder, size_t index)
{
    size_t coded = lp_codec_bound(&coder->codec, coder->wide, lp_array_tile_values(coder, index));
    return sizeof(struct tile_header) + LP_MIN(coded, largest_coded_tile(coder, index));
}

static size_t payload_bound(const struct lp_array_coder *coder)
{
    size_t framing = sizeof(struct header) + strlen(coder->codec.name) + sizeof(checksum);
    if (!coder->codec.coded || coder->tiles == 0)
        return framing + coder->bytes;
    size_t last = coder->tiles - 1;
    return framing + last * tile_bound(coder, 0) + tile_bound(coder, last);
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

/* Returns the end of what it writes, and raises the version if the tile needs it. */
static uint8_t *put_tile(uint8_t *at, struct lp_array_coder *coder, const void *input, size_t index,
                         uint16_t *version)
{
    size_t bytes;
    const void *data = lp_array_encode_tile(coder, input, index, &bytes);
    enum tile_format format = TILE_CODED;
    if (bytes > largest_coded_tile(coder, index)) {
        /* Not the input, which would be closer: decoding must give what quantizing does. */
        data = lp_array_decoded_tile(coder, bytes, index);
        bytes = lp_array_tile_bytes(coder, index);
        format = TILE_PLAIN;
        *version = LP_MAX(*version, TAGGED_VERSION);
    }
    struct tile_header header = {.bytes = bytes, .format = format};
    return put(put(at, &header, sizeof header), data, bytes);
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

    struct header header = {.version = LP_MAX(coder.codec.family->payload_version, FIRST_VERSION),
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
        for (size_t i = 0; i < coder.tiles; i++)
            end = put_tile(end, &coder, input, i, &header.version);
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

static struct tile_header tile_header_at(const uint8_t *at)
{
    struct tile_header header;
    memcpy(&header, at, sizeof header);
    return header;
}

static bool is_possible(const struct contents *contents, struct tile_header tile, size_t index)
{
    if (tile.format == TILE_CODED)
        return tile.bytes > 0;
    return tile.format == TILE_PLAIN && contents->header.version >= TAGGED_VERSION &&
           tile.bytes == lp_array_tile_bytes(&contents->coder, index);
}

static bool body_fits_count(const struct contents *contents)
{
    uint64_t left = contents->header.body_bytes;
    if (!contents->coder.codec.coded)
        return left == contents->coder.bytes;
    const uint8_t *at = contents->body;
    for (size_t i = 0; i < contents->coder.tiles; i++) {
        if (left < sizeof(struct tile_header))
            return false;
        struct tile_header tile = tile_header_at(at);
        size_t step = sizeof tile + tile.bytes;
        if (!is_possible(contents, tile, i) || step > left)
            return false;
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
    if (header->version < FIRST_VERSION || header->version > LATEST_VERSION)
        return lp_fail_argument("the payload has format version %d, but this lpcoll reads versions "
                                "up to %d; it is corrupt, or needs a newer lpcoll",
                                header->version, LATEST_VERSION);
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
    contents->coder.codec.deals &= header->version >= DEALT_VERSION;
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
        struct tile_header tile = tile_header_at(at);
        at += sizeof tile;
        if (tile.format == TILE_PLAIN)
            lp_dealing_scatter(lp_array_dealing(coder, i), lp_array_tile_values(coder, i),
                               coder->dtype->value, at, coder->dtype->value, output);
        else
            valid = lp_array_decode_tile(coder, at, tile.bytes, i, output);
        at += tile.bytes;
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
