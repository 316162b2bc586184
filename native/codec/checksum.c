#include "codec/checksum.h"

#include <pthread.h>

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

uint32_t lp_crc32(const uint8_t *data, size_t bytes)
{
    pthread_once(&once, fill_remainders);
    uint32_t crc = UINT32_MAX;
    for (; bytes >= STRIDE; bytes -= STRIDE, data += STRIDE) {
        uint32_t next = 0;
        for (int i = STRIDE - 1; i >= 0; i--)
            next ^= remainders[STRIDE - 1 - i][(uint8_t)(data[i] ^ (i < 4 ? crc >> 8 * i : 0))];
        crc = next;
    }
    for (; bytes > 0; bytes--)
        crc = crc >> 8 ^ remainders[0][(uint8_t)(crc ^ *data++)];
    return ~crc;
}
