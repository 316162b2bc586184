/* A stored payload is decoded or refused. Its length field, checksum and fingerprint are mended
 * first, as no mutation would otherwise get past them. tests/data/payloads holds the seeds. */
#include "codec/arith.h"
#include "codec/checksum.h"
#include "codec/fingerprint.h"
#include "fuzz.h"

/* As in docs/payload-format.md. */
enum {
    NAME_BYTES_AT = 7,
    BODY_BYTES_AT = 16,
    HAS_BASE_AT = 28,
    HEADER_BYTES = 32,
    CHECKSUM_BYTES = 4,
};

/* A few bytes of lossless can stand for very many. */
enum { LARGEST_OUTPUT = 1 << 24 };

static void mend_checksum(uint8_t *payload, size_t size)
{
    uint32_t checksum = lp_crc32(payload, size - CHECKSUM_BYTES);
    memcpy(payload + size - CHECKSUM_BYTES, &checksum, sizeof checksum);
}

static void decode(uint8_t *payload, size_t size)
{
    uint64_t count = 0;
    lpcoll_dtype dtype = LPCOLL_FLOAT32;
    if (lpcoll_payload_info(payload, size, &count, &dtype) != LPCOLL_SUCCESS)
        return;
    size_t bytes = count * lp_dtype_info(dtype)->size;
    if (bytes > LARGEST_OUTPUT)
        return;
    void *output = calloc(bytes, 1), *base = payload[HAS_BASE_AT] ? output : NULL;
    uint64_t of_zeros = base ? lp_fingerprint(base, bytes) : 0;
    if (base) {
        memcpy(payload + HEADER_BYTES + payload[NAME_BYTES_AT], &of_zeros, sizeof of_zeros);
        mend_checksum(payload, size);
    }
    lpcoll_result result = lpcoll_decode_ex(payload, size, base, output, count, dtype);
    CHECK(!base || result == LPCOLL_SUCCESS || lp_fingerprint(base, bytes) == of_zeros,
          "a refused difference has changed its base");
    CHECK(result == LPCOLL_SUCCESS || result == LPCOLL_ERROR_ARGUMENT, "%s", lpcoll_last_error());
    free(output);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint8_t *payload = copy_of(data, size, 0);
    if (size >= HEADER_BYTES + CHECKSUM_BYTES) {
        uint64_t body_bytes = size - HEADER_BYTES - CHECKSUM_BYTES - payload[NAME_BYTES_AT];
        memcpy(payload + BODY_BYTES_AT, &body_bytes, sizeof body_bytes);
        mend_checksum(payload, size);
    }
    decode(payload, size);
    free(payload);
    return 0;
}
