/* Numbers below 2^21 in LEB128: 7 bits a byte, lowest first; the top bit says that more follow. */
#ifndef LP_CODEC_VARINT_H
#define LP_CODEC_VARINT_H

#include <stddef.h>
#include <stdint.h>

enum { LP_VARINT_MAX_BYTES = 3 };

static inline size_t lp_varint_bytes(size_t number)
{
    return 1 + (number >= 1 << 7) + (number >= 1 << 14);
}

static inline uint8_t *lp_varint_put(uint8_t *at, size_t number)
{
    for (; number >= 0x80; number >>= 7)
        *at++ = (uint8_t)(number | 0x80);
    *at++ = (uint8_t)number;
    return at;
}

/* Returns NULL if the number is too long, or goes beyond `end`. */
static inline const uint8_t *lp_varint_get(const uint8_t *at, const uint8_t *end, size_t *number)
{
    *number = 0;
    for (int i = 0; i < LP_VARINT_MAX_BYTES && at < end; i++) {
        *number |= (size_t)(*at & 0x7f) << 7 * i;
        if (*at++ < 0x80)
            return at;
    }
    return NULL;
}

#endif
