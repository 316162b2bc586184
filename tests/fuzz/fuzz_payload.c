/* A stored payload is decoded or refused. Its length field and checksum are mended first, as no
 * mutation would otherwise get past them. tests/data/payloads holds the seeds. */
#include "codec/arith.h"
#include "codec/checksum.h"
#include "fuzz.h"

/* As in docs/payload-format.md. */
enum { NAME_BYTES_AT = 7, BODY_BYTES_AT = 16, HEADER_BYTES = 32, CHECKSUM_BYTES = 4 };

static void decode(const uint8_t *payload, size_t size)
{
    uint64_t count = 0;
    lpcoll_dtype dtype = LPCOLL_FLOAT32;
    if (lpcoll_payload_info(payload, size, &count, &dtype) != LPCOLL_SUCCESS)
        return;
    void *output = malloc(count * lp_dtype_info(dtype)->size);
    lpcoll_result result = lpcoll_decode(payload, size, output, count, dtype);
    CHECK(result == LPCOLL_SUCCESS || result == LPCOLL_ERROR_ARGUMENT, "%s", lpcoll_last_error());
    free(output);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint8_t *payload = copy_of(data, size, 0);
    if (size >= HEADER_BYTES + CHECKSUM_BYTES) {
        uint64_t body_bytes = size - HEADER_BYTES - CHECKSUM_BYTES - payload[NAME_BYTES_AT];
        memcpy(payload + BODY_BYTES_AT, &body_bytes, sizeof body_bytes);
        uint32_t checksum = lp_crc32(payload, size - CHECKSUM_BYTES);
        memcpy(payload + size - CHECKSUM_BYTES, &checksum, sizeof checksum);
    }
    decode(payload, size);
    free(payload);
    return 0;
}
