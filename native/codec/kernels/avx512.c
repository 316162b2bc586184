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
    vint first_bit = (vint){0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7} * width;
    __m512i halves = _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(load_bytes(bytes)), 0xff00,
                                                 load_bytes(bytes + width));
    vint around = (vint)_mm512_shuffle_epi8(halves, (__m512i)bytes_around(first_bit));
    *group = around >> (first_bit & 7) & ((1 << width) - 1);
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
