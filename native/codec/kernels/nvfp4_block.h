/* One block of NVFP4, on a processor or a GPU: 16 E2M1 codes, times an E4M3 scale, times a float32
 * global scale. The operations and their order are those of NVIDIA's recipe, since ties are common
 * in 16-bit input, and another order would round them differently. */
#ifndef LP_CODEC_KERNELS_NVFP4_BLOCK_H
#define LP_CODEC_KERNELS_NVFP4_BLOCK_H

#include "codec/kernels/minifloat_block.h"
#include "codec/kernels/sample.h"
#include "codec/nvfp4.h"

enum { NVFP4_SCALE_NAN = 0x7f, NVFP4_PRECISION = 2 };

LP_INLINE struct minifloat nvfp4_elements(enum lp_rounding rounding)
{
    return minifloat_of(LP_NVFP4_WIDTH, 1, LP_SCALE_MX, rounding);
}

LP_INLINE struct minifloat nvfp4_scales(void)
{
    return minifloat_of(8, 3, LP_SCALE_BLOCK, LP_NEAREST);
}

/* Of magnitudes. */
LP_INLINE vfloat at_most(vfloat v, float limit)
{
    return from_bits(min_int(bits_of(v), bits_of(all_floats(limit))));
}

/* What the codes of blocks with these finite E4M3 scales are multiplied by. */
LP_INLINE vfloat nvfp4_unit(vint stored, float global_scale)
{
    return minifloat_value(nvfp4_scales(), stored, all_floats(0)) * global_scale;
}

/* As minifloat_prepare. `factor` is lp_nvfp4_factor(). */
LP_INLINE vfloat nvfp4_prepare(vint peak, float factor, enum lp_rounding rounding,
                               struct minifloat_batch *batch)
{
    vfloat wanted = at_most(at_most(from_bits(peak), FLT_MAX) / 6 * factor, 448);
    struct rounded nearest = minifloat_quantize(nvfp4_scales(), bits_of(wanted), all_floats(0));
    vint stored = nearest.code;
    if (rounding != LP_NEAREST) /* a peak that saturated would be biased */
        stored -= mask_of(nearest.value < wanted);
    vfloat unit = nvfp4_unit(stored, 1 / factor);
    vint error_unit = max_int(min_int(peak >> 23, all_ints(253)), all_ints(1));

    store_ints(batch->peak, peak);
    store_ints(batch->stored,
               select_int(mask_of(peak < LP_FLOAT_INF), stored, all_ints(NVFP4_SCALE_NAN)));
    store(batch->scale, unit);
    store(batch->inverse, select_float(mask_of(unit > 0), at_most(1 / unit, FLT_MAX), unit));
    store(batch->per_unit, from_e8m0(2 * SCALE_BIAS - error_unit));
    return from_e8m0(error_unit);
}

/* `bits` are finite magnitudes of a block, and `inverse` is what nvfp4_prepare() gave it. */
LP_INLINE void nvfp4_add_to_sample(struct bias_sums *sums, vint bits, float inverse)
{
    vfloat x = at_most(from_bits(bits) * inverse, 8);
    struct rounded nearest =
        minifloat_quantize(nvfp4_elements(LP_NEAREST), bits_of(at_most(x, 6)), all_floats(0));
    add_to_sample(sums, NVFP4_PRECISION, x / 8, (nearest.value - x) / 8);
}

LP_INLINE bool nvfp4_is_biased(struct bias_totals totals)
{
    return shows_bias(totals, NVFP4_PRECISION, 12);
}

/* Encodes the block at `start`, as block `lane` of the batch. Returns its squared errors. */
LP_INLINE vfloat nvfp4_encode_block(enum lp_rounding rounding, uint64_t noise,
                                    const struct minifloat_batch *batch, size_t lane,
                                    const float *values, size_t start, uint8_t *codes)
{
    if (batch->stored[lane] == NVFP4_SCALE_NAN) {
        clear_codes(LP_NVFP4_WIDTH, codes, start, start + LP_GROUP);
        return all_floats(0);
    }
    struct lp_pass pass = {.noise = noise};
    return minifloat_encode_block(nvfp4_elements(rounding), pass, batch, lane, values, start,
                                  start + LP_GROUP, codes);
}

/* `unit` is nvfp4_unit() of `stored`, if that is finite. */
LP_INLINE void nvfp4_decode_block(enum lp_rounding rounding, uint64_t noise, uint8_t stored,
                                  float unit, const uint8_t *codes, size_t start,
                                  const float *addend, float *out)
{
    if (stored >= NVFP4_SCALE_NAN) {
        deliver_constant(lp_float_from(LP_FLOAT_NAN), addend, out, start, start + LP_GROUP);
        return;
    }
    vint group[GROUP_VECTORS];
    get_group(codes, start, LP_NVFP4_WIDTH, group);
    for (size_t i = 0; i < GROUP_VECTORS; i++) {
        size_t at = start + i * LANES;
        vfloat value =
            minifloat_decode_codes(nvfp4_elements(rounding), group[i], unit, uniform(noise, at));
        /* A peak at the end of float32's range may round beyond it. */
        deliver(clamp(value, FLT_MAX), addend, out, at);
    }
}

#endif
