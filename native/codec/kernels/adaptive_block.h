/* One block of `adaptive`, on a processor or a GPU. It is coded as it is or after a Hadamard
 * rotation, whichever has the lower scale, on a uniform grid with a width of its own. */
#ifndef LP_CODEC_KERNELS_ADAPTIVE_BLOCK_H
#define LP_CODEC_KERNELS_ADAPTIVE_BLOCK_H

#include "codec/kernels/adaptive_gain.h"
#include "codec/kernels/lanes.h"

enum {
    BLOCK_VECTORS = LP_ADAPTIVE_BLOCK / LANES,
    LARGEST_SCALE = LP_FLOAT_MAX >> LP_SCALE_SHIFT,
    ROTATION_LIMIT = (127 + 118) << 23, /* from this peak up, rotating back could overflow */
    LEAST_WIDTH_WITH_ZERO = 4,
};

/* The rotation's factors from position `at` of a block on: 1 / sqrt(32), with signs that spread a
 * constant or alternating block evenly. */
LP_INLINE vfloat rotation_factors(size_t at)
{
    vint signs = (vint)((vuint)all_ints(0x121d47b7) << (vuint)(lane_numbers() + (int32_t)at));
    return flip_signs(all_floats(0x1.6a09e6p-3F), signs);
}

LP_INLINE void apply_rotation_factors(vfloat *vectors, int blocks)
{
    UNROLLED for (int i = 0; i < blocks * BLOCK_VECTORS; i++)
    {
        vectors[i] *= rotation_factors((size_t)(i % BLOCK_VECTORS) * LANES);
    }
}

/* The Walsh-Hadamard transform of each of `blocks` blocks. It is its own inverse, times 32. */
LP_INLINE void hadamard(vfloat *vectors, int blocks)
{
    int count = blocks * BLOCK_VECTORS, pairs = count / 2;
    UNROLLED for (int stride = 1; stride < LANES; stride *= 2)
    {
        /* Without a comparison, compilers see that this is a constant. */
        vint upper = (vint)((vuint)lane_numbers() * (0x80000000U / (uint32_t)stride));
        vfloat signs = flip_signs(all_floats(1), upper);
        UNROLLED for (int i = 0; i < count; i++)
        {
            vectors[i] = multiply_add(vectors[i], signs, swap_lanes(vectors[i], stride));
        }
    }
    UNROLLED for (int stride = 1; stride < BLOCK_VECTORS; stride *= 2)
    {
        UNROLLED for (int pair = 0; pair < pairs; pair++)
        {
            int i = pair + (pair & -stride);
            vfloat lower = vectors[i], upper = vectors[i + stride];
            vectors[i] = lower + upper;
            vectors[i + stride] = lower - upper;
        }
    }
}

LP_INLINE void adaptive_rotate(const float *values, float *rotated)
{
    vfloat block[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++)
        block[i] = load(values + i * LANES);
    apply_rotation_factors(block, 1);
    hadamard(block, 1);
    for (size_t i = 0; i < BLOCK_VECTORS; i++)
        store(rotated + i * LANES, block[i]);
}

struct adaptive_choice {
    vint scale, peak; /* both 0 for a block that is not finite */
    vint symbol;      /* as if the top scale were the largest that there is */
};

/* How to code blocks whose largest magnitudes have the bits `plain`, and `turned` once rotated. */
LP_INLINE struct adaptive_choice adaptive_choose(vint plain, vint turned)
{
    /* At equal scales the rotated block has the finer grid, since it keeps no code for zero. */
    vint rotates = mask_of((turned - 1) >> LP_SCALE_SHIFT <= (plain - 1) >> LP_SCALE_SHIFT) &
                   mask_of(plain < ROTATION_LIMIT);
    vint finite = mask_of(plain < LP_FLOAT_INF), coded = finite & mask_of(plain != 0);
    vint scale = ((select_int(rotates, turned, plain) - 1) >> LP_SCALE_SHIFT) + 1;
    scale = min_int(scale, all_ints(LARGEST_SCALE)) & coded;
    vint symbol = 2 + 2 * (LARGEST_SCALE - scale) - rotates;
    return (struct adaptive_choice){scale, plain & finite,
                                    select_int(coded, symbol, ~finite & LP_SYMBOL_NAN)};
}

/* Adds to each lane how many of its values in a block are not zero. */
LP_INLINE vint adaptive_count_nonzero(vint counts, const float *block)
{
    UNROLLED for (size_t i = 0; i < LP_ADAPTIVE_BLOCK; i += LANES)
    {
        counts += min_int(magnitude_bits(load(block + i)), all_ints(1));
    }
    return counts;
}

LP_INLINE vint adaptive_final_symbol(vint chosen, int32_t top_scale)
{
    return chosen - (2 * (LARGEST_SCALE - top_scale) & mask_of(chosen > LP_SYMBOL_NAN));
}

LP_INLINE int32_t adaptive_symbol_width(int32_t largest_symbol)
{
    int32_t width = 0;
    while (largest_symbol >> width)
        width++;
    return width;
}

/* Where the batch of blocks at `first` stands in the order in which blocks are widened. */
LP_INLINE vint adaptive_ranks(vint symbol, size_t first)
{
    return (symbol & ~1) * (LP_LEVELS_PER_SCALE / 2) + (lane_numbers() + (int32_t)first);
}

/* Each octave of scale is worth a bit, so that all blocks have about the same step. */
LP_INLINE vint adaptive_widths_at(const struct lp_adaptive_plan *plan, vint rank, vint most)
{
    vint width = (plan->level + LP_LEVELS_PER_SCALE - rank) >> LP_LEVEL_SHIFT;
    return min_int(max_int(width, all_ints(plan->least_width)), most);
}

/* The widths of the batch of blocks at `first`. */
LP_INLINE vint adaptive_widths(const struct lp_adaptive_plan *plan, vint symbol, size_t first)
{
    return adaptive_widths_at(plan, adaptive_ranks(symbol, first),
                              all_ints(LP_ADAPTIVE_MAX_WIDTH)) &
           mask_of(symbol > LP_SYMBOL_NAN);
}

/* The grids of a batch of blocks: a code stands for (code - middle) * step. */
struct adaptive_grids {
    int32_t width[LANES];
    float step[LANES], middle[LANES], last[LANES];
};

LP_INLINE struct adaptive_grids adaptive_grids_at(const struct lp_adaptive_plan *plan, vint symbol,
                                                  size_t first, enum lp_rounding rounding)
{
    vint width = adaptive_widths(plan, symbol, first);
    vint top_bits = max_int(plan->top_scale + 1 - (symbol >> 1), all_ints(0));
    vfloat scale =
        from_bits(shift_left(min_int(top_bits, all_ints(LARGEST_SCALE)), LP_SCALE_SHIFT));

    /* Where it costs little, a block that is not rotated gives up a code to keep its zeros. */
    vint keeps_zeros = mask_of((symbol & 1) == 0) & mask_of(width >= LEAST_WIDTH_WITH_ZERO) &
                       -(int32_t)!plan->is_dense;
    vfloat last = to_float((all_ints(1) << width) - 1 + keeps_zeros), middle = last * 0.5F;

    /* Random rounding is unbiased only if the outer codes reach the scale. Rounding to nearest
     * may end half a step short of it, and narrow grids do best to clip a little too. */
    vfloat reach = all_floats(1), steps = max_float(middle, all_floats(0.5F));
    if (rounding == LP_NEAREST) {
        steps = middle + 0.5F;
        reach = select_float(mask_of(width == 4), all_floats(0.984375F), reach);
        reach = select_float(mask_of(width == 3), all_floats(0.9375F), reach);
        reach = select_float(mask_of(width == 2), all_floats(0.84375F), reach);
        reach = select_float(mask_of(width == 1), all_floats(0.71875F), reach);
    }
    vint step = min_int(bits_of(scale * (reach / steps)), all_ints(LP_FLOAT_MAX));
    step = max_int(step, all_ints(LP_FLOAT_MIN_NORMAL));
    step = min_int(bits_of(from_bits(step) * lp_adaptive_gain(plan->gain)), all_ints(LP_FLOAT_MAX));

    struct adaptive_grids grids;
    store_ints(grids.width, width);
    store(grids.step, from_bits(step));
    store(grids.middle, middle);
    store(grids.last, last);
    return grids;
}

/* What a product of two numbers of steps counts in lp_adaptive_sums; 0 without codes. */
LP_INLINE vfloat adaptive_weights(const struct lp_adaptive_plan *plan,
                                  const struct adaptive_grids *grids)
{
    vint has_codes = mask_of(load_ints(grids->width) > 0);
    vfloat share = from_bits(bits_of(load(grids->step)) & has_codes) / lp_adaptive_top(plan);
    return share * share * lp_float_power(LP_GAIN_SUM_SHIFT);
}

struct adaptive_products {
    vuint xe, xx;
};

/* Adds the nearest whole number to the weighted products: the last bits of a float that large. */
LP_INLINE void add_weighted(vuint *sums, vfloat products, float weight)
{
    vfloat offset = all_floats(0x1.8p23F);
    *sums += (vuint)bits_of(fused_multiply_add(products, all_floats(weight), offset));
    *sums -= (vuint)bits_of(offset);
}

LP_INLINE vfloat dot_of_two(const vfloat *a, const vfloat *b)
{
    return fused_multiply_add(a[0], b[0], a[1] * b[1]);
}

LP_INLINE void add_upper_half(vfloat *vectors, int half)
{
    UNROLLED for (int i = 0; i < half; i++)
    {
        vectors[i] += vectors[i + half];
    }
}

/* Rounds block `lane` of a batch, which is at `values` and starts at position `start`. For a gain
 * it adds to `products`, which are otherwise NULL. Returns its squared errors, in steps. */
LP_INLINE vfloat adaptive_round_block(const struct adaptive_grids *grids, size_t lane,
                                      float inverse, float weight, enum lp_rounding rounding,
                                      uint64_t noise, const float *values, size_t start,
                                      vint *codes, struct adaptive_products *products)
{
    float middle = grids->middle[lane], last = grids->last[lane];
    vfloat squares[BLOCK_VECTORS / 2];
    /* Floats are added 16 values apart, and the squares then 8 apart and so on, as fold_each() goes
     * on to do. So any number of lanes gives the same sums, of which a gain may cancel nearly all.
     */
    UNROLLED for (size_t pair = 0; pair < BLOCK_VECTORS / 2; pair++)
    {
        /* With its bits reversed, a GPU can add each square soon, and so free its register. */
        size_t first =
            LANES > 1 ? pair : (pair & 1) << 3 | (pair & 2) << 1 | (pair & 4) >> 1 | pair >> 3;
        vfloat x[2], e[2];
        UNROLLED for (size_t half = 0; half < 2; half++)
        {
            size_t i = first + half * (BLOCK_VECTORS / 2), at = start + i * LANES;
            x[half] = load(values + i * LANES) * inverse;
            vfloat steps = x[half] + middle, random = uniform(noise, at);
            vfloat within = clamp_positive(steps, last);
            codes[i] = rounding == LP_NEAREST ? to_nearest(within) : to_stochastic(within, random);
            e[half] = multiply_add(steps, all_floats(-1), to_float(codes[i]));
            if (rounding == LP_DITHER)
                e[half] += dither_offset(random);
        }
        if (products) {
            squares[first] = dot_of_two(e, e);
            add_weighted(&products->xe, dot_of_two(x, e), weight);
            add_weighted(&products->xx, dot_of_two(x, x), weight);
        } else { /* any order will do */
            squares[0] = pair > 0 ? multiply_add(e[0], e[0], squares[0]) : e[0] * e[0];
            squares[0] = multiply_add(e[1], e[1], squares[0]);
        }
    }
    if (!products)
        return squares[0];
    add_upper_half(squares, BLOCK_VECTORS / 4);
    add_upper_half(squares, BLOCK_VECTORS / 8);
    add_upper_half(squares, BLOCK_VECTORS / 16);
    add_upper_half(squares, BLOCK_VECTORS / 32);
    return squares[0];
}

/* The values of block `lane` of a batch, which starts at position `start`, as they were coded. */
LP_INLINE void adaptive_decode_block(const struct adaptive_grids *grids, size_t lane,
                                     enum lp_rounding rounding, uint64_t noise,
                                     const uint8_t *codes, size_t start, float *block)
{
    int width = grids->width[lane];
    float middle = grids->middle[lane], step = grids->step[lane];
    for (size_t first = 0; first < LP_ADAPTIVE_BLOCK; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        unpack_group(codes + first / 8 * (size_t)width, width, group);
        for (size_t i = 0; i < GROUP_VECTORS; i++) {
            vfloat steps = to_float(group[i]) - middle;
            if (rounding == LP_DITHER)
                steps += dither_offset(uniform(noise, start + first + i * LANES));
            store(block + first + i * LANES, steps * step);
        }
    }
}

/* Of one block, or of two side by side. */
LP_INLINE void adaptive_rotate_back(float *values, int blocks)
{
    vfloat vectors[2 * BLOCK_VECTORS];
    UNROLLED for (int i = 0; i < blocks * BLOCK_VECTORS; i++)
    {
        vectors[i] = load(values + i * LANES);
    }
    hadamard(vectors, blocks);
    apply_rotation_factors(vectors, blocks);
    UNROLLED for (int i = 0; i < blocks * BLOCK_VECTORS; i++)
    {
        store(values + i * LANES, vectors[i]);
    }
}

/* Delivers a finite block that has been decoded and rotated back, to position `at`. */
LP_INLINE void adaptive_deliver(const float *block, float limit, const float *addend, float *out,
                                size_t at)
{
    for (size_t i = 0; i < LP_ADAPTIVE_BLOCK; i += LANES)
        deliver(clamp(load(block + i), limit), addend, out, at + i);
}

#endif
