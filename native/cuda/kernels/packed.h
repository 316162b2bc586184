/* The stages of integer and float formats. A thread takes one group of values at a time. */
#ifndef LP_CUDA_KERNELS_PACKED_H
#define LP_CUDA_KERNELS_PACKED_H

#include <assert.h>

#include "codec/kernels/integer_bias.h"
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

/* Over each run of `threads`, a power of two. The whole warp must call these. */
LP_INLINE int32_t largest_of_threads(int32_t value, uint32_t threads)
{
    for (uint32_t distance = 1; distance < threads; distance *= 2)
        value = max_int(value, warp_read(value, lane_index() ^ distance));
    return value;
}

LP_INLINE int32_t sum_of_threads(int32_t value, uint32_t threads)
{
    for (uint32_t distance = 1; distance < threads; distance *= 2)
        value += warp_read(value, lane_index() ^ distance);
    return value;
}

/* Reads the group at `start`, if the tile has it. Returns the bits of the largest magnitude in its
 * block. The whole warp must call it. */
LP_INLINE int32_t read_group(uint32_t start, float *group)
{
    read_run(start, LP_GROUP, group);
    int32_t peak = start < tile_count() ? batch_peaks(group, 0, LP_GROUP, LP_GROUP) : 0;
    return largest_of_threads(peak, job_block() / LP_GROUP);
}

LP_INLINE bool starts_block(uint32_t start)
{
    return start % job_block() == 0;
}

/* ---- The sample ---- */

static_assert(SAMPLE_GROUPS * LP_GROUP == LP_JOB_THREADS, "a thread for each value of the sample");

LP_INLINE uint32_t sampled_position(void)
{
    return sample_start(thread_index() / LP_GROUP, tile_count()) + thread_index() % LP_GROUP;
}

LP_INLINE float value_or_zero(uint32_t at)
{
    return at < tile_count() ? *tile_value(at) : 0;
}

/* The bits of the largest magnitude in the block of the thread's value. All must call it. */
LP_INLINE int32_t sampled_peak(void)
{
    uint32_t first = sampled_position() / job_block() * job_block() + thread_index() % LP_GROUP;
    int32_t peak = 0;
    NOT_UNROLLED for (uint32_t at = first; at < first + job_block(); at += LP_GROUP)
    {
        peak = max_int(peak, magnitude_bits(value_or_zero(at)));
    }
    return largest_of_threads(peak, LP_GROUP);
}

LP_INLINE struct bias_totals totals_of_threads(struct bias_sums own)
{
    int32_t xe = block_running_sum(own.xe).total, xx = block_running_sum(own.xx).total;
    return (struct bias_totals){xe, block_running_sum(own.xe_squares).total, xx};
}

/* Random rounding decodes as rounding to nearest does. All threads must call it. */
LP_INLINE void round_at_random_if(bool is_biased)
{
    if (thread_index() == 0 && is_biased)
        block_memory()->job.codec.rounding = LP_STOCHASTIC_BY_VALUE;
    sync_block();
}

/* ---- Integers ---- */

LP_INLINE uint16_t *integer_scale_at(uint32_t start)
{
    return (uint16_t *)after_codes() + start / job_block();
}

LP_INLINE enum integer_remedy job_remedy(void)
{
    return integer_remedy_for(job_width(), job_block(), job_rounding(),
                              (enum lp_bias)job_codec()->bias);
}

/* Leaves the job its gains only if the tile would have a bias. */
STAGE void integer_choose_remedy(void)
{
    if (job_remedy() != WITH_GAINS || always_has_gains(job_width(), job_block()))
        return;
    struct bias_sums own = {0, 0, 0};
    integer_add_to_sample(&own, job_width(), value_or_zero(sampled_position()), sampled_peak());
    bool is_biased = integer_is_biased(job_width(), totals_of_threads(own));
    if (thread_index() == 0 && !is_biased)
        block_memory()->job.codec.bias = LP_BIAS_BY_FORMAT;
    sync_block();
}

/* For the block of the group at `start`. The whole warp must call these. */
LP_INLINE int32_t step_with_gain(uint32_t start, const float *group, int32_t step, int width)
{
    struct gain_sums sums = {0, 0};
    float inverse = 1 / integer_unit(step);
    UNROLLED for (int i = 0; i < LP_GROUP; i++)
    {
        float value = start < tile_count() ? group[i] : 0;
        add_to_gain(&sums, integer_steps(value * inverse, step != LP_FLOAT_NAN, width), width,
                    job_block());
    }
    int32_t xc = sum_of_threads(sums.xc, job_block() / LP_GROUP);
    return integer_step_with_gain(step, width, xc, sum_of_threads(sums.xe, job_block() / LP_GROUP));
}

LP_INLINE bool is_flat(uint32_t start, const float *group, int32_t peak)
{
    int32_t uneven = 0;
    UNROLLED for (int i = 0; i < LP_GROUP; i++)
    {
        uneven = max_int(uneven, unevenness(group[i], peak));
    }
    return largest_of_threads(start < tile_count() ? uneven : 0, job_block() / LP_GROUP) == 0;
}

LP_INLINE void integer_encode_as(int width, enum lp_rounding rounding, enum integer_remedy remedy,
                                 struct errors *errors)
{
    NOT_UNROLLED for (uint32_t start = thread_index() * LP_GROUP; warp_has_values(start);
                      start += ROUND_VALUES)
    {
        float group[LP_GROUP];
        int32_t peak = read_group(start, group), step = integer_step(peak, width, rounding);
        bool is_exact =
            remedy == KEEPING_FLAT_BLOCKS && is_flat(start, group, peak) && flat_step(peak, width);
        step = is_exact ? flat_step(peak, width) : step;
        int32_t stored = remedy == WITH_GAINS ? step_with_gain(start, group, step, width) : step;
        if (start >= tile_count())
            continue;
        if (starts_block(start))
            *integer_scale_at(start) = (uint16_t)(stored >> 16);
        float unit = integer_unit(step), inverse = 1 / unit;
        float gain = remedy == WITH_GAINS ? from_bits(stored) * inverse : 1;
        float squares = integer_encode_block(
            group, 0, LP_GROUP, step, inverse, gain, width, is_exact ? LP_NEAREST : rounding,
            run_noise(block_memory()->job.key, start), group_codes(start, width));
        if (!is_exact)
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
    bool is_plain = job_rounding() == LP_NEAREST && job_remedy() == NO_REMEDY;
    if (is_plain && job_width() == 8)
        integer_encode_as(8, LP_NEAREST, NO_REMEDY, &errors);
    else if (is_plain && job_width() == 4)
        integer_encode_as(4, LP_NEAREST, NO_REMEDY, &errors);
    else
        integer_encode_as(job_width(), job_rounding(), job_remedy(), &errors);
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

STAGE void minifloat_choose_rounding(void)
{
    if (!minifloat_needs_sample(job_format(), (enum lp_bias)job_codec()->bias))
        return;
    int32_t peak = sampled_peak();
    int32_t bits = minifloat_sampled_bits(job_format(), value_or_zero(sampled_position()), peak);
    struct bias_sums own = {0, 0, 0};
    minifloat_add_to_sample(&own, job_format(), 0, bits, peak, block_max(bits));
    struct minifloat format = job_format();
    round_at_random_if(minifloat_is_biased(format, totals_of_threads(own)));
}

STAGE void minifloat_encode(void)
{
    struct minifloat format = job_format();
    if (job_codec()->bias == LP_BIAS_AVOIDED)
        format = minifloat_in_sum(format, job_codec()->log2_terms);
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
