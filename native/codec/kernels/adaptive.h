/* The kernels of `adaptive`. Each block is coded as it is or after a Hadamard rotation, whichever
 * has the lower peak, on a uniform grid with a width of its own. */
#ifndef LP_CODEC_KERNELS_ADAPTIVE_H
#define LP_CODEC_KERNELS_ADAPTIVE_H

#include "codec/kernels/lanes.h"

enum {
    BLOCK_VECTORS = LP_ADAPTIVE_BLOCK / LANES,
    BATCH_VALUES = LANES * LP_ADAPTIVE_BLOCK,
    INTERLEAVED = LANES >= 4 ? LANES / 4 : 1,
    LARGEST_SCALE = LP_FLOAT_MAX >> LP_SCALE_SHIFT,
    ROTATION_LIMIT = (127 + 118) << 23, /* from this peak up, rotating back could overflow */
    LEAST_WIDTH_WITH_ZERO = 4,
    RUN_BLOCKS = 64, /* decoded at a time, within the first-level cache */
};

/* The rotation's factors from position `at` of a block on: 1 / sqrt(32), with signs that spread a
 * constant or alternating block evenly. */
LP_INLINE vfloat rotation_factors(size_t at)
{
    vint signs = (vint)((vuint)all_ints(0x121d47b7) << (vuint)(lane_numbers() + (int32_t)at));
    return flip_signs(all_floats(0x1.6a09e6p-3F), signs);
}

/* The Walsh-Hadamard transform of each of `blocks` blocks. It is its own inverse, times 32. */
LP_INLINE void hadamard(vfloat *vectors, int blocks)
{
    int count = blocks * BLOCK_VECTORS, pairs = count / 2;
    UNROLLED for (int stride = 1; stride < LANES; stride *= 2)
    {
        vint upper = mask_of((lane_numbers() & stride) != 0);
        UNROLLED for (int i = 0; i < count; i++)
        {
            vectors[i] = swap_lanes(vectors[i], stride) + flip_signs(vectors[i], upper);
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

/* One transform is a long chain of dependent steps, so INTERLEAVED blocks go side by side. */
LP_INLINE void adaptive_rotate(const float *values, float *rotated)
{
    vfloat vectors[INTERLEAVED * BLOCK_VECTORS];
    for (size_t i = 0; i < LP_LENGTH(vectors); i++)
        vectors[i] = load(values + i * LANES) * rotation_factors(i % BLOCK_VECTORS * LANES);
    hadamard(vectors, INTERLEAVED);
    for (size_t i = 0; i < LP_LENGTH(vectors); i++)
        store(rotated + i * LANES, vectors[i]);
}

LP_INLINE int32_t largest_lane(vint v)
{
    int32_t lanes[LANES], largest = 0;
    store_ints(lanes, v);
    for (size_t i = 0; i < LANES; i++)
        largest = LP_MAX(largest, lanes[i]);
    return largest;
}

static void adaptive_survey(const float *values, float *rotated, struct lp_adaptive_plan *plan)
{
    size_t padded = lp_round_up(plan->count, LP_GROUP);
    vint top = all_ints(0), limit = all_ints(0), widest = all_ints(0);
    for (size_t first = 0; first < padded; first += LANES) {
        size_t start = first * LP_ADAPTIVE_BLOCK, end = start + BATCH_VALUES;
        for (size_t at = start; at < end; at += INTERLEAVED * LP_ADAPTIVE_BLOCK)
            adaptive_rotate(values + at, rotated + at);
        vint plain = batch_peaks(values + start, 0, LP_ADAPTIVE_BLOCK, BATCH_VALUES);
        vint turned = batch_peaks(rotated + start, 0, LP_ADAPTIVE_BLOCK, BATCH_VALUES);
        vint rotates = mask_of(turned < plain) & mask_of(plain < ROTATION_LIMIT);
        vint finite = mask_of(plain < LP_FLOAT_INF), coded = finite & mask_of(plain != 0);
        vint scale = ((select_int(rotates, turned, plain) - 1) >> LP_SCALE_SHIFT) + 1;
        scale = min_int(scale, all_ints(LARGEST_SCALE)) & coded;
        top = max_int(top, scale);
        limit = max_int(limit, plain & finite);
        /* Until the top is known, symbols count from the largest scale that there is. */
        vint symbol = 2 + 2 * (LARGEST_SCALE - scale) - rotates;
        store_ints(plan->symbols + first, select_int(coded, symbol, ~finite & LP_SYMBOL_NAN));
    }
    plan->top_scale = largest_lane(top);
    plan->limit = lp_float_from((uint32_t)largest_lane(limit));

    int32_t excess = 2 * (LARGEST_SCALE - plan->top_scale);
    for (size_t first = 0; first < padded; first += LANES) {
        vint symbol = load_ints(plan->symbols + first);
        symbol -= excess & mask_of(symbol > LP_SYMBOL_NAN);
        store_ints(plan->symbols + first, symbol);
        widest = max_int(widest, symbol);
    }
    plan->symbol_width = 0;
    for (int32_t rest = largest_lane(widest); rest; rest >>= 1)
        plan->symbol_width++;
}

/* The widths of the batch of blocks at `first`. Each octave of scale is worth a bit, so that all
 * blocks have about the same step. */
LP_INLINE vint adaptive_widths(const struct lp_adaptive_plan *plan, size_t first)
{
    vint symbol = load_ints(plan->symbols + first);
    vint rank = (symbol & ~1) * (LP_LEVELS_PER_SCALE / 2) + (lane_numbers() + (int32_t)first);
    vint width = (plan->level + LP_LEVELS_PER_SCALE - rank) >> LP_LEVEL_SHIFT;
    width = min_int(max_int(width, all_ints(plan->least_width)), all_ints(LP_ADAPTIVE_MAX_WIDTH));
    return width & mask_of(symbol > LP_SYMBOL_NAN);
}

static size_t adaptive_code_bytes(const struct lp_adaptive_plan *plan)
{
    vint sums = all_ints(0);
    for (size_t first = 0; first < plan->count; first += LANES)
        sums += adaptive_widths(plan, first);
    int32_t lanes[LANES], total = 0;
    store_ints(lanes, sums);
    for (size_t i = 0; i < LANES; i++)
        total += lanes[i];
    return (size_t)total * LP_ADAPTIVE_BLOCK / 8;
}

/* The grids of a batch of blocks: a code stands for (code - middle) * step. */
struct adaptive_grids {
    int32_t width[LANES];
    float step[LANES], middle[LANES], last[LANES];
};

LP_INLINE struct adaptive_grids adaptive_grids_at(const struct lp_adaptive_plan *plan, size_t first,
                                                  enum lp_rounding rounding)
{
    vint symbol = load_ints(plan->symbols + first), width = adaptive_widths(plan, first);
    vint top_bits = max_int(plan->top_scale + 1 - (symbol >> 1), all_ints(0));
    vfloat scale =
        from_bits(shift_left(min_int(top_bits, all_ints(LARGEST_SCALE)), LP_SCALE_SHIFT));

    /* Where it costs little, a block that is not rotated gives up a code to keep its zeros. */
    vint keeps_zeros = mask_of((symbol & 1) == 0) & mask_of(width >= LEAST_WIDTH_WITH_ZERO);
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

    struct adaptive_grids grids;
    store_ints(grids.width, width);
    store(grids.step, from_bits(max_int(step, all_ints(LP_FLOAT_MIN_NORMAL))));
    store(grids.middle, middle);
    store(grids.last, last);
    return grids;
}

/* Rounds block `lane` of a batch, which starts at position `start`. Returns its squared errors, in
 * steps. */
LP_INLINE vfloat adaptive_round_block(const struct adaptive_grids *grids, size_t lane,
                                      float inverse, enum lp_rounding rounding, uint64_t noise,
                                      const float *values, size_t start, vint *codes)
{
    float middle = grids->middle[lane], last = grids->last[lane];
    vfloat squares[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++) {
        size_t at = start + i * LANES;
        vfloat steps = load(values + at) * inverse + middle, random = uniform(noise, at);
        vfloat within = min_float(max_float(steps, all_floats(0)), all_floats(last));
        codes[i] = rounding == LP_NEAREST ? to_nearest(within) : to_stochastic(within, random);
        vfloat error = to_float(codes[i]) - steps;
        if (rounding == LP_DITHER)
            error += dither_offset(random);
        squares[i] = i ? squares[i - 1] + error * error : error * error;
    }
    return squares[BLOCK_VECTORS - 1];
}

LP_INLINE double adaptive_encode_as(const struct lp_adaptive_plan *plan, enum lp_rounding rounding,
                                    uint64_t noise, const float *values, const float *rotated,
                                    uint8_t *codes)
{
    const float *sources[] = {values, rotated};
    struct errors errors = {0};
    for (size_t first = 0; first < plan->count; first += LANES) {
        struct adaptive_grids grids = adaptive_grids_at(plan, first, rounding);
        float inverses[LANES];
        store(inverses, 1 / load(grids.step));
        vfloat squares[LANES];
        vint rounded[LANES][BLOCK_VECTORS];
        for (size_t lane = 0; lane < LANES; lane++) {
            size_t start = (first + lane) * LP_ADAPTIVE_BLOCK;
            const float *source = sources[plan->symbols[first + lane] & 1];
            prefetch(values, start + LP_TILE_VALUES);
            squares[lane] = all_floats(0);
            if (grids.width[lane] > 0)
                squares[lane] = adaptive_round_block(&grids, lane, inverses[lane], rounding, noise,
                                                     source, start, rounded[lane]);
        }
        /* Two loops with short chains of dependent steps are faster than one with a long one. */
        for (size_t lane = 0; lane < LANES; lane++) {
            int width = grids.width[lane];
            prefetch(values, (first + lane) * LP_ADAPTIVE_BLOCK + LP_TILE_VALUES + LP_GROUP);
            if (width > 0)
                pack_groups(rounded[lane], LP_ADAPTIVE_BLOCK / LP_GROUP, width, codes);
            codes += width * LP_ADAPTIVE_BLOCK / 8;
        }
        add_batch_errors(&errors, squares, load(grids.step));
    }
    return total_error(&errors);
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

LP_INLINE void adaptive_rotate_back(float *values)
{
    vfloat block[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++)
        block[i] = load(values + i * LANES);
    hadamard(block, 1);
    for (size_t i = 0; i < BLOCK_VECTORS; i++)
        store(values + i * LANES, block[i] * rotation_factors(i * LANES));
}

/* Decodes blocks `start` to `end` into `run`, which is padded to whole batches. Returns the codes
 * that follow. The rotated blocks are listed and turned back afterwards, since a branch on each
 * could not be predicted. */
LP_INLINE const uint8_t *adaptive_decode_run(const struct lp_adaptive_plan *plan, size_t start,
                                             size_t end, enum lp_rounding rounding, uint64_t noise,
                                             const uint8_t *codes, float *run, const float *out)
{
    float *rotated[RUN_BLOCKS];
    size_t rotated_count = 0;
    for (size_t first = start; first < end; first += LANES) {
        struct adaptive_grids grids = adaptive_grids_at(plan, first, rounding);
        for (size_t lane = 0; lane < LANES; lane++, run += LP_ADAPTIVE_BLOCK) {
            prefetch(out, (first + lane + RUN_BLOCKS) * LP_ADAPTIVE_BLOCK);
            prefetch(out, (first + lane + RUN_BLOCKS) * LP_ADAPTIVE_BLOCK + LP_GROUP);
            if (grids.width[lane] == 0) {
                deliver_constant(0, NULL, run, 0, LP_ADAPTIVE_BLOCK);
                continue;
            }
            adaptive_decode_block(&grids, lane, rounding, noise, codes,
                                  (first + lane) * LP_ADAPTIVE_BLOCK, run);
            codes += grids.width[lane] * LP_ADAPTIVE_BLOCK / 8;
            rotated[rotated_count] = run;
            rotated_count += plan->symbols[first + lane] & 1;
        }
    }
    for (size_t i = 0; i < rotated_count; i++)
        adaptive_rotate_back(rotated[i]);
    return codes;
}

LP_INLINE void adaptive_decode_as(const struct lp_adaptive_plan *plan, enum lp_rounding rounding,
                                  uint64_t noise, const uint8_t *codes, const float *addend,
                                  float *out)
{
    _Alignas(64) float run[RUN_BLOCKS * LP_ADAPTIVE_BLOCK];
    float limit = plan->limit;
    for (size_t start = 0; start < plan->count; start += RUN_BLOCKS) {
        size_t end = LP_MIN(start + RUN_BLOCKS, plan->count);
        codes = adaptive_decode_run(plan, start, end, rounding, noise, codes, run, out);
        for (size_t block = start; block < end; block++) {
            size_t at = block * LP_ADAPTIVE_BLOCK;
            const float *values = run + (block - start) * LP_ADAPTIVE_BLOCK;
            if (plan->symbols[block] == LP_SYMBOL_NAN) {
                deliver_constant(lp_float_from(LP_FLOAT_NAN), addend, out, at,
                                 at + LP_ADAPTIVE_BLOCK);
                continue;
            }
            for (size_t i = 0; i < LP_ADAPTIVE_BLOCK; i += LANES)
                deliver(clamp(load(values + i), limit), addend, out, at + i);
        }
    }
}

static double adaptive_encode(const struct lp_adaptive_plan *plan, enum lp_rounding rounding,
                              uint64_t noise, const float *values, const float *rotated,
                              uint8_t *codes)
{
    if (rounding == LP_NEAREST)
        return adaptive_encode_as(plan, LP_NEAREST, noise, values, rotated, codes);
    return adaptive_encode_as(plan, rounding, noise, values, rotated, codes);
}

static void adaptive_decode(const struct lp_adaptive_plan *plan, enum lp_rounding rounding,
                            uint64_t noise, const uint8_t *codes, const float *addend, float *out)
{
    if (rounding == LP_NEAREST)
        adaptive_decode_as(plan, LP_NEAREST, noise, codes, addend, out);
    else
        adaptive_decode_as(plan, rounding, noise, codes, addend, out);
}

static void pack(const int32_t *codes, size_t count, int width, uint8_t *bytes)
{
    for (size_t first = 0; first < count; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        memcpy(group, codes + first, sizeof group);
        pack_groups(group, 1, width, bytes + first / 8 * (size_t)width);
    }
}

static void unpack(const uint8_t *bytes, size_t count, int width, int32_t *codes)
{
    for (size_t first = 0; first < count; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        unpack_group(bytes + first / 8 * (size_t)width, width, group);
        memcpy(codes + first, group, sizeof group);
    }
}

#endif
