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
#include "codec/kernels/x86.h"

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

LP_INLINE void pack_group(const vint *group, int width, uint8_t *bytes)
{
    pack_shorts(_mm512_cvtepi32_epi16((__m512i)*group), width, bytes);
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
    __m512i v = _mm512_broadcast_i32x4(load_bytes(bytes));
    v = _mm512_mask_broadcast_i32x4(v, 0xff00, load_bytes(bytes + width));
    v = _mm512_shuffle_epi8(v, _mm512_broadcast_i32x8(load_eight(packing->bytes)));
    v = _mm512_srlv_epi32(v, _mm512_broadcast_i32x8(load_eight(packing->offsets)));
    *group = (vint)v & packing->mask;
}

LP_INLINE void unpack_whole(const uint8_t *bytes, int width, vint *group)
{
    *group = (vint)(width == 16 ? _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)bytes))
                                : _mm512_cvtepu8_epi32(load_bytes(bytes)));
}

#define KERNELS lp_avx512_kernels
#include "codec/kernels/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
