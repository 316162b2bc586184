/* The operations of lanes.h for NEON, which every 64-bit Arm processor has. */
#include "codec/kernels/kernels.h"

#ifdef __aarch64__

#include <arm_neon.h>

enum { LANES = 4 };
#include "codec/kernels/vector.h"

LP_INLINE vint to_nearest(vfloat v)
{
    return vcvtnq_s32_f32(v);
}

LP_INLINE vint select_int(vint mask, vint chosen, vint otherwise)
{
    return vbslq_s32((vuint)mask, chosen, otherwise);
}

LP_INLINE uint32_t lane_bits(vint mask)
{
    return vaddvq_u32((vuint)mask & (vuint){1, 2, 4, 8});
}

LP_INLINE uint64_t byte_bits(const uint8_t *masks)
{
    uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201U));
    uint8x16_t low = vpaddq_u8(vld1q_u8(masks) & weights, vld1q_u8(masks + 16) & weights);
    uint8x16_t high = vpaddq_u8(vld1q_u8(masks + 32) & weights, vld1q_u8(masks + 48) & weights);
    uint8x16_t fours = vpaddq_u8(low, high);
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(fours, fours)), 0);
}

LP_INLINE vint min_int(vint a, vint b)
{
    return vminq_s32(a, b);
}

LP_INLINE vint max_int(vint a, vint b)
{
    return vmaxq_s32(a, b);
}

LP_INLINE vfloat min_float(vfloat a, vfloat b)
{
    return vminq_f32(a, b);
}

LP_INLINE vfloat max_float(vfloat a, vfloat b)
{
    return vmaxq_f32(a, b);
}

LP_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c)
{
    return vfmaq_f32(c, a, b);
}

LP_INLINE vfloat load_float16(const uint16_t *halves)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

LP_INLINE void store_float16(uint16_t *halves, vfloat v)
{
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}

LP_INLINE vfloat swap_lanes(vfloat v, int stride)
{
    return stride == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2);
}

LP_INLINE void transpose_pair(vfloat *a, vfloat *b, int stride)
{
    vfloat x = *a, y = *b;
    *a = stride == 1 ? vtrn1q_f32(x, y) : vcombine_f32(vget_low_f32(x), vget_low_f32(y));
    *b = stride == 1 ? vtrn2q_f32(x, y) : vcombine_f32(vget_high_f32(x), vget_high_f32(y));
}

LP_INLINE uint16x8_t to_shorts(const vint *codes)
{
    return vuzp1q_u16(vreinterpretq_u16_s32(codes[0]), vreinterpretq_u16_s32(codes[1]));
}

LP_INLINE void pack_groups(const vint *codes, int groups, int width, uint8_t *bytes)
{
    for (int i = 0; i < 2 * groups; i++, codes += 2, bytes += width) {
        vuint even = (vuint)vuzp1q_s32(codes[0], codes[1]),
              odd = (vuint)vuzp2q_s32(codes[0], codes[1]);
        uint64x2_t quads = vreinterpretq_u64_u32(even | odd << width);
        quads = (quads & UINT32_MAX) | quads >> 32 << 2 * width;
        /* A negative count shifts right, and one of 64 either way gives 0. */
        int64x2_t counts = {4 * width, 4 * width - 64};
        uint64x2_t upper = vshlq_u64(vdupq_laneq_u64(quads, 1), counts);
        vst1q_u8(bytes, vreinterpretq_u8_u64(vsetq_lane_u64(0, quads, 1) | upper));
    }
}

LP_INLINE void pack_whole(const vint *group, int width, uint8_t *bytes)
{
    uint8x16_t lower = vreinterpretq_u8_u16(to_shorts(group));
    uint8x16_t upper = vreinterpretq_u8_u16(to_shorts(group + 2));
    if (width == 16) {
        vst1q_u8(bytes, lower);
        vst1q_u8(bytes + 16, upper);
    } else {
        vst1q_u8(bytes, vuzp1q_u8(lower, upper));
    }
}

LP_INLINE void unpack_group(const uint8_t *bytes, int width, vint *group)
{
    const struct packing *packing = &packings[width];
    for (int i = 0; i < 4; i++) {
        uint8x16_t order = vreinterpretq_u8_s32(vld1q_s32(packing->bytes + i % 2 * 4));
        vint around = vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(bytes + i / 2 * width), order));
        group[i] = around >> vld1q_s32(packing->offsets + i % 2 * 4) & packing->mask;
    }
}

LP_INLINE void unpack_whole(const uint8_t *bytes, int width, vint *group)
{
    for (int i = 0; i < 4; i += 2, bytes += width) {
        uint16x8_t shorts =
            width == 16 ? vreinterpretq_u16_u8(vld1q_u8(bytes)) : vmovl_u8(vld1_u8(bytes));
        group[i] = (vint)vmovl_u16(vget_low_u16(shorts));
        group[i + 1] = (vint)vmovl_high_u16(shorts);
    }
}

#define KERNELS lp_neon_kernels
#include "codec/kernels/table.h"

#endif
