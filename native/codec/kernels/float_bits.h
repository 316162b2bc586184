/* Floats as their bit patterns. For magnitudes, the order of the patterns is that of the values. */
#ifndef LP_CODEC_KERNELS_FLOAT_BITS_H
#define LP_CODEC_KERNELS_FLOAT_BITS_H

#include <stdint.h>
#include <string.h>

#include "base/util.h"

/* For what must be inlined to be fast: its arguments are often constants. */
#define LP_INLINE static inline LP_PORTABLE __attribute__((always_inline, unused))

/* For short loops whose counter must become a constant. */
#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("unroll 1")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#endif

enum {
    LP_FLOAT_MIN_NORMAL = 0x00800000,
    LP_FLOAT_MAX = 0x7f7fffff,
    LP_FLOAT_INF = 0x7f800000, /* also the mask of the exponent */
    LP_FLOAT_NAN = 0x7fc00000, /* the canonical one */
    LP_FLOAT_MAGNITUDE = 0x7fffffff,
};

LP_INLINE uint32_t lp_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LP_INLINE float lp_float_from(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LP_INLINE uint64_t lp_double_bits(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LP_INLINE double lp_double_from(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* 2^exponent, for exponents from -149 to 127. */
LP_INLINE float lp_float_power(int exponent)
{
    return lp_float_from(exponent >= -126 ? (uint32_t)(exponent + 127) << 23
                                          : 1U << (exponent + 149));
}

/* 2^exponent, for exponents from -1022 to 1023. */
LP_INLINE double lp_double_power(int exponent)
{
    return lp_double_from((uint64_t)(exponent + 1023) << 52);
}

LP_INLINE float lp_canonical_float(float value)
{
    return value == value ? value : lp_float_from(LP_FLOAT_NAN);
}

LP_INLINE double lp_canonical_double(double value)
{
    return value == value ? value : lp_double_from(UINT64_C(0x7ff8) << 48);
}

LP_INLINE float lp_finite_or_zero(float value)
{
    uint32_t bits = lp_float_bits(value);
    return lp_float_from(bits & -(uint32_t)((bits & LP_FLOAT_INF) != LP_FLOAT_INF));
}

/* Error feedback: what a residual becomes after a rounding. */
LP_INLINE float lp_residual_with(float residual, float error, float factor)
{
    return lp_finite_or_zero(residual + error * factor);
}

LP_INLINE float lp_from_bfloat16(uint32_t half)
{
    return lp_float_from(half << 16);
}

LP_INLINE uint16_t lp_to_bfloat16(float value)
{
    uint32_t bits = lp_float_bits(lp_canonical_float(value));
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* These two make every NaN canonical. */
LP_INLINE float lp_from_float16(uint32_t half)
{
    uint32_t code = half & 0x7fff, sign = (half & 0x8000) << 16;
    if (code >= 0x7c00)
        return lp_float_from(code == 0x7c00 ? sign | LP_FLOAT_INF : LP_FLOAT_NAN);
    if (code < 0x400)
        return lp_float_from(sign | lp_float_bits((float)code * 0x1p-24F));
    return lp_float_from(sign | ((code << 13) + ((127 - 15) << 23)));
}

LP_INLINE uint16_t lp_to_float16(float value)
{
    uint32_t bits = lp_float_bits(value) & LP_FLOAT_MAGNITUDE;
    uint32_t sign = lp_float_bits(value) >> 16 & 0x8000;
    if (bits > LP_FLOAT_INF)
        return 0x7e00;
    /* Adding a half rounds to multiples of 2^-24, the step of the subnormals. */
    if (bits < lp_float_bits(0x1p-14F))
        return (uint16_t)(sign | (lp_float_bits(lp_float_from(bits) + 0.5F) - lp_float_bits(0.5F)));
    uint32_t code = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    return (uint16_t)(sign | (code < 0x7c00 ? code : 0x7c00));
}

/* Magnitudes above float16's largest, up to `reach`, become that largest. */
LP_INLINE float lp_saturate_float16(float value, float reach)
{
    const float largest = 65504;
    float magnitude = lp_float_from(lp_float_bits(value) & LP_FLOAT_MAGNITUDE);
    if (magnitude > largest && magnitude <= reach)
        return value < 0 ? -largest : largest;
    return value;
}

#endif
