/* What all instruction sets share: the compiler's vector types, and constants for packing. */
#ifndef LP_CODEC_KERNELS_VECTOR_H
#define LP_CODEC_KERNELS_VECTOR_H

#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"

enum { MAX_CODE_WIDTH = 32 };

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vuint __attribute__((vector_size(4 * LANES)));

LP_INLINE vfloat all_floats(float value)
{
    return value - (vfloat){0};
}

LP_INLINE vint mask_of(vint comparison)
{
    return comparison;
}

LP_INLINE vfloat to_float(vint v)
{
    return __builtin_convertvector(v, vfloat);
}

LP_INLINE vint to_truncated(vfloat v)
{
    return __builtin_convertvector(v, vint);
}

/* Constants for codes of one width. Where it changes from block to block, loading them is faster
 * than computing them.
 *
 * Packing starts from 16-bit lanes, and closes the iovec within pairs, then fours, then eights. */
struct packing {
    int32_t raise;      /* factors that move the lower code of a pair up to the upper one */
    int32_t pair_gap;   /* 16 - width */
    int64_t quad_gap;   /* 32 - 2 * width */
    int64_t quad_bits;  /* 4 * width */
    int64_t carry[2];   /* shifts that leave the first word, and what overflows it */
    int32_t mask;       /* of one code */
    int32_t bytes[8];   /* for a byte shuffle: the four bytes from where each code starts */
    int32_t offsets[8]; /* the bit of the first of those at which it starts */
};

#define BYTES_AT(bit) ((bit) / 8 * 0x01010101 + 0x03020100)
#define OFFSET_AT(bit) ((bit) % 8)
#define EACH_CODE(at, w)                                                                           \
    {                                                                                              \
        at(0), at(w), at(2 * (w)), at(3 * (w)), at(4 * (w)), at(5 * (w)), at(6 * (w)), at(7 * (w)) \
    }
#define PACKING(w)                                                                                 \
    {                                                                                              \
        0x10000 + (0x10000 >> (w)), 16 - (w), 32 - 2 * (w), 4 * (w), {0, 64 - 4 * (w)},            \
            (1 << (w)) - 1, EACH_CODE(BYTES_AT, w), EACH_CODE(OFFSET_AT, w)                        \
    }

static const struct packing packings[] = {
    PACKING(0),  PACKING(1),  PACKING(2),  PACKING(3),  PACKING(4),  PACKING(5),
    PACKING(6),  PACKING(7),  PACKING(8),  PACKING(9),  PACKING(10), PACKING(11),
    PACKING(12), PACKING(13), PACKING(14), PACKING(15), PACKING(16),
};

#endif
