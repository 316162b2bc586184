/* The kernel of lp_sketch_add. */
#ifndef LP_CODEC_KERNELS_SKETCH_H
#define LP_CODEC_KERNELS_SKETCH_H

#include "codec/arith.h"
#include "codec/kernels/lanes.h"

enum {
    /* One random number has the signs of this many values in a sum. */
    SKETCH_STRIDE = 16 * LP_SKETCH_SUMS,
};

/* `count` is a multiple of LP_SKETCH_SUMS, up to SKETCH_STRIDE. */
LP_INLINE void sketch_rows(const float *values, size_t count, uint64_t key, size_t at, float *sums)
{
    vint signs[LP_SKETCH_SUMS / LANES];
    vfloat totals[LP_SKETCH_SUMS / LANES];
    UNROLLED for (size_t i = 0; i < LP_LENGTH(totals); i++)
    {
        signs[i] = shift_left(to_truncated(uniform(key, at + i * LANES) * 0x1p24F), 8);
        totals[i] = load(sums + i * LANES);
    }
    for (size_t row = 0; row < count; row += LP_SKETCH_SUMS) {
        UNROLLED for (size_t i = 0; i < LP_LENGTH(totals); i++)
        {
            totals[i] += flip_signs(load(values + row + i * LANES), signs[i]);
            signs[i] = shift_left(signs[i], 1);
        }
    }
    UNROLLED for (size_t i = 0; i < LP_LENGTH(totals); i++)
    {
        store(sums + i * LANES, totals[i]);
    }
}

static void sketch_add(const float *values, size_t count, uint64_t key, float *sums)
{
    size_t whole = count - count % LP_SKETCH_SUMS;
    for (size_t at = 0; at < whole; at += SKETCH_STRIDE)
        sketch_rows(values + at, LP_MIN(whole - at, (size_t)SKETCH_STRIDE), key, at, sums);
    if (whole < count) {
        float rest[LP_SKETCH_SUMS] = {0};
        memcpy(rest, values + whole, (count - whole) * sizeof *rest);
        sketch_rows(rest, LP_SKETCH_SUMS, key, whole, sums);
    }
}

#endif
