/* The operations of lanes.h on one lane, which make the kernels plain C. */
#ifndef LP_CODEC_KERNELS_SCALAR_H
#define LP_CODEC_KERNELS_SCALAR_H

#include "codec/kernels/bit_stream.h"
#include "codec/kernels/one_lane.h"

enum { MAX_CODE_WIDTH = 32 };

LP_INLINE vint to_nearest(vfloat v)
{
    /* The sum has no bits left for a fraction, so it rounds, with ties to even. */
    return (int32_t)((v + 0x1.8p52) - 0x1.8p52);
}

LP_INLINE vint to_truncated(vfloat v)
{
    return (int32_t)v;
}

LP_INLINE uint32_t lane_bits(vint mask)
{
    return (uint32_t)mask & 1;
}

LP_INLINE uint64_t byte_bits(const uint8_t *masks)
{
    uint64_t bits = 0;
    for (int i = 0; i < 64; i++)
        bits |= (uint64_t)(masks[i] & 1) << i;
    return bits;
}

LP_INLINE vfloat min_float(vfloat a, vfloat b)
{
    return LP_MIN(a, b);
}

LP_INLINE vfloat max_float(vfloat a, vfloat b)
{
    return LP_MAX(a, b);
}

LP_INLINE vfloat load_float16(const uint16_t *halves)
{
    return lp_from_float16(*halves);
}

LP_INLINE void store_float16(uint16_t *halves, vfloat v)
{
    *halves = lp_to_float16(v);
}

LP_INLINE void pack_groups(const vint *codes, int groups, int width, uint8_t *bytes)
{
    lp_pack_codes((const uint32_t *)codes, (size_t)groups * LP_GROUP, width, bytes);
}

LP_INLINE void unpack_group(const uint8_t *bytes, int width, vint *group)
{
    lp_unpack_codes(bytes, LP_GROUP, width, (uint32_t *)group);
}

LP_INLINE void pack_whole(const vint *group, int width, uint8_t *bytes)
{
    for (int i = 0; i < LP_GROUP; i++, bytes += width / 8)
        memcpy(bytes, &group[i], (size_t)width / 8);
}

LP_INLINE void unpack_whole(const uint8_t *bytes, int width, vint *group)
{
    for (int i = 0; i < LP_GROUP; i++)
        group[i] = width == 8 ? bytes[i] : bytes[2 * i] | bytes[2 * i + 1] << 8;
}

#endif
