/* The stages of integer and float formats. A thread takes one group of values at a time. */
#ifndef LP_CUDA_KERNELS_PACKED_H
#define LP_CUDA_KERNELS_PACKED_H

#include <assert.h>

#include "codec/kernels/integer_block.h"
#include "codec/kernels/minifloat_bias.h"
#include "codec/packed.h"
#include "cuda/kernels/payload.h"

enum { ROUND_VALUES = LP_JOB_THREADS * LP_GROUP };

LP_INLINE int job_width(void)
{
    return job_codec()->width;
}

LP_INLINE uint32_t job_block(void)
{
    return 1U << job_codec()->block_shift;
}

LP_INLINE struct lp_packed_sizes packed_sizes(uint32_t scale_bytes)
{
    return lp_packed_sizes_of(job_width(), job_block(), scale_bytes, tile_count());
}

LP_INLINE bool packed_fetch(uint64_t payload, uint32_t bytes, struct lp_packed_sizes sizes)
{
    if (bytes != sizes.codes + sizes.scales)
        return false;
    /* A whole tile's scales follow its codes here too, and then one round of loads gets both. */
    bool is_whole = sizes.codes == job_codec()->code_capacity;
    block_copy(shared_codes(), global_memory(payload), is_whole ? bytes : sizes.codes);
    if (!is_whole)
        block_copy(after_codes(), global_memory(payload + sizes.codes), sizes.scales);
    sync_block();
    return true;
}

LP_INLINE void packed_finish(const struct errors *errors, uint32_t scale_bytes)
{
    struct lp_packed_sizes sizes = packed_sizes(scale_bytes);
    set_payload_bytes(sizes.codes, sizes.scales);
    finish_encoding(total_error(errors));
}

LP_INLINE uint8_t *group_codes(uint32_t start, int width)
{
    return shared_codes() + start / 8 * width;
}

LP_INLINE bool warp_has_values(uint32_t start)
{
    return start - lane_index() * LP_GROUP < tile_count();
}

/* Reads the group at `start`, if the tile has it. Returns the bits of the largest magnitude in its
 * block. The whole warp must call it. */
LP_INLINE int32_t read_group(uint32_t start, float *group)
{
    read_run(start, LP_GROUP, group);
    int32_t peak = start < tile_count() ? batch_peaks(group, 0, LP_GROUP, LP_GROUP) : 0;
    for (uint32_t distance = 1; distance < job_block() / LP_GROUP; distance *= 2)
        peak = max_int(peak, warp_read(peak, lane_index() ^ distance));
    return peak;
}

LP_INLINE bool starts_block(uint32_t start)
{
    return start % job_block() == 0;
}

/* ---- Integers ---- */

LP_INLINE uint16_t *integer_scale_at(uint32_t start)
{
    return (uint16_t *)after_codes() + start / job_block();
}

LP_INLINE void integer_encode_as(int width, enum lp_rounding rounding, struct errors *errors)
{
    NOT_UNROLLED for (uint32_t start = thread_index() * LP_GROUP; warp_has_values(start);
                      start += ROUND_VALUES)
    {
        float group[LP_GROUP];
        int32_t step = integer_step(read_group(start, group), width, rounding);
        if (start >= tile_count())
            continue;
        if (starts_block(start))
            *integer_scale_at(start) = (uint16_t)(step >> 16);
        float unit = integer_unit(step);
        float squares = integer_encode_block(group, 0, LP_GROUP, step, 1 / unit, width, rounding,
                                             run_noise(block_memory()->job.key, start),
                                             group_codes(start, width));
        add_batch_errors(errors, &squares, unit);
    }
}

LP_INLINE void integer_decode_as(int width, bool dither, uint64_t key, enum landing landing)
{
    NOT_UNROLLED for (uint32_t start = thread_index() * LP_GROUP; start < tile_count();
                      start += ROUND_VALUES)
    {
        float group[LP_GROUP];
        integer_decode_block(group_codes(start, width), 0, LP_GROUP, *integer_scale_at(start),
                             width, dither, run_noise(key, start), NULL, group);
        land_run(start, LP_GROUP, group, landing);
    }
}

LP_INLINE bool integer_fetch(uint64_t payload, uint32_t bytes)
{
    return packed_fetch(payload, bytes, packed_sizes(LP_INTEGER_SCALE_BYTES));
}

/* The common cases get copies in which their parameters are constants. */
STAGE void integer_encode(void)
{
    struct errors errors = {{0}};
    if (job_rounding() == LP_NEAREST && job_width() == 8)
        integer_encode_as(8, LP_NEAREST, &errors);
    else if (job_rounding() == LP_NEAREST && job_width() == 4)
        integer_encode_as(4, LP_NEAREST, &errors);
    else
        integer_encode_as(job_width(), job_rounding(), &errors);
    packed_finish(&errors, LP_INTEGER_SCALE_BYTES);
}

STAGE void integer_decode(uint64_t key, enum landing landing)
{
    bool dither = job_rounding() == LP_DITHER;
    if (!dither && job_width() == 8)
        integer_decode_as(8, false, key, landing);
    else if (!dither && job_width() == 4)
        integer_decode_as(4, false, key, landing);
    else
        integer_decode_as(job_width(), dither, key, landing);
    sync_block();
}

/* ---- Floats ---- */

LP_INLINE struct minifloat job_format(void)
{
    return minifloat_of(job_width(), job_codec()->mantissa_bits,
                        (enum lp_scaling)job_codec()->scaling, job_rounding());
}

LP_INLINE bool is_plain_e4m3(struct minifloat format)
{
    return format.width == 8 && format.mantissa_bits == 3 && format.scaling == LP_SCALE_BLOCK &&
           format.rounding == LP_NEAREST;
}

LP_INLINE uint8_t *minifloat_scale_at(uint32_t start)
{
    return after_codes() + start / job_block();
}

LP_INLINE void minifloat_encode_as(struct minifloat format, struct errors *errors)
{
    NOT_UNROLLED for (uint32_t start = thread_index() * LP_GROUP; warp_has_values(start);
                      start += ROUND_VALUES)
    {
        float group[LP_GROUP];
        struct minifloat_batch batch;
        float unit = minifloat_prepare(format, read_group(start, group), 0, &batch), squares = 0;
        if (start >= tile_count())
            continue;
        if (format.has_blocks && starts_block(start))
            *minifloat_scale_at(start) = (uint8_t)batch.stored[0];
        struct lp_pass pass = {.noise = run_noise(block_memory()->job.key, start)};
        uint8_t *codes = group_codes(start, format.width);
        if (batch.stored[0] == SCALE_NAN)
            clear_codes(format.width, codes, 0, LP_GROUP);
        else
            squares = minifloat_encode_block(format, pass, &batch, 0, group, 0, LP_GROUP, codes);
        add_batch_errors(errors, &squares, unit);
    }
}

LP_INLINE void minifloat_decode_as(struct minifloat format, uint64_t key, enum landing landing)
{
    NOT_UNROLLED for (uint32_t start = thread_index() * LP_GROUP; start < tile_count();
                      start += ROUND_VALUES)
    {
        float group[LP_GROUP];
        int exponent = format.has_blocks ? *minifloat_scale_at(start) - SCALE_BIAS : 0;
        minifloat_decode_block(format, group_codes(start, format.width), 0, LP_GROUP, exponent,
                               run_noise(key, start), NULL, group);
        land_run(start, LP_GROUP, group, landing);
    }
}

LP_INLINE bool minifloat_fetch(uint64_t payload, uint32_t bytes)
{
    return packed_fetch(payload, bytes, packed_sizes(job_format().has_blocks));
}

static_assert(SAMPLE_GROUPS * LP_GROUP == LP_JOB_THREADS, "a thread for each value of the sample");

/* Where the job is to avoid a bias, and the tile would have one, makes its rounding random. That
 * decodes as rounding to nearest does. */
STAGE void minifloat_choose_rounding(void)
{
    if (!needs_sample(job_format(), (enum lp_bias)job_codec()->bias))
        return;
    uint32_t at = sample_start(thread_index() / LP_GROUP, tile_count()) + thread_index() % LP_GROUP;
    int32_t bits = at < tile_count() ? finite_magnitude_bits(*tile_value(at)) : 0;
    struct bias_sums own = {0, 0, 0};
    add_to_sample(&own, job_format(), 0, bits, block_max(bits));
    int32_t xe = block_running_sum(own.xe).total, xx = block_running_sum(own.xx).total;
    int32_t xe_squares = block_running_sum(own.xe_squares).total;
    if (thread_index() == 0 && is_biased(job_format(), xe, xe_squares, xx))
        block_memory()->job.codec.rounding = LP_STOCHASTIC;
    sync_block();
}

STAGE void minifloat_encode(void)
{
    struct minifloat format = job_format();
    format.saturates &= job_codec()->bias != LP_BIAS_AVOIDED;
    struct errors errors = {{0}};
    if (is_plain_e4m3(format))
        minifloat_encode_as(minifloat_of(8, 3, LP_SCALE_BLOCK, LP_NEAREST), &errors);
    else
        minifloat_encode_as(format, &errors);
    packed_finish(&errors, job_format().has_blocks);
}

STAGE void minifloat_decode(uint64_t key, enum landing landing)
{
    if (is_plain_e4m3(job_format()))
        minifloat_decode_as(minifloat_of(8, 3, LP_SCALE_BLOCK, LP_NEAREST), key, landing);
    else
        minifloat_decode_as(job_format(), key, landing);
    sync_block();
}

#endif
