/* The operations of lanes.h that are the same for plain C and for a thread of a GPU. */
#ifndef LP_CODEC_KERNELS_ONE_LANE_H
#define LP_CODEC_KERNELS_ONE_LANE_H

#include "base/util.h"
#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"

enum { LANES = 1 };
typedef float vfloat;
typedef int32_t vint;
typedef uint32_t vuint;

LP_INLINE vfloat all_floats(float value)
{
    return value;
}

LP_INLINE vint mask_of(vint comparison)
{
    return -comparison;
}

LP_INLINE vfloat to_float(vint v)
{
    return (float)v;
}

LP_INLINE vint select_int(vint mask, vint chosen, vint otherwise)
{
    return mask ? chosen : otherwise;
}

LP_INLINE vint min_int(vint a, vint b)
{
    return LP_MIN(a, b);
}

LP_INLINE vint max_int(vint a, vint b)
{
    return LP_MAX(a, b);
}

/* Never reached: there is no second lane. */
LP_INLINE void transpose_pair(const vfloat *a, const vfloat *b, int stride)
{
    (void)a;
    (void)b;
    (void)stride;
}

LP_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c)
{
    return a * b + c;
}

LP_INLINE vfloat swap_lanes(vfloat v, int stride)
{
    (void)stride;
    return v;
}

#endif
