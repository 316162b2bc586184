/* The kernels of adaptive:atol: plain loops over one block, which the compiler vectorizes. They
 * compute in float64 for every type. */
#ifndef LP_CODEC_KERNELS_GRID_H
#define LP_CODEC_KERNELS_GRID_H

#include "codec/kernels/loops.h"

enum { PLANE_WIDTH = 16, GRID_GROUPS = LP_GRID_BLOCK / LP_GROUP };

/* Adding this rounds to a whole number, which then is in the sum's lowest bits. */
static const double whole_bias = 0x1.8p52;

LP_INLINE void store_wide(lpcoll_dtype wide, void *values, size_t i, double value)
{
    if (wide == LPCOLL_FLOAT32)
        ((float *)values)[i] = (float)value;
    else
        ((double *)values)[i] = value;
}

static void grid_peaks(lpcoll_dtype wide, const void *values, size_t blocks, double *peaks)
{
    for (size_t block = 0; block < blocks; block++) {
        size_t start = block * LP_GRID_BLOCK;
        if (wide == LPCOLL_FLOAT32) {
            int32_t peak = 0;
            NOT_UNROLLED for (size_t i = 0; i < LP_GRID_BLOCK; i++)
            {
                int32_t bits = (int32_t)lp_float_bits(((const float *)values)[start + i]);
                peak = LP_MAX(peak, bits & INT32_MAX);
            }
            peaks[block] = lp_float_from((uint32_t)peak);
        } else {
            int64_t peak = 0;
            NOT_UNROLLED for (size_t i = 0; i < LP_GRID_BLOCK; i++)
            {
                int64_t bits = (int64_t)lp_double_bits(((const double *)values)[start + i]);
                peak = LP_MAX(peak, bits & INT64_MAX);
            }
            peaks[block] = lp_double_from((uint64_t)peak);
        }
    }
}

LP_INLINE void draw_offsets(uint64_t noise, size_t start, float *offsets)
{
    for (size_t i = 0; i < LP_GRID_BLOCK; i += LANES)
        store(offsets + i, dither_offset(uniform(noise, start + i)));
}

LP_INLINE void pack_planes(const int64_t *biased, int64_t least, int width, uint8_t *bytes)
{
    for (int done = 0; done < width; done += PLANE_WIDTH) {
        int32_t plane[LP_GRID_BLOCK];
        for (size_t i = 0; i < LP_GRID_BLOCK; i++)
            plane[i] = (int32_t)((uint64_t)(biased[i] - least) >> done) & 0xffff;
        vint vectors[LP_GRID_BLOCK / LANES];
        memcpy(vectors, plane, sizeof plane);
        pack_groups(vectors, GRID_GROUPS, LP_MIN(width - done, PLANE_WIDTH),
                    bytes + lp_grid_code_bytes(done));
    }
}

LP_INLINE void add_planes(const uint8_t *bytes, int width, double *steps)
{
    for (int done = 0; done < width; done += PLANE_WIDTH) {
        int of_plane = LP_MIN(width - done, PLANE_WIDTH);
        vint vectors[LP_GRID_BLOCK / LANES];
        for (size_t group = 0; group < GRID_GROUPS; group++, bytes += LP_GROUP / 8 * of_plane)
            unpack_group(bytes, of_plane, vectors + group * GROUP_VECTORS);
        int32_t plane[LP_GRID_BLOCK];
        memcpy(plane, vectors, sizeof plane);
        for (size_t i = 0; i < LP_GRID_BLOCK; i++)
            steps[i] += plane[i] * lp_double_power(done);
    }
}

LP_INLINE struct lp_grid_block grid_encode_as(struct lp_grid grid, const void *restrict values,
                                              size_t start, uint8_t *codes, void *restrict errors)
{
    float offsets[LP_GRID_BLOCK] = {0};
    if (grid.rounding != LP_NEAREST)
        draw_offsets(grid.noise, start, offsets);
    int64_t biased[LP_GRID_BLOCK], least = INT64_MAX, most = 0;
    NOT_UNROLLED for (size_t i = 0; i < LP_GRID_BLOCK; i++)
    {
        double value = wide_value(grid.wide, values, start + i), steps = value * grid.inverse;
        double sum = (grid.rounding == LP_NEAREST ? steps : steps - offsets[i]) + whole_bias;
        double rounded = sum - whole_bias;
        if (grid.rounding == LP_DITHER)
            rounded += offsets[i];
        store_wide(grid.wide, errors, start + i, value - rounded * grid.step);
        biased[i] = (int64_t)lp_double_bits(sum);
        least = LP_MIN(least, biased[i]);
        most = LP_MAX(most, biased[i]);
    }
    int width = lp_bit_width((uint64_t)(most - least));
    pack_planes(biased, least, width, codes);
    return (struct lp_grid_block){least - (int64_t)lp_double_bits(whole_bias), width};
}

LP_INLINE void grid_decode_as(struct lp_grid grid, struct lp_grid_block block, const uint8_t *codes,
                              size_t start, void *out)
{
    double steps[LP_GRID_BLOCK];
    for (size_t i = 0; i < LP_GRID_BLOCK; i++)
        steps[i] = (double)block.base;
    add_planes(codes, block.width, steps);
    if (grid.rounding == LP_DITHER) {
        float offsets[LP_GRID_BLOCK];
        draw_offsets(grid.noise, start, offsets);
        for (size_t i = 0; i < LP_GRID_BLOCK; i++)
            steps[i] += offsets[i];
    }
    for (size_t i = 0; i < LP_GRID_BLOCK; i++)
        store_wide(grid.wide, out, start + i, steps[i] * grid.step);
}

LP_INLINE struct lp_grid grid_with(struct lp_grid grid, lpcoll_dtype wide,
                                   enum lp_rounding rounding)
{
    grid.wide = wide;
    grid.rounding = rounding;
    return grid;
}

/* Each type and rounding gets a copy in which they are constants. */
#define WITH_ROUNDING(function, grid, wide, ...)                                                   \
    ((grid)->rounding == LP_NEAREST ? function(grid_with(*(grid), wide, LP_NEAREST), __VA_ARGS__)  \
     : (grid)->rounding == LP_DITHER                                                               \
         ? function(grid_with(*(grid), wide, LP_DITHER), __VA_ARGS__)                              \
         : function(grid_with(*(grid), wide, LP_STOCHASTIC), __VA_ARGS__))

static struct lp_grid_block grid_encode(const struct lp_grid *grid, const void *values,
                                        size_t start, uint8_t *codes, void *errors)
{
    if (grid->wide == LPCOLL_FLOAT32)
        return WITH_ROUNDING(grid_encode_as, grid, LPCOLL_FLOAT32, values, start, codes, errors);
    return WITH_ROUNDING(grid_encode_as, grid, LPCOLL_FLOAT64, values, start, codes, errors);
}

static void grid_decode(const struct lp_grid *grid, struct lp_grid_block block,
                        const uint8_t *codes, size_t start, void *out)
{
    if (grid->wide == LPCOLL_FLOAT32)
        WITH_ROUNDING(grid_decode_as, grid, LPCOLL_FLOAT32, block, codes, start, out);
    else
        WITH_ROUNDING(grid_decode_as, grid, LPCOLL_FLOAT64, block, codes, start, out);
}

#endif
