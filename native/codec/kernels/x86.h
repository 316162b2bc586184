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

LP_INLINE __m128i load_bytes(const uint8_t *bytes)
{
    return _mm_loadu_si128((const __m128i *)bytes);
}

/* Packs 16 codes from 16-bit lanes. Each step closes the gap within pairs of twice the size. */
LP_INLINE void pack_shorts(__m256i v, int width, uint8_t *bytes)
{
    v = _mm256_mullo_epi16(v, _mm256_set1_epi32(0x10000 + (1 << (16 - width))));
    v = _mm256_srlv_epi32(v, _mm256_set1_epi32(16 - width));
    __m256i gap = _mm256_set1_epi64x(32 - 2 * width);
    v = _mm256_srlv_epi64(_mm256_sllv_epi32(v, gap), gap);
    __m256i upper = _mm256_sllv_epi64(_mm256_srli_si256(v, 8), _mm256_set1_epi64x(4L * width));
    v = _mm256_srlv_epi64(v, _mm256_slli_si256(_mm256_add_epi64(gap, gap), 8)) | upper;
    _mm_storeu_si128((__m128i *)bytes, _mm256_castsi256_si128(v));
    _mm_storeu_si128((__m128i *)(bytes + width), _mm256_extracti128_si256(v, 1));
}

/* For _shuffle_epi8: the four bytes from the one that holds bit number `first_bit`. */
LP_INLINE vint bytes_around(vint first_bit)
{
    return (first_bit >> 3) * 0x01010101 + 0x03020100;
}

#endif
