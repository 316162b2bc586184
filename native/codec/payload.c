/* Stored payloads, as docs/payload-format.md specifies them. */
#include "codec/payload.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/array.h"
#include "codec/checksum.h"
#include "codec/family.h"
#include "codec/fingerprint.h"
#include "codec/varint.h"

/* A payload has the lowest version that can hold it, so that earlier releases read most. */
enum {
    FIRST_VERSION = 1,
    TAGGED_VERSION = 2,
    DEALT_VERSION = 3,
    LOSSLESS_VERSION = 4,
    SPARSE_VERSION = 5,
    LATEST_VERSION = SPARSE_VERSION,
};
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
    uint32_t has_base; /* 1 if the body starts with the base's fingerprint; else 0 */
};
static_assert(sizeof(struct header) == 32, "the header must have no padding");

typedef uint32_t checksum;
typedef uint64_t fingerprint;

/* Stands before each tile of a coded body. In LOSSLESS_VERSION, a varint of its bytes does. */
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
    if (coder->codec.family->takes_base)
        framing += sizeof(fingerprint);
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
    if (*version == LOSSLESS_VERSION)
        return put(lp_varint_put(at, bytes), data, bytes);
    struct tile_header header = {.bytes = bytes, .format = format};
    return put(put(at, &header, sizeof header), data, bytes);
}

static uint8_t *put_tiles(uint8_t *body, struct lp_array_coder *coder, const void *input,
                          uint16_t *version)
{
    fingerprint of_base = 0;
    uint8_t *end = coder->base ? body + sizeof of_base : body;
    for (size_t i = 0; i < coder->tiles; i++) {
        size_t offset = lp_array_tile_offset(coder, i);
        if (coder->base) /* tile by tile, so that memory is read once */
            of_base += lp_fingerprint_part((const char *)coder->base + offset,
                                           lp_array_tile_bytes(coder, i), offset);
        end = put_tile(end, coder, input, i, version);
    }
    if (coder->base)
        put(body, &of_base, sizeof of_base);
    return end;
}

static lpcoll_result refuse_base(const struct lp_array_coder *coder)
{
    return lp_fail_argument("a base needs the codec 'lossless', not '%s'", coder->codec.name);
}

lpcoll_result lpcoll_encode_ex(const void *input, const void *base, uint64_t count,
                               lpcoll_dtype dtype, const char *codec, void *payload,
                               size_t capacity, size_t *bytes)
{
    struct lp_array_coder coder;
    LP_TRY(lp_array_describe(&coder, count, dtype, codec));
    if (base && !coder.codec.family->takes_base)
        return refuse_base(&coder);
    coder.base = count ? base : NULL;
    if ((count && !input) || !payload || !bytes)
        return lp_fail_argument("the input, the payload and bytes must not be NULL");
    if (capacity < payload_bound(&coder))
        return lp_fail_argument("the capacity is %zu bytes, but lpcoll_encode_bound asks for %zu",
                                capacity, payload_bound(&coder));
    if (lp_overlap(input, coder.bytes, payload, capacity) ||
        (base && lp_overlap(base, coder.bytes, payload, capacity)))
        return lp_fail_argument("the payload must not overlap the input, nor the base");

    struct header header = {.version = LP_MAX(coder.codec.family->payload_version, FIRST_VERSION),
                            .dtype = (uint8_t)dtype,
                            .name_bytes = (uint8_t)strlen(coder.codec.name),
                            .count = count,
                            .has_base = coder.base != NULL};
    memcpy(header.magic, magic, sizeof magic);
    uint8_t *start = payload;
    uint8_t *body = put(start + sizeof header, coder.codec.name, header.name_bytes), *end = body;
    if (!coder.codec.coded) {
        end = put(end, input, coder.bytes);
    } else {
        LP_TRY(lp_array_open(&coder, input));
        end = put_tiles(body, &coder, input, &header.version);
        lp_array_close(&coder);
    }
    header.body_bytes = (uint64_t)(end - body);
    header.shift = coder.shift;
    put(start, &header, sizeof header);
    end = put(end, &(checksum){lp_crc32(start, (size_t)(end - start))}, sizeof(checksum));
    *bytes = (size_t)(end - start);
    return LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_encode(const void *input, uint64_t count, lpcoll_dtype dtype,
                            const char *codec, void *payload, size_t capacity, size_t *bytes)
{
    return lpcoll_encode_ex(input, NULL, count, dtype, codec, payload, capacity, bytes);
}

/* A payload whose framing is right. */
struct contents {
    struct header header;
    struct lp_array_coder coder;
    fingerprint of_base;
    const uint8_t *body, *end; /* the elements or the tiles */
};

static lpcoll_result corrupt(const char *reason)
{
    return lp_fail_argument("the payload is corrupt: %s", reason);
}

/* Returns where the tile's bytes start, or NULL if the body ends before that. */
static const uint8_t *get_tile_header(const struct contents *contents, const uint8_t *at,
                                      struct tile_header *header)
{
    if (contents->header.version == LOSSLESS_VERSION) {
        size_t bytes;
        at = lp_varint_get(at, contents->end, &bytes);
        *header = (struct tile_header){.bytes = bytes, .format = TILE_CODED};
        return at;
    }
    if ((size_t)(contents->end - at) < sizeof *header)
        return NULL;
    memcpy(header, at, sizeof *header);
    return at + sizeof *header;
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
    const uint8_t *at = contents->body;
    if (!contents->coder.codec.coded)
        return (size_t)(contents->end - at) == contents->coder.bytes;
    for (size_t i = 0; i < contents->coder.tiles; i++) {
        struct tile_header tile;
        at = get_tile_header(contents, at, &tile);
        if (!at || !is_possible(contents, tile, i) || tile.bytes > contents->end - at)
            return false;
        at += tile.bytes;
    }
    return at == contents->end;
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
    return LPCOLL_SUCCESS;
}

static lpcoll_result check_sum(const uint8_t *payload, size_t bytes)
{
    struct header header;
    LP_TRY(read_header(payload, bytes, &header));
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
    contents->end = contents->body + header->body_bytes;
    const struct lp_family *family = contents->coder.codec.family;
    bool has_own_version = LP_MAX(family->payload_version, header->version) >= LOSSLESS_VERSION;
    if (has_own_version && header->version != family->payload_version)
        return corrupt("its version does not suit its codec");
    if (header->has_base > family->takes_base)
        return corrupt("a reserved field is not zero");
    if (header->has_base) {
        if (header->body_bytes < sizeof(fingerprint))
            return corrupt("it has no room for its base's fingerprint");
        memcpy(&contents->of_base, contents->body, sizeof(fingerprint));
        contents->body += sizeof(fingerprint);
    }
    if (!body_fits_count(contents))
        return corrupt("its body does not match its count");
    return LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_payload_info(const void *payload, size_t bytes, uint64_t *count,
                                  lpcoll_dtype *dtype)
{
    struct contents contents = {0};
    LP_TRY(check_sum(payload, bytes));
    LP_TRY(read_contents(payload, bytes, &contents));
    if (count)
        *count = contents.header.count;
    if (dtype)
        *dtype = contents.header.dtype;
    return LPCOLL_SUCCESS;
}

/* Reads the payload for an output of `count` elements of `dtype`. */
static lpcoll_result read_for(const void *payload, size_t bytes, uint64_t count, lpcoll_dtype dtype,
                              struct contents *contents)
{
    LP_TRY(read_contents(payload, bytes, contents));
    if (count != contents->header.count || dtype != contents->header.dtype)
        return lp_fail_argument("the payload holds %" PRIu64 " elements of %s, but the output has "
                                "%" PRIu64 " of %s",
                                contents->header.count, contents->coder.dtype->name, count,
                                lp_dtype_info(dtype) ? lp_dtype_info(dtype)->name
                                                     : "no known type");
    return LPCOLL_SUCCESS;
}

/* Checks where the arrays lie, and gives the coder the base if it needs one. */
static lpcoll_result take_arrays(const void *payload, size_t bytes, const void *base,
                                 const void *output, struct contents *contents)
{
    struct lp_array_coder *coder = &contents->coder;
    if (base && !coder->codec.lossless)
        return refuse_base(coder);
    if (coder->bytes == 0)
        return LPCOLL_SUCCESS;
    if (!output || lp_overlap(output, coder->bytes, payload, bytes))
        return lp_fail_argument("the output must not be NULL, nor overlap the payload");
    if (!contents->header.has_base)
        return LPCOLL_SUCCESS;
    if (!base)
        return lp_fail_argument("the payload is a difference; give the base that it was encoded "
                                "with");
    if (base != output && lp_overlap(base, coder->bytes, output, coder->bytes))
        return lp_fail_argument("the output must equal the base or not overlap it");
    coder->base = base;
    return LPCOLL_SUCCESS;
}

/* Without an output, it only checks them. */
static lpcoll_result decode_tiles(struct contents *contents, void *output)
{
    struct lp_array_coder *coder = &contents->coder;
    LP_TRY(lp_array_open(coder, NULL));
    const uint8_t *at = contents->body;
    bool valid = true;
    for (size_t i = 0; valid && i < coder->tiles; i++) {
        struct tile_header tile = {0};
        at = get_tile_header(contents, at, &tile);
        if (!at) { /* as only if the payload has changed since it was read */
            valid = false;
            break;
        }
        if (tile.format == TILE_CODED)
            valid = output
                        ? lp_array_decode_tile(coder, at, tile.bytes, i, output)
                        : lp_array_check_tile(coder, at, tile.bytes, i, contents->header.has_base);
        else if (output)
            lp_dealing_scatter(lp_array_dealing(coder, i), lp_array_tile_values(coder, i),
                               coder->dtype->value, at, coder->dtype->value, output);
        at += tile.bytes;
    }
    lp_array_close(coder);
    return valid ? LPCOLL_SUCCESS : corrupt("a tile is malformed");
}

static lpcoll_result check_body(struct contents *contents)
{
    const struct lp_array_coder *coder = &contents->coder;
    if (coder->base && lp_fingerprint(coder->base, coder->bytes) != contents->of_base)
        return lp_fail_argument("the payload is a difference from other values than this base's; "
                                "give the base that it was encoded with");
    return coder->codec.family->tile->check ? decode_tiles(contents, NULL) : LPCOLL_SUCCESS;
}

static lpcoll_result decode_body(struct contents *contents, void *output)
{
    if (contents->header.count == 0)
        return LPCOLL_SUCCESS;
    if (contents->coder.codec.coded)
        return decode_tiles(contents, output);
    memcpy(output, contents->body, contents->coder.bytes);
    return LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_decode_ex(const void *payload, size_t bytes, const void *base, void *output,
                               uint64_t count, lpcoll_dtype dtype)
{
    struct contents contents = {0};
    LP_TRY(check_sum(payload, bytes));
    LP_TRY(read_for(payload, bytes, count, dtype, &contents));
    LP_TRY(take_arrays(payload, bytes, base, output, &contents));
    LP_TRY(check_body(&contents));
    return decode_body(&contents, output);
}

lpcoll_result lpcoll_decode(const void *payload, size_t bytes, void *output, uint64_t count,
                            lpcoll_dtype dtype)
{
    return lpcoll_decode_ex(payload, bytes, NULL, output, count, dtype);
}

lpcoll_result lp_payload_check(const void *payload, size_t bytes, const void *array, uint64_t count,
                               lpcoll_dtype dtype)
{
    struct contents contents = {0};
    LP_TRY(check_sum(payload, bytes));
    LP_TRY(read_for(payload, bytes, count, dtype, &contents));
    if (!contents.coder.codec.lossless)
        return refuse_base(&contents.coder);
    if (array)
        LP_TRY(take_arrays(payload, bytes, array, array, &contents));
    return check_body(&contents);
}

lpcoll_result lp_payload_apply(const void *payload, size_t bytes, void *array, uint64_t count,
                               lpcoll_dtype dtype)
{
    struct contents contents = {0};
    LP_TRY(read_for(payload, bytes, count, dtype, &contents));
    LP_TRY(take_arrays(payload, bytes, array, array, &contents));
    return decode_body(&contents, array);
}
