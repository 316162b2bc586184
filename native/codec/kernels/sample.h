/* Whether rounding a tile to nearest would bias it, on a processor or a GPU.
 *
 * Values that lie close together round the same way, and small ones beside a large one all round to
 * zero. Each remedy has a cost, so a tile gets it only if a sample of its values shows the need.
 * The sample's sums are whole numbers, and so the same in any order. */
#ifndef LP_CODEC_KERNELS_SAMPLE_H
#define LP_CODEC_KERNELS_SAMPLE_H

#include "codec/kernels/lanes.h"

enum {
    SAMPLE_GROUPS = 32,
    SAMPLE_XE_SHIFT = 11, /* plus the precision */
    SAMPLE_XX_SHIFT = 20,
    MOST_SAMPLE_XE = 2047, /* so that the sum of the squares fits */
};

/* Of magnitudes x, in a unit above them all, and of their errors e. */
struct bias_sums {
    vint xe, xe_squares, xx;
};

struct bias_totals {
    int64_t xe, xe_squares, xx;
};

/* Where group `index` of the sample starts, which is beyond a tile that is too short for it. */
LP_INLINE size_t sample_start(size_t index, size_t count)
{
    size_t stride = LP_MAX(lp_divide_up(count, LP_GROUP) / SAMPLE_GROUPS, (size_t)1);
    return (index * stride + index % stride) * LP_GROUP;
}

/* On a processor. A GPU has a thread for each value. */
struct sample {
    size_t count;
    float values[SAMPLE_GROUPS * LP_GROUP];
    int32_t peaks[SAMPLE_GROUPS]; /* the bits of the largest magnitude in each group's block */
};

LP_INLINE void take_sample(const float *values, size_t count, size_t block, struct sample *sample)
{
    size_t groups = LP_MIN(count / LP_GROUP, (size_t)SAMPLE_GROUPS), end = 0;
    int32_t peak = 0;
    sample->count = groups * LP_GROUP;
    memset(sample->peaks, 0, sizeof sample->peaks);
    for (size_t index = 0; index < groups; index++) {
        size_t start = sample_start(index, count);
        if (start >= end) {
            size_t first = start & ~(block - 1);
            end = LP_MIN(first + block, count);
            vint peaks = all_ints(0);
            for (size_t at = first; at < end; at += LANES)
                peaks = max_int(peaks, magnitude_bits(load(values + at)));
            peak = largest_lane(peaks);
        }
        sample->peaks[index] = peak;
        memcpy(sample->values + index * LP_GROUP, values + start, LP_GROUP * sizeof *values);
    }
}

LP_INLINE vint finite_magnitude_bits(vfloat values)
{
    vint bits = magnitude_bits(values);
    return bits & mask_of(bits < LP_FLOAT_INF);
}

/* The format's `precision` is a number of bits: its errors are below 2^-precision. */
LP_INLINE void add_to_sample(struct bias_sums *sums, int precision, vfloat x, vfloat e)
{
    vint xe =
        to_nearest(clamp(x * e * lp_float_power(SAMPLE_XE_SHIFT + precision), MOST_SAMPLE_XE));
    sums->xe += xe;
    sums->xe_squares += xe * xe;
    sums->xx += to_nearest(x * x * lp_float_power(SAMPLE_XX_SHIFT));
}

LP_INLINE struct bias_totals totals_of_lanes(struct bias_sums sums)
{
    return (struct bias_totals){sum_of_lanes(sums.xe), sum_of_lanes(sums.xe_squares),
                                sum_of_lanes(sums.xx)};
}

/* Whether the values grow or shrink by more than 2^-bits of themselves. */
LP_INLINE bool changes_by(struct bias_totals totals, int precision, int bits)
{
    int64_t xe = totals.xe < 0 ? -totals.xe : totals.xe;
    return xe << (SAMPLE_XX_SHIFT - SAMPLE_XE_SHIFT + bits) > totals.xx << precision;
}

/* By more than 1/256, and by as many standard errors as the root of `variances`. */
LP_INLINE bool shows_bias(struct bias_totals totals, int precision, int variances)
{
    return changes_by(totals, precision, 8) &&
           totals.xe * totals.xe > variances * totals.xe_squares;
}

#endif
