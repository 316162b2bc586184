/* Stored payloads through the C API. Each lies in an allocation of exactly its size, so that under
 * AddressSanitizer one byte too far is an error. */
#include <string.h>

#include "base/util.h"
#include "check.h"
#include "codec/checksum.h"

enum { COUNT = 300, CAPACITY = 4096, CHECKSUM_BYTES = 4 };

static double input[COUNT], output[COUNT];

static lpcoll_result decode_copy(const uint8_t *payload, size_t bytes)
{
    uint8_t *copy = malloc(LP_MAX(bytes, (size_t)1));
    CHECK(copy, "malloc");
    memcpy(copy, payload, bytes);
    lpcoll_result result = lpcoll_decode(copy, bytes, output, COUNT, LPCOLL_FLOAT64);
    free(copy);
    return result;
}

static void check_damage(const uint8_t *payload, size_t bytes, const char *codec)
{
    for (size_t at = 0; at < bytes; at++) {
        CHECK(decode_copy(payload, at) == LPCOLL_ERROR_ARGUMENT, "%s: cut at %zu", codec, at);
        uint8_t damaged[CAPACITY];
        memcpy(damaged, payload, bytes);
        damaged[at] ^= (uint8_t)(1 + lp_hash(bytes, at) % 255);
        CHECK(decode_copy(damaged, bytes) == LPCOLL_ERROR_ARGUMENT, "%s: byte %zu", codec, at);

        /* Damage from before the checksum was taken may decode, but only within bounds. */
        uint32_t checksum = lp_crc32(damaged, bytes - CHECKSUM_BYTES);
        memcpy(damaged + bytes - CHECKSUM_BYTES, &checksum, CHECKSUM_BYTES);
        lpcoll_result result = decode_copy(damaged, bytes);
        CHECK(result == LPCOLL_SUCCESS || result == LPCOLL_ERROR_ARGUMENT, "%s: %d", codec, result);
    }
}

static void check_codec(const char *codec)
{
    uint8_t payload[CAPACITY];
    size_t bound, bytes;
    CHECK_OK(lpcoll_encode_bound(COUNT, LPCOLL_FLOAT64, codec, &bound));
    CHECK(bound <= CAPACITY, "%s: %zu", codec, bound);
    CHECK(lpcoll_encode(input, COUNT, LPCOLL_FLOAT64, codec, payload, bound - 1, &bytes) ==
              LPCOLL_ERROR_ARGUMENT,
          "%s: too small a capacity", codec);
    CHECK_OK(lpcoll_encode(input, COUNT, LPCOLL_FLOAT64, codec, payload, bound, &bytes));

    uint64_t count;
    lpcoll_dtype dtype;
    CHECK_OK(lpcoll_payload_info(payload, bytes, &count, &dtype));
    CHECK(bytes <= bound && count == COUNT && dtype == LPCOLL_FLOAT64, "%s", codec);

    double in_place[COUNT];
    memcpy(in_place, input, sizeof input);
    CHECK_OK(lpcoll_quantize(in_place, in_place, COUNT, LPCOLL_FLOAT64, codec));
    CHECK_OK(decode_copy(payload, bytes));
    CHECK(memcmp(output, in_place, sizeof output) == 0, "%s: decode and quantize differ", codec);
    check_damage(payload, bytes, codec);
}

static void check_bad_arguments(void)
{
    size_t bytes;
    lpcoll_result results[] = {
        lpcoll_quantize(input, input + 1, 8, LPCOLL_FLOAT64, "int8"),
        lpcoll_quantize(NULL, output, 8, LPCOLL_FLOAT64, "int8"),
        lpcoll_quantize(input, output, 8, LPCOLL_FLOAT64, NULL),
        lpcoll_quantize(input, output, 8, (lpcoll_dtype)99, "exact"),
        lpcoll_encode_bound(UINT64_MAX, LPCOLL_FLOAT64, "int8", &bytes),
        lpcoll_encode(input, 8, LPCOLL_FLOAT64, "int8", input, sizeof input, &bytes),
        lpcoll_decode(NULL, 100, output, 8, LPCOLL_FLOAT64),
    };
    for (size_t i = 0; i < LP_LENGTH(results); i++)
        CHECK(results[i] == LPCOLL_ERROR_ARGUMENT, "call %zu gave %d", i, results[i]);
}

int main(void)
{
    static const char *const codecs[] = {"exact",
                                         "lossless",
                                         "bf16",
                                         "int5:rounding=dither",
                                         "e5m2:scale=aps",
                                         "e6m20",
                                         "int16:block=16:refine=2",
                                         "e8m23:refine=1",
                                         "mxfp4:refine=1",
                                         "nvfp4:refine=1",
                                         "topk",
                                         "topk:density=1:bits=32",
                                         "adaptive:atol=1e-3",
                                         "adaptive:bits=4.5",
                                         "adaptive:tol=1e-10",
                                         "adaptive:tol=1e-20"};
    for (size_t i = 0; i < COUNT; i++)
        input[i] = (double)(int64_t)lp_hash(1, i) * (double)i * 1e-20;
    for (size_t i = 0; i < LP_LENGTH(codecs); i++)
        check_codec(codecs[i]);
    check_bad_arguments();
    return EXIT_SUCCESS;
}
