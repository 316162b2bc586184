/* The operations of lanes.h for AVX-512. */
#include "codec/kernels/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,avx512vl"))),                \
                             apply_to = function)
#else
#pragma GCC target("avx512bw,avx512dq,avx512vl")
#endif

enum { LANES = 16 };
#include "codec/kernels/vector.h"

LP_INLINE vint to_nearest(vfloat v)
{
    return (vint)_mm512_cvtps_epi32(v);
}

LP_INLINE vint select_int(vint mask, vint chosen, vint otherwise)
{
    enum { FIRST_SELECTS = 0xca };
    return (vint)_mm512_ternarylogic_epi32((__m512i)mask, (__m512i)chosen, (__m512i)otherwise,
                                           FIRST_SELECTS);
}

LP_INLINE uint32_t lane_bits(vint mask)
{
    return _mm512_movepi32_mask((__m512i)mask);
}

LP_INLINE uint64_t byte_bits(const uint8_t *masks)
{
    return _mm512_movepi8_mask(_mm512_loadu_si512(masks));
}

LP_INLINE vint min_int(vint a, vint b)
{
    return (vint)_mm512_min_epi32((__m512i)a, (__m512i)b);
}

LP_INLINE vint max_int(vint a, vint b)
{
    return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

LP_INLINE vfloat min_float(vfloat a, vfloat b)
{
    return _mm512_min_ps(a, b);
}

LP_INLINE vfloat max_float(vfloat a, vfloat b)
{
    return _mm512_max_ps(a, b);
}

LP_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c)
{
    return _mm512_fmadd_ps(a, b, c);
}

LP_INLINE vfloat load_float16(const uint16_t *halves)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)halves));
}

LP_INLINE void store_float16(uint16_t *halves, vfloat v)
{
    _mm256_storeu_si256((__m256i *)halves, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

LP_INLINE vfloat swap_lanes(vfloat v, int stride)
{
    if (stride == 1)
        return _mm512_permute_ps(v, 0xb1);
    if (stride == 2)
        return _mm512_permute_ps(v, 0x4e);
    if (stride == 4)
        return _mm512_shuffle_f32x4(v, v, 0xb1);
    return _mm512_shuffle_f32x4(v, v, 0x4e);
}

LP_INLINE void transpose_pair(vfloat *a, vfloat *b, int stride)
{
    __mmask16 upper = stride == 1 ? 0xaaaa : stride == 2 ? 0xcccc : stride == 4 ? 0xf0f0 : 0xff00;
    vfloat x = *a, y = *b;
    *a = _mm512_mask_blend_ps(upper, swap_lanes(x, stride), y);
    *b = _mm512_mask_blend_ps(upper, x, swap_lanes(y, stride));
}

LP_INLINE void pack_groups(const vint *codes, int groups, int width, uint8_t *bytes)
{
    const struct packing *packing = &packings[width];
    __m512i gap = _mm512_set1_epi64(packing->quad_gap);
    __m512i quad_bits = _mm512_set1_epi64(packing->quad_bits);
    __m512i carry = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)packing->carry));
    __m512i v = _mm512_packus_epi32((__m512i)codes[0], (__m512i)codes[groups - 1]);
    v = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), v);
    v = _mm512_mullo_epi16(v, _mm512_set1_epi32(packing->raise));
    v = _mm512_srlv_epi32(v, _mm512_set1_epi32(packing->pair_gap));
    v = _mm512_srlv_epi64(_mm512_sllv_epi32(v, gap), gap);
    v = _mm512_srlv_epi64(v, carry) | _mm512_sllv_epi64(_mm512_bsrli_epi128(v, 8), quad_bits);
    _mm_storeu_si128((__m128i *)bytes, _mm512_castsi512_si128(v));
    _mm_storeu_si128((__m128i *)(bytes + width), _mm512_extracti32x4_epi32(v, 1));
    if (groups == 2) {
        _mm_storeu_si128((__m128i *)(bytes + 2 * width), _mm512_extracti32x4_epi32(v, 2));
        _mm_storeu_si128((__m128i *)(bytes + 3 * width), _mm512_extracti32x4_epi32(v, 3));
    }
}

LP_INLINE void pack_whole(const vint *group, int width, uint8_t *bytes)
{
    if (width == 16)
        _mm256_storeu_si256((__m256i *)bytes, _mm512_cvtepi32_epi16((__m512i)*group));
    else
        _mm_storeu_si128((__m128i *)bytes, _mm512_cvtepi32_epi8((__m512i)*group));
}

LP_INLINE void unpack_group(const uint8_t *bytes, int width, vint *group)
{
    const struct packing *packing = &packings[width];
    __m512i v = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)bytes));
    v = _mm512_mask_broadcast_i32x4(v, 0xff00, _mm_loadu_si128((const void *)(bytes + width)));
    v = _mm512_shuffle_epi8(
        v, _mm512_broadcast_i32x8(_mm256_loadu_si256((const void *)packing->bytes)));
    v = _mm512_srlv_epi32(
        v, _mm512_broadcast_i32x8(_mm256_loadu_si256((const void *)packing->offsets)));
    *group = (vint)v & packing->mask;
}

LP_INLINE void unpack_whole(const uint8_t *bytes, int width, vint *group)
{
    *group = (vint)(width == 16 ? _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)bytes))
                                : _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)bytes)));
}

#define KERNELS lp_avx512_kernels
#include "codec/kernels/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
