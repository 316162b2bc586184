/* What AVX2 and AVX-512 share. */
#ifndef LP_CODEC_KERNELS_X86_H
#define LP_CODEC_KERNELS_X86_H

#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vuint __attribute__((vector_size(4 * LANES)));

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

LP_INLINE __m128i load_bytes(const void *bytes)
{
    return _mm_loadu_si128((const __m128i *)bytes);
}

/* Constants for codes of one width. Where it changes from block to block, loading them is faster
 * than computing them. */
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

LP_INLINE __m256i load_eight(const int32_t *values)
{
    return _mm256_loadu_si256((const __m256i *)values);
}

/* Packs 16 codes from 16-bit lanes. Each step closes the gap within pairs of twice the size. */
LP_INLINE void pack_shorts(__m256i v, int width, uint8_t *bytes)
{
    const struct packing *packing = &packings[width];
    v = _mm256_mullo_epi16(v, _mm256_set1_epi32(packing->raise));
    v = _mm256_srlv_epi32(v, _mm256_set1_epi32(packing->pair_gap));
    __m256i gap = _mm256_set1_epi64x(packing->quad_gap);
    v = _mm256_srlv_epi64(_mm256_sllv_epi32(v, gap), gap);
    __m256i upper =
        _mm256_sllv_epi64(_mm256_srli_si256(v, 8), _mm256_set1_epi64x(packing->quad_bits));
    v = _mm256_srlv_epi64(v, _mm256_broadcastsi128_si256(load_bytes(packing->carry))) | upper;
    _mm_storeu_si128((__m128i *)bytes, _mm256_castsi256_si128(v));
    _mm_storeu_si128((__m128i *)(bytes + width), _mm256_extracti128_si256(v, 1));
}

#endif
