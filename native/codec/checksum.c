#include "codec/checksum.h"

#include <pthread.h>
#include <string.h>

#include "base/util.h"

enum { STRIDE = 16 }; /* bytes per step */

/* Entry [n][b] is the remainder of byte b followed by n zero bytes. */
static uint32_t remainders[STRIDE][256];
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void fill_remainders(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int zeros = 0; zeros < STRIDE; zeros++) {
            for (int bit = 0; bit < 8; bit++)
                remainder = remainder >> 1 ^ (remainder & 1 ? 0xedb88320U : 0);
            remainders[zeros][byte] = remainder;
        }
    }
}

static uint32_t update(uint32_t crc, const uint8_t *data, size_t bytes)
{
    for (; bytes >= STRIDE; bytes -= STRIDE, data += STRIDE) {
        uint32_t next = 0;
        for (int i = STRIDE - 1; i >= 0; i--)
            next ^= remainders[STRIDE - 1 - i][(uint8_t)(data[i] ^ (i < 4 ? crc >> 8 * i : 0))];
        crc = next;
    }
    for (; bytes > 0; bytes--)
        crc = crc >> 8 ^ remainders[0][(uint8_t)(crc ^ *data++)];
    return crc;
}

#ifdef __x86_64__

#include <immintrin.h>

enum { FOLD_WORDS = 4, FOLD_BYTES = 16 * FOLD_WORDS };

/* As update, for a multiple of FOLD_BYTES. Carry-less multiplication folds each stretch onto the
 * next, which keeps the remainder; only the last goes through the table. */
__attribute__((target("pclmul"))) static uint32_t fold(uint32_t crc, const uint8_t *data,
                                                       size_t bytes)
{
    /* x^(512 - 32) and x^(512 + 32) modulo the polynomial, bit-reversed. */
    const __m128i powers = _mm_set_epi64x(0x1c6e41596, 0x154442bd4);
    __m128i words[FOLD_WORDS];
    memcpy(words, data, sizeof words);
    words[0] ^= _mm_cvtsi32_si128((int)crc);
    for (size_t at = FOLD_BYTES; at < bytes; at += FOLD_BYTES)
        for (int i = 0; i < FOLD_WORDS; i++)
            words[i] = _mm_clmulepi64_si128(words[i], powers, 0x00) ^
                       _mm_clmulepi64_si128(words[i], powers, 0x11) ^
                       _mm_loadu_si128((const void *)(data + at + 16 * i));
    uint8_t last[FOLD_BYTES];
    memcpy(last, words, sizeof last);
    return update(0, last, sizeof last);
}

enum { WIDE_FOLD_BYTES = 64 * FOLD_WORDS, PREFETCH_BYTES = 4096 };

/* The same with four times the width, which keeps up with memory. */
__attribute__((target("avx512f,vpclmulqdq"))) static uint32_t
fold_wide(uint32_t crc, const uint8_t *data, size_t bytes)
{
    /* x^(2048 - 32) and x^(2048 + 32). */
    const __m512i powers = _mm512_broadcast_i32x4(_mm_set_epi64x(0x1322d1430, 0x11542778a));
    __m512i words[FOLD_WORDS];
    memcpy(words, data, sizeof words);
    words[0] ^= _mm512_maskz_set1_epi32(1, (int)crc);
    for (size_t at = WIDE_FOLD_BYTES; at < bytes; at += WIDE_FOLD_BYTES) {
        for (int i = 0; i < FOLD_WORDS; i++) {
            __builtin_prefetch(lp_address_after(data, at + 64 * i + PREFETCH_BYTES));
            words[i] = _mm512_clmulepi64_epi128(words[i], powers, 0x00) ^
                       _mm512_clmulepi64_epi128(words[i], powers, 0x11) ^
                       _mm512_loadu_si512(data + at + 64 * i);
        }
    }
    uint8_t last[WIDE_FOLD_BYTES];
    memcpy(last, words, sizeof last);
    return fold(0, last, sizeof last);
}

#endif

uint32_t lp_crc32(const uint8_t *data, size_t bytes)
{
    pthread_once(&once, fill_remainders);
    uint32_t crc = UINT32_MAX;
    size_t done = 0;
#ifdef __x86_64__
    if (bytes >= WIDE_FOLD_BYTES && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("vpclmulqdq")) {
        done = bytes - bytes % WIDE_FOLD_BYTES;
        crc = fold_wide(crc, data, done);
    } else if (bytes >= FOLD_BYTES && __builtin_cpu_supports("pclmul")) {
        done = bytes - bytes % FOLD_BYTES;
        crc = fold(crc, data, done);
    }
#endif
    return ~update(crc, data + done, bytes - done);
}
