/* Codes of 0 to 32 bits, packed from the lowest bit of each byte up. `count` is a multiple of 8. */
#ifndef LP_CODEC_KERNELS_BIT_STREAM_H
#define LP_CODEC_KERNELS_BIT_STREAM_H

#include <stddef.h>
#include <stdint.h>

#include "base/util.h"

static inline LP_PORTABLE void lp_pack_codes(const uint32_t *codes, size_t count, int width,
                                             uint8_t *bytes)
{
    uint64_t pending = 0;
    int pending_bits = 0;
    for (size_t i = 0; i < count; i++) {
        pending |= (uint64_t)codes[i] << pending_bits;
        for (pending_bits += width; pending_bits >= 8; pending_bits -= 8) {
            *bytes++ = (uint8_t)pending;
            pending >>= 8;
        }
    }
}

static inline LP_PORTABLE void lp_unpack_codes(const uint8_t *bytes, size_t count, int width,
                                               uint32_t *codes)
{
    uint64_t pending = 0;
    int pending_bits = 0;
    for (size_t i = 0; i < count; i++) {
        for (; pending_bits < width; pending_bits += 8)
            pending |= (uint64_t)*bytes++ << pending_bits;
        codes[i] = (uint32_t)(pending & ((UINT64_C(1) << width) - 1));
        pending >>= width;
        pending_bits -= width;
    }
}

#endif
