/* The stages of NVFP4. A thread takes one block of values at a time. */
#ifndef LP_CUDA_KERNELS_NVFP4_H
#define LP_CUDA_KERNELS_NVFP4_H

#include "codec/kernels/nvfp4_block.h"
#include "cuda/kernels/packed.h"

/* It follows the blocks' scales, and need not be aligned. */
LP_INLINE uint8_t *global_scale_bytes(void)
{
    return after_codes() + packed_sizes(LP_NVFP4_SCALE_BYTES).scales;
}

LP_INLINE float fetched_global_scale(void)
{
    uint32_t bits = 0;
    UNROLLED for (unsigned i = 0; i < sizeof bits; i++)
    {
        bits |= (uint32_t)global_scale_bytes()[i] << 8 * i;
    }
    return lp_float_from(bits);
}

LP_INLINE bool nvfp4_fetch(uint64_t payload, uint32_t bytes)
{
    struct lp_packed_sizes sizes = packed_sizes(LP_NVFP4_SCALE_BYTES);
    sizes.scales += sizeof(float);
    return packed_fetch(payload, bytes, sizes) && lp_nvfp4_is_valid(fetched_global_scale());
}

/* The largest finite magnitude. All threads must call it. */
LP_INLINE float tile_peak(void)
{
    uint32_t quads = (tile_count() + 3) / 4;
    int32_t peak = 0;
    NOT_UNROLLED for (uint32_t index = thread_index(); index < quads; index += LP_JOB_THREADS)
    {
        struct lp_quad quad = *tile_quad(index);
        UNROLLED for (int j = 0; j < 4; j++)
        {
            peak = max_int(peak, magnitude_bits(lp_finite_or_zero(quad.value[j])));
        }
    }
    return from_bits(block_max(peak));
}

LP_INLINE void nvfp4_encode_as(enum lp_rounding rounding, float factor, struct errors *errors)
{
    NOT_UNROLLED for (uint32_t start = thread_index() * LP_GROUP; start < tile_count();
                      start += ROUND_VALUES)
    {
        float group[LP_GROUP];
        read_run(start, LP_GROUP, group);
        struct minifloat_batch batch;
        float unit =
            nvfp4_prepare(batch_peaks(group, 0, LP_GROUP, LP_GROUP), factor, rounding, &batch);
        after_codes()[start / LP_GROUP] = (uint8_t)batch.stored[0];
        float squares = nvfp4_encode_block(rounding, run_noise(block_memory()->job.key, start),
                                           &batch, 0, group, 0, group_codes(start, LP_NVFP4_WIDTH));
        add_batch_errors(errors, &squares, unit);
    }
}

LP_INLINE void nvfp4_decode_as(enum lp_rounding rounding, uint64_t key, enum landing landing)
{
    float global_scale = fetched_global_scale();
    NOT_UNROLLED for (uint32_t start = thread_index() * LP_GROUP; start < tile_count();
                      start += ROUND_VALUES)
    {
        float group[LP_GROUP];
        uint8_t stored = after_codes()[start / LP_GROUP];
        nvfp4_decode_block(rounding, run_noise(key, start), stored,
                           nvfp4_unit(stored, global_scale), group_codes(start, LP_NVFP4_WIDTH), 0,
                           NULL, group);
        land_run(start, LP_GROUP, group, landing);
    }
}

STAGE void nvfp4_choose_rounding(void)
{
    if (job_rounding() != LP_NEAREST || job_codec()->bias != LP_BIAS_AVOIDED)
        return;
    float factor = lp_nvfp4_factor(tile_peak());
    struct minifloat_batch batch;
    nvfp4_prepare(sampled_peak(), factor, LP_NEAREST, &batch);
    struct bias_sums own = {0, 0, 0};
    nvfp4_add_to_sample(&own, finite_magnitude_bits(value_or_zero(sampled_position())),
                        batch.inverse[0]);
    round_at_random_if(nvfp4_is_biased(totals_of_threads(own)));
}

STAGE void nvfp4_encode(void)
{
    float factor = lp_nvfp4_factor(tile_peak());
    if (thread_index() < sizeof(float))
        global_scale_bytes()[thread_index()] =
            (uint8_t)(lp_float_bits(1 / factor) >> 8 * thread_index());
    struct lp_packed_sizes sizes = packed_sizes(LP_NVFP4_SCALE_BYTES);
    set_payload_bytes(sizes.codes, sizes.scales + sizeof(float));

    struct errors errors = {{0}};
    if (job_rounding() == LP_NEAREST)
        nvfp4_encode_as(LP_NEAREST, factor, &errors);
    else if (job_rounding() == LP_STOCHASTIC)
        nvfp4_encode_as(LP_STOCHASTIC, factor, &errors);
    else if (job_rounding() == LP_STOCHASTIC_BY_VALUE)
        nvfp4_encode_as(LP_STOCHASTIC_BY_VALUE, factor, &errors);
    else
        nvfp4_encode_as(LP_DITHER, factor, &errors);
    finish_encoding(total_error(&errors));
}

STAGE void nvfp4_decode(uint64_t key, enum landing landing)
{
    if (job_rounding() == LP_DITHER)
        nvfp4_decode_as(LP_DITHER, key, landing);
    else
        nvfp4_decode_as(LP_NEAREST, key, landing);
    sync_block();
}

#endif
