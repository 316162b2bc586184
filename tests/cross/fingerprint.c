/* Shows the bits that this build makes, so that those of two processors can be compared.
 *
 *     fingerprint          prints hashes of payloads, and of their values, for many codecs
 *     fingerprint FILE     writes the values of a stored payload */
#include <string.h>

#include "../native/check.h"
#include "../native/lossless_cases.h"
#include "base/util.h"
#include "codec/arith.h"

enum { COUNT = 16384 + 1111, CAPACITY = 1 << 20 };

/* Inputs are made of random bits: arithmetic could itself differ between the processors. */
static const struct format {
    lpcoll_dtype dtype;
    int exponent_bits, mantissa_bits;
} formats[] = {{LPCOLL_FLOAT32, 8, 23},
               {LPCOLL_FLOAT64, 11, 52},
               {LPCOLL_FLOAT16, 5, 10},
               {LPCOLL_BFLOAT16, 8, 7}};

enum pattern { NEAR_ONE, TIES, MIXED_BLOCKS, SUBNORMAL, NON_FINITE, PATTERNS };

static uint64_t input[CAPACITY / 8], payload[CAPACITY / 8], output[CAPACITY / 8];

static uint64_t sample(const struct format *format, enum pattern pattern, size_t i)
{
    uint64_t random = lp_hash(1, i), top = (1U << format->exponent_bits) - 1;
    uint64_t mantissa = lp_hash(2, i) >> (64 - format->mantissa_bits);
    uint64_t exponent = top / 2 - random % 6;
    if (pattern == TIES)
        mantissa &= UINT64_MAX << (format->mantissa_bits - 4);
    else if (pattern == MIXED_BLOCKS)
        exponent = lp_hash(3, i / 64) % (top - 5) + random % 6;
    else if (pattern == SUBNORMAL)
        exponent = random % 2;
    else if (pattern == NON_FINITE && random % 301 == 0)
        exponent = top;
    if (exponent == top && i % 2)
        mantissa = 0; /* Inf, and not only NaN */
    return ((random >> 63) << format->exponent_bits | exponent) << format->mantissa_bits | mantissa;
}

static unsigned long long hash(const void *data, size_t bytes)
{
    uint64_t state = bytes;
    for (size_t i = 0; i < bytes; i += sizeof state) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + i, LP_MIN(sizeof word, bytes - i));
        state = lp_hash(state, word);
    }
    return state;
}

static void print_hash(lpcoll_dtype dtype, enum pattern pattern, const char *codec)
{
    size_t bytes;
    CHECK_OK(lpcoll_encode(input, COUNT, dtype, codec, payload, CAPACITY, &bytes));
    CHECK_OK(lpcoll_decode(payload, bytes, output, COUNT, dtype));
    printf("%s, pattern %d, %s: payload %016llx, values %016llx\n", lp_dtype_info(dtype)->name,
           pattern, codec, hash(payload, bytes), hash(output, COUNT * lp_dtype_info(dtype)->size));
}

static void print_hashes(const struct format *format, enum pattern pattern)
{
    static const char *const codecs[] = {"bf16",
                                         "fp16",
                                         "int3:refine=1",
                                         "int4",
                                         "int8",
                                         "int13:block=16",
                                         "e4m3",
                                         "e5m2",
                                         "e7m13",
                                         "e4m3:scale=none",
                                         "e5m2:scale=aps",
                                         "mxfp4",
                                         "nvfp4",
                                         "mxfp8",
                                         "adaptive:bits=2",
                                         "adaptive:bits=4.5",
                                         "adaptive:bits=8",
                                         "adaptive:atol=1e-3",
                                         "adaptive:atol=1e-7",
                                         "adaptive:tol=0.1",
                                         "adaptive:tol=1e-4"};
    static const char *const roundings[] = {"nearest", "stochastic", "dither"};
    size_t size = lp_dtype_info(format->dtype)->size;
    for (size_t i = 0; i < COUNT; i++) {
        uint64_t bits = sample(format, pattern, i);
        memcpy((char *)input + i * size, &bits, size);
    }
    for (size_t c = 0; c < LP_LENGTH(codecs); c++) {
        for (size_t r = 0; r < LP_LENGTH(roundings); r++) {
            char codec[64];
            snprintf(codec, sizeof codec, "%s:rounding=%s", codecs[c], roundings[r]);
            print_hash(format->dtype, pattern, codec);
        }
    }
    print_hash(format->dtype, pattern, "topk");
    print_hash(format->dtype, pattern, "topk:density=0.2:bits=9:block=256");
}

static void print_lossless_hashes(lpcoll_dtype dtype, enum values values, enum changes changes)
{
    size_t size = lp_dtype_info(dtype)->size, bytes;
    fill_case(values, changes, size, COUNT, input, output);
    CHECK_OK(lpcoll_encode_ex(input, changes == NO_BASE ? NULL : output, COUNT, dtype, "lossless",
                              payload, CAPACITY, &bytes));
    CHECK_OK(lpcoll_decode_ex(payload, bytes, output, output, COUNT, dtype));
    CHECK(memcmp(input, output, COUNT * size) == 0, "lossless has changed a value");
    printf("%s, values %d, changes %d, lossless: payload %016llx\n", lp_dtype_info(dtype)->name,
           values, changes, hash(payload, bytes));
}

static void write_values(const char *path)
{
    FILE *file = fopen(path, "rb");
    CHECK(file, "cannot open %s", path);
    size_t bytes = fread(payload, 1, CAPACITY, file);
    fclose(file);
    uint64_t count;
    lpcoll_dtype dtype;
    CHECK_OK(lpcoll_payload_info(payload, bytes, &count, &dtype));
    size_t size = lp_dtype_info(dtype)->size;
    CHECK(count * size <= CAPACITY, "%s is too large", path);
    CHECK_OK(lpcoll_decode(payload, bytes, output, count, dtype));
    fwrite(output, size, count, stdout);
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        write_values(argv[1]);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < LP_LENGTH(formats); i++)
        for (enum pattern pattern = NEAR_ONE; pattern < PATTERNS; pattern++)
            print_hashes(&formats[i], pattern);
    for (size_t i = 0; i < LP_LENGTH(case_dtypes); i++)
        for (enum values values = RANDOM; values < VALUE_CASES; values++)
            for (enum changes changes = NO_BASE; changes < CHANGE_CASES; changes++)
                print_lossless_hashes(case_dtypes[i], values, changes);
    return EXIT_SUCCESS;
}
