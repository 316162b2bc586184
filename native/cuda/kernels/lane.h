/* The operations of codec/kernels/lanes.h for one thread of a GPU. Codes are in shared memory,
 * where their stream starts at a multiple of 16 bytes; nothing is touched after a group's end. */
#ifndef LP_CUDA_KERNELS_LANE_H
#define LP_CUDA_KERNELS_LANE_H

#include <math.h>

#include "codec/kernels/one_lane.h"
#include "cuda/kernels/memory.h"

enum { MAX_CODE_WIDTH = LP_CUDA_MAX_WIDTH };

/* Aggregates that move with one instruction. */
struct __attribute__((aligned(8))) two_words {
    uint32_t word[2];
};
struct __attribute__((aligned(16))) four_words {
    uint32_t word[4];
};

LP_INLINE vfloat min_float(vfloat a, vfloat b)
{
    return fminf(a, b);
}

LP_INLINE vfloat max_float(vfloat a, vfloat b)
{
    return fmaxf(a, b);
}

/* Codes move in pairs. Two groups fill whole words, but one group only half-words. */
LP_INLINE bool fills_words(int groups, int width)
{
    return groups % 2 == 0 || width % 2 == 0;
}

LP_INLINE void pack_groups(const vint *codes, int groups, int width, uint8_t *bytes)
{
    uint32_t pending = 0;
    int used = 0, count = groups * LP_GROUP;
    if (fills_words(groups, width)) {
        uint32_t *words = (uint32_t *)bytes;
        UNROLLED for (int i = 0; i < count; i += 2)
        {
            uint64_t pair = (uint64_t)((uint32_t)codes[i] | (uint32_t)codes[i + 1] << width)
                            << used;
            pending |= (uint32_t)pair;
            used += 2 * width;
            if (used >= 32) {
                *words++ = pending;
                pending = (uint32_t)(pair >> 32);
                used -= 32;
            }
        }
        return;
    }
    uint16_t *halves = (uint16_t *)bytes;
    UNROLLED for (int i = 0; i < count; i++)
    {
        pending |= (uint32_t)codes[i] << used;
        used += width;
        if (used >= 16) {
            *halves++ = (uint16_t)pending;
            pending >>= 16;
            used -= 16;
        }
    }
}

LP_INLINE void unpack_group(const uint8_t *bytes, int width, vint *group)
{
    const uint16_t *halves = (const uint16_t *)bytes;
    uint32_t pending = 0;
    int left = 0;
    UNROLLED for (int i = 0; i < LP_GROUP; i++)
    {
        if (left < width) {
            pending |= (uint32_t)*halves++ << left;
            left += 16;
        }
        group[i] = (vint)(pending & ((1U << width) - 1));
        pending >>= width;
        left -= width;
    }
}

LP_INLINE void pack_whole(const vint *group, int width, uint8_t *bytes)
{
    if (width != 8) {
        pack_groups(group, 1, width, bytes);
        return;
    }
    struct four_words packed = {{0}};
    UNROLLED for (int i = 0; i < LP_GROUP; i++)
    {
        packed.word[i / 4] |= (uint32_t)group[i] << (i % 4 * 8);
    }
    *(struct four_words *)bytes = packed;
}

LP_INLINE void unpack_whole(const uint8_t *bytes, int width, vint *group)
{
    if (width != 8) {
        unpack_group(bytes, width, group);
        return;
    }
    struct four_words packed = *(const struct four_words *)bytes;
    UNROLLED for (int i = 0; i < LP_GROUP; i++)
    {
        group[i] = (vint)(packed.word[i / 4] >> (i % 4 * 8) & 0xff);
    }
}

#include "codec/kernels/lanes.h"

#endif
