/* The operations of lanes.h for AVX2 with F16C and FMA. */
#include "codec/kernels/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c,fma")
#endif

enum { LANES = 8 };
#include "codec/kernels/vector.h"

LP_INLINE vint to_nearest(vfloat v)
{
    return (vint)_mm256_cvtps_epi32(v);
}

LP_INLINE vint select_int(vint mask, vint chosen, vint otherwise)
{
    return (vint)_mm256_blendv_ps((vfloat)otherwise, (vfloat)chosen, (vfloat)mask);
}

LP_INLINE uint32_t lane_bits(vint mask)
{
    return (uint32_t)_mm256_movemask_ps((vfloat)mask);
}

LP_INLINE uint64_t byte_bits(const uint8_t *masks)
{
    uint64_t low = (uint32_t)_mm256_movemask_epi8(_mm256_loadu_si256((const void *)masks));
    uint64_t high = (uint32_t)_mm256_movemask_epi8(_mm256_loadu_si256((const void *)(masks + 32)));
    return high << 32 | low;
}

LP_INLINE vint min_int(vint a, vint b)
{
    return (vint)_mm256_min_epi32((__m256i)a, (__m256i)b);
}

LP_INLINE vint max_int(vint a, vint b)
{
    return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

LP_INLINE vfloat min_float(vfloat a, vfloat b)
{
    return _mm256_min_ps(a, b);
}

LP_INLINE vfloat max_float(vfloat a, vfloat b)
{
    return _mm256_max_ps(a, b);
}

LP_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c)
{
    return _mm256_fmadd_ps(a, b, c);
}

LP_INLINE vfloat load_float16(const uint16_t *halves)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)halves));
}

LP_INLINE void store_float16(uint16_t *halves, vfloat v)
{
    _mm_storeu_si128((__m128i *)halves, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

LP_INLINE vfloat swap_lanes(vfloat v, int stride)
{
    if (stride == 1)
        return _mm256_permute_ps(v, 0xb1);
    if (stride == 2)
        return _mm256_permute_ps(v, 0x4e);
    return _mm256_permute2f128_ps(v, v, 1);
}

LP_INLINE __m256i to_shorts(const vint *group)
{
    return _mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)group[0], (__m256i)group[1]),
                                    0xd8);
}

LP_INLINE void transpose_pair(vfloat *a, vfloat *b, int stride)
{
    vfloat x = *a, y = *b;
    if (stride == 1) {
        *a = _mm256_blend_ps(x, y, 0xaa);
        *b = _mm256_permute_ps(_mm256_blend_ps(y, x, 0xaa), 0xb1);
    } else if (stride == 2) {
        *a = _mm256_blend_ps(x, y, 0xcc);
        *b = _mm256_shuffle_ps(x, y, 0x4e);
    } else {
        *a = _mm256_blend_ps(x, y, 0xf0);
        *b = _mm256_permute2f128_ps(x, y, 0x21);
    }
}

/* A group's codes in fours, at the bottom of 64-bit lanes: the first, third, second and fourth. */
LP_INLINE __m256i to_quads(const vint *group, const struct packing *packing)
{
    __m256i gap = _mm256_set1_epi64x(packing->quad_gap);
    __m256i v = _mm256_packus_epi32((__m256i)group[0], (__m256i)group[1]);
    v = _mm256_mullo_epi16(v, _mm256_set1_epi32(packing->raise));
    v = _mm256_srlv_epi32(v, _mm256_set1_epi32(packing->pair_gap));
    return _mm256_srlv_epi64(_mm256_sllv_epi32(v, gap), gap);
}

LP_INLINE void pack_groups(const vint *codes, int groups, int width, uint8_t *bytes)
{
    const struct packing *packing = &packings[width];
    __m256i first = to_quads(codes, packing), last = to_quads(codes + 2 * (groups - 1), packing);
    __m256i even = _mm256_inserti128_si256(first, _mm256_castsi256_si128(last), 1);
    __m256i odd = _mm256_permute2x128_si256(first, last, 0x31);
    __m256i low = even | _mm256_sllv_epi64(odd, _mm256_set1_epi64x(packing->quad_bits));
    __m256i high = _mm256_srlv_epi64(odd, _mm256_set1_epi64x(packing->carry[1]));
    __m256i eights[] = {_mm256_unpacklo_epi64(low, high), _mm256_unpackhi_epi64(low, high)};
    for (int i = 0; i < 2; i++, bytes += width)
        _mm_storeu_si128((__m128i *)bytes, _mm256_castsi256_si128(eights[i]));
    for (int i = 0; groups == 2 && i < 2; i++, bytes += width)
        _mm_storeu_si128((__m128i *)bytes, _mm256_extracti128_si256(eights[i], 1));
}

LP_INLINE void pack_whole(const vint *group, int width, uint8_t *bytes)
{
    __m256i shorts = to_shorts(group);
    if (width == 16)
        _mm256_storeu_si256((__m256i *)bytes, shorts);
    else
        _mm_storeu_si128((__m128i *)bytes, _mm_packus_epi16(_mm256_castsi256_si128(shorts),
                                                            _mm256_extracti128_si256(shorts, 1)));
}

LP_INLINE void unpack_group(const uint8_t *bytes, int width, vint *group)
{
    const struct packing *packing = &packings[width];
    for (int i = 0; i < 2; i++, bytes += width) {
        __m256i v = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)bytes));
        v = _mm256_shuffle_epi8(v, _mm256_loadu_si256((const void *)packing->bytes));
        group[i] = (vint)_mm256_srlv_epi32(v, _mm256_loadu_si256((const void *)packing->offsets)) &
                   packing->mask;
    }
}

LP_INLINE void unpack_whole(const uint8_t *bytes, int width, vint *group)
{
    for (int i = 0; i < 2; i++, bytes += width)
        group[i] = (vint)(width == 16 ? _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)bytes))
                                      : _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)bytes)));
}

#define KERNELS lp_avx2_kernels
#include "codec/kernels/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
