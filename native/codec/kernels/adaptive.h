/* The kernels of `adaptive`: loops over adaptive_block.h. */
#ifndef LP_CODEC_KERNELS_ADAPTIVE_H
#define LP_CODEC_KERNELS_ADAPTIVE_H

#include "codec/kernels/adaptive_block.h"

/* Kernels take blocks in runs, and make several short loops over each: a processor looks too few
 * instructions ahead to overlap the turns of one long loop. */
enum {
    RUN_BLOCKS = 64, /* as many as a set of them has bits */
    RUN_VALUES = RUN_BLOCKS * LP_ADAPTIVE_BLOCK,
    INTERLEAVED = LANES >= 4 ? LANES / 4 : 1,
    PACKED_TOGETHER = LANES >= 4 ? 4 : 1,
    PREFETCH_CODE_BYTES = 1024,
    MAX_RUN_BYTES = RUN_VALUES * LP_ADAPTIVE_MAX_WIDTH / 8,
};

/* `runs` has the address of each LP_RUN_VALUES. */
LP_INLINE float *block_in(const void *const *runs, size_t block)
{
    enum { BLOCKS = LP_RUN_VALUES / LP_ADAPTIVE_BLOCK };
    return (float *)runs[block / BLOCKS] + block % BLOCKS * LP_ADAPTIVE_BLOCK;
}

/* A cache line for each block, so that memory is busy all the time. `lines` divides `first`. */
LP_INLINE void prefetch_upcoming(const void *const *upcoming, size_t first, size_t lines)
{
    enum { LINE_BYTES = 64, LINES = LP_RUN_VALUES * sizeof(float) / LINE_BYTES };
    const void *start = lp_address_after(upcoming[first / LINES], first % LINES * LINE_BYTES);
    UNROLLED for (size_t i = 0; i < lines; i++)
    {
        prefetch_bytes(start, i * LINE_BYTES);
    }
}

/* ---- Planning ---- */

LP_INLINE vfloat lane_peaks(const vfloat *block)
{
    vint peaks = magnitude_bits(block[0]);
    UNROLLED for (size_t i = 1; i < BLOCK_VECTORS; i++)
    {
        peaks = max_int(peaks, magnitude_bits(block[i]));
    }
    return from_bits(peaks);
}

/* Rotates INTERLEAVED blocks, and gives the peaks in each lane before and after. Lowers `least` to
 * the bits of the smallest magnitudes. */
LP_INLINE void survey_blocks(const float *values, float *rotated, vfloat *plain, vfloat *turned,
                             vint *least)
{
    /* One transform is a long chain of dependent steps, so several go side by side. */
    vfloat vectors[INTERLEAVED * BLOCK_VECTORS];
    UNROLLED for (size_t i = 0; i < LP_LENGTH(vectors); i++)
    {
        vectors[i] = load(values + i * LANES);
        *least = min_int(*least, magnitude_bits(vectors[i]));
    }
    UNROLLED for (size_t i = 0; i < INTERLEAVED; i++)
    {
        plain[i] = lane_peaks(vectors + i * BLOCK_VECTORS);
    }
    apply_rotation_factors(vectors, INTERLEAVED);
    hadamard(vectors, INTERLEAVED);
    UNROLLED for (size_t i = 0; i < LP_LENGTH(vectors); i++)
    {
        store(rotated + i * LANES, vectors[i]);
    }
    UNROLLED for (size_t i = 0; i < INTERLEAVED; i++)
    {
        turned[i] = lane_peaks(vectors + i * BLOCK_VECTORS);
    }
}

/* In the blocks that have other values too. It stops once there are a block's worth. */
LP_INLINE size_t count_zeros(const void *const *values, const int32_t *symbols, size_t blocks)
{
    size_t zeros = 0;
    for (size_t first = 0; first < blocks && zeros < LP_ADAPTIVE_BLOCK; first += LP_GROUP) {
        vint nonzero = all_ints(0);
        for (size_t i = first; i < first + LP_GROUP; i++) {
            nonzero = adaptive_count_nonzero(nonzero, block_in(values, i));
            zeros += symbols[i] == LP_SYMBOL_ZERO ? 0 : LP_ADAPTIVE_BLOCK;
        }
        zeros -= (size_t)sum_of_lanes(nonzero);
    }
    return zeros;
}

static size_t adaptive_survey(const void *const *values, const void *const *upcoming,
                              float *rotated, struct lp_adaptive_plan *plan, int32_t *symbols,
                              int32_t *priorities)
{
    size_t padded = lp_round_up(plan->count, LP_GROUP);
    vint top = all_ints(0), limit = all_ints(0), widest = all_ints(0);
    vint least = all_ints(1);
    for (size_t start = 0; start < padded; start += RUN_BLOCKS) {
        size_t count = LP_MIN(padded - start, (size_t)RUN_BLOCKS);
        vfloat plain[RUN_BLOCKS], turned[RUN_BLOCKS];
        for (size_t i = 0; i < count; i += INTERLEAVED) {
            size_t at = (start + i) * LP_ADAPTIVE_BLOCK;
            prefetch_upcoming(upcoming, start + i, INTERLEAVED);
            survey_blocks(block_in(values, start + i), rotated + at, plain + i, turned + i, &least);
        }
        for (size_t i = 0; i < count; i += LANES) {
            struct adaptive_choice choice =
                adaptive_choose(bits_of(fold_each(plain + i, FOLD_PEAK)),
                                bits_of(fold_each(turned + i, FOLD_PEAK)));
            top = max_int(top, choice.scale);
            limit = max_int(limit, choice.peak);
            store_ints(symbols + start + i, choice.symbol);
        }
    }
    plan->top_scale = largest_lane(top);
    plan->gain = 0;
    plan->limit = lp_float_from((uint32_t)largest_lane(limit));

    int32_t top_scale = plan->top_scale;
    for (size_t first = 0; first < padded; first += LANES) {
        vint symbol = adaptive_final_symbol(load_ints(symbols + first), top_scale);
        store_ints(symbols + first, symbol);
        store_ints(priorities + first,
                   adaptive_ranks(symbol, first) & mask_of(symbol > LP_SYMBOL_NAN));
        widest = max_int(widest, symbol);
    }
    plan->symbol_width = adaptive_symbol_width(largest_lane(widest));
    return sum_of_lanes(least) == LANES ? 0 : count_zeros(values, symbols, padded);
}

/* A priority is the block's rank, which exceeds any width, or 0 if it has no codes. */
LP_INLINE vint widths_by(const struct lp_adaptive_plan *plan, vint priority)
{
    return adaptive_widths_at(plan, priority, min_int(priority, all_ints(LP_ADAPTIVE_MAX_WIDTH)));
}

static size_t adaptive_code_bytes(const struct lp_adaptive_plan *plan, const int32_t *priorities)
{
    vint sums = all_ints(0);
    for (size_t first = 0; first < plan->count; first += LP_GROUP)
        for (size_t i = 0; i < LP_GROUP; i += LANES)
            sums += widths_by(plan, load_ints(priorities + first + i));
    return (size_t)sum_of_lanes(sums) * LP_ADAPTIVE_BLOCK / 8;
}

struct run {
    struct adaptive_grids grids[RUN_BLOCKS / LANES];
    size_t start, count;     /* in blocks */
    size_t bytes;            /* of its codes */
    uint64_t coded, rotated; /* the sets of blocks that have codes, and of those that are odd */
};

LP_INLINE void plan_run(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                        enum lp_rounding rounding, size_t start, struct run *run)
{
    size_t count = LP_MIN(plan->count - start, (size_t)RUN_BLOCKS);
    uint64_t coded = 0, odd = 0;
    vint widths = all_ints(0);
    for (size_t i = 0; i < count; i += LANES) {
        vint symbol = load_ints(symbols + start + i);
        struct adaptive_grids grids = adaptive_grids_at(plan, symbol, start + i, rounding);
        run->grids[i / LANES] = grids;
        widths += load_ints(grids.width);
        coded |= (uint64_t)lane_bits(mask_of(load_ints(grids.width) > 0)) << i;
        odd |= (uint64_t)lane_bits(mask_of((symbol & 1) == 1)) << i;
    }
    run->start = start;
    run->count = count;
    run->bytes = (size_t)sum_of_lanes(widths) * LP_ADAPTIVE_BLOCK / 8;
    run->coded = coded;
    run->rotated = coded & odd;
}

/* ---- Encoding ---- */

/* For each block of a run. */
struct factors {
    float inverses[RUN_BLOCKS], weights[RUN_BLOCKS];
    int32_t sources[RUN_BLOCKS]; /* 0 if it has no codes, 1 if it is plain, 2 if rotated */
};

/* Of the blocks of a run from `first` on, which lie in one batch. For a block without codes, zeros
 * are rounded to a width of 0, which costs less than a branch. */
LP_INLINE uint8_t *encode_blocks(const struct run *run, size_t first, const struct factors *factors,
                                 enum lp_rounding rounding, uint64_t noise,
                                 const void *const *values, const float *turned,
                                 const void *const *upcoming, uint8_t *codes, vfloat *squares,
                                 struct adaptive_products *products)
{
    const struct adaptive_grids *grids = &run->grids[first / LANES];
    size_t lane = first % LANES;
    vint rounded[PACKED_TOGETHER][BLOCK_VECTORS];
    static const float zeros[PACKED_TOGETHER * LP_ADAPTIVE_BLOCK];
    size_t start = (run->start + first) * LP_ADAPTIVE_BLOCK;
    const float *sources[] = {zeros, block_in(values, run->start + first), turned + start};
    prefetch_upcoming(upcoming, LP_ADAPTIVE_BLOCKS + run->start + first, PACKED_TOGETHER);
    UNROLLED for (size_t i = 0; i < PACKED_TOGETHER; i++)
    {
        size_t at = i * LP_ADAPTIVE_BLOCK;
        squares[first + i] = adaptive_round_block(
            grids, lane + i, factors->inverses[first + i], factors->weights[first + i], rounding,
            noise, sources[factors->sources[first + i]] + at, start + at, rounded[i], products);
    }
    prefetch_bytes(codes, PREFETCH_CODE_BYTES);
    prefetch_bytes(codes, PREFETCH_CODE_BYTES + 64);
    UNROLLED for (size_t i = 0; i < PACKED_TOGETHER; i++)
    {
        int width = grids->width[lane + i];
        pack_groups(rounded[i], LP_ADAPTIVE_BLOCK / LP_GROUP, width, codes);
        codes += width * (LP_ADAPTIVE_BLOCK / 8);
    }
    return codes;
}

LP_INLINE struct lp_adaptive_sums
adaptive_encode_as(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                   enum lp_rounding rounding, bool has_gain, uint64_t noise,
                   const void *const *values, const void *const *upcoming, const float *rotated,
                   uint8_t *codes, size_t bytes)
{
    struct errors errors = {0};
    struct lp_adaptive_sums sums = {0};
    size_t used = 0;
    for (size_t start = 0; start < plan->count; start += RUN_BLOCKS) {
        struct run run;
        plan_run(plan, symbols, rounding, start, &run);
        struct factors factors;
        for (size_t i = 0; i < run.count; i += LANES) {
            const struct adaptive_grids *grids = &run.grids[i / LANES];
            store(factors.inverses + i, 1 / load(grids->step));
            store(factors.weights + i, has_gain ? adaptive_weights(plan, grids) : all_floats(0));
            vint source = 1 + (load_ints(symbols + start + i) & 1);
            store_ints(factors.sources + i, source & mask_of(load_ints(grids->width) > 0));
        }

        uint8_t padded[MAX_RUN_BYTES + LP_CODE_SLACK];
        bool has_slack = used + run.bytes + LP_CODE_SLACK <= bytes;
        uint8_t *next = has_slack ? codes + used : padded;
        vfloat squares[RUN_BLOCKS];
        struct adaptive_products products = {0};
        NOT_UNROLLED for (size_t i = 0; i < lp_round_up(run.count, LANES); i += PACKED_TOGETHER)
        {
            next = encode_blocks(&run, i, &factors, rounding, noise, values, rotated, upcoming,
                                 next, squares, has_gain ? &products : NULL);
        }
        sums.xe += sum_of_lanes((vint)products.xe);
        sums.xx += sum_of_lanes((vint)products.xx);
        if (!has_slack)
            memcpy(codes + used, padded, run.bytes);
        used += run.bytes;
        for (size_t i = 0; i < run.count; i += LANES) {
            const struct adaptive_grids *grids = &run.grids[i / LANES];
            vint has_codes = mask_of(load_ints(grids->width) > 0);
            add_batch_errors(&errors, squares + i,
                             from_bits(bits_of(load(grids->step)) & has_codes));
        }
    }
    sums.squared_error = total_error(&errors);
    return sums;
}

static struct lp_adaptive_sums
adaptive_encode(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                enum lp_rounding rounding, bool has_gain, uint64_t noise, const void *const *values,
                const void *const *upcoming, const float *rotated, uint8_t *codes, size_t bytes)
{
    if (has_gain)
        return adaptive_encode_as(plan, symbols, LP_NEAREST, true, noise, values, upcoming, rotated,
                                  codes, bytes);
    if (rounding == LP_NEAREST)
        return adaptive_encode_as(plan, symbols, LP_NEAREST, false, noise, values, upcoming,
                                  rotated, codes, bytes);
    return adaptive_encode_as(plan, symbols, rounding, false, noise, values, upcoming, rotated,
                              codes, bytes);
}

/* ---- Decoding ---- */

LP_INLINE size_t take_lowest(uint64_t *set)
{
    size_t lowest = (size_t)__builtin_ctzll(*set);
    *set &= *set - 1;
    return lowest;
}

/* Where each block of a run has its codes. */
LP_INLINE void find_codes(const struct run *run, const uint8_t *codes, const uint8_t **starts)
{
    for (size_t first = 0; first < run->count; first += LANES) {
        UNROLLED for (size_t lane = 0; lane < LANES; lane++)
        {
            starts[first + lane] = codes;
            codes += run->grids[first / LANES].width[lane] * (LP_ADAPTIVE_BLOCK / 8);
        }
    }
}

LP_INLINE void decode_block_of(const struct run *run, size_t block, enum lp_rounding rounding,
                               uint64_t noise, const uint8_t *const *starts, float *values)
{
    /* The next run's codes may lie in the cache of the core that wrote them. */
    prefetch_bytes(starts[block], run->bytes);
    adaptive_decode_block(&run->grids[block / LANES], block % LANES, rounding, noise, starts[block],
                          (run->start + block) * LP_ADAPTIVE_BLOCK, values);
}

/* The address of each block of a run, since decoding takes them out of order. */
LP_INLINE void find_blocks(const void *const *runs, size_t start, float **blocks)
{
    enum { BLOCKS = LP_RUN_VALUES / LP_ADAPTIVE_BLOCK };
    UNROLLED for (size_t first = 0; first < RUN_BLOCKS; first += BLOCKS)
    {
        const void *values = runs[(start + first) / BLOCKS];
        UNROLLED for (size_t i = 0; i < BLOCKS; i++)
        {
            blocks[first + i] =
                (float *)lp_address_after(values, i * LP_ADAPTIVE_BLOCK * sizeof(float));
        }
    }
}

/* Returns the next block to fetch. */
LP_INLINE float *const *prefetch_block(float *const *block)
{
    prefetch(*block, 0);
    prefetch(*block, LP_GROUP);
    return block + 1;
}

/* Takes the blocks by kind, since a branch on each could not be predicted. */
LP_INLINE void decode_run(const struct run *run, const int32_t *symbols, float limit,
                          enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                          struct lp_adaptive_target target, bool adds)
{
    const uint8_t *starts[RUN_BLOCKS];
    float *addends[RUN_BLOCKS], *outs[RUN_BLOCKS], *upcoming[RUN_BLOCKS];
    find_codes(run, codes, starts);
    if (adds)
        find_blocks(target.addend, run->start, addends);
    find_blocks(target.out, run->start, outs);
    find_blocks(target.upcoming, run->start, upcoming);
    float *const *cold = upcoming;
    for (uint64_t set = ~run->coded & UINT64_MAX >> (RUN_BLOCKS - run->count); set;) {
        size_t block = take_lowest(&set);
        bool is_nan = symbols[run->start + block] == LP_SYMBOL_NAN;
        deliver_constant(lp_float_from(is_nan ? LP_FLOAT_NAN : 0), adds ? addends[block] : NULL,
                         outs[block], 0, LP_ADAPTIVE_BLOCK);
        cold = prefetch_block(cold);
    }
    for (uint64_t set = run->coded & ~run->rotated; set; cold = prefetch_block(cold)) {
        size_t block = take_lowest(&set);
        float values[LP_ADAPTIVE_BLOCK];
        decode_block_of(run, block, rounding, noise, starts, values);
        adaptive_deliver(values, limit, adds ? addends[block] : NULL, outs[block], 0);
    }
    for (uint64_t set = run->rotated; set; cold = prefetch_block(cold)) {
        size_t first = take_lowest(&set), second = set ? take_lowest(&set) : first;
        float values[2 * LP_ADAPTIVE_BLOCK];
        decode_block_of(run, first, rounding, noise, starts, values);
        decode_block_of(run, second, rounding, noise, starts, values + LP_ADAPTIVE_BLOCK);
        adaptive_rotate_back(values, 2);
        adaptive_deliver(values, limit, adds ? addends[first] : NULL, outs[first], 0);
        if (second != first) {
            adaptive_deliver(values + LP_ADAPTIVE_BLOCK, limit, adds ? addends[second] : NULL,
                             outs[second], 0);
            cold = prefetch_block(cold);
        }
    }
}

LP_INLINE size_t adaptive_decode_as(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                                    enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                                    size_t bytes, struct lp_adaptive_target target, bool adds)
{
    size_t used = 0;
    for (size_t start = 0; start < plan->count; start += RUN_BLOCKS) {
        struct run run;
        plan_run(plan, symbols, rounding, start, &run);
        const uint8_t *next = codes + used;
        used += run.bytes;
        if (used > bytes)
            break;
        uint8_t padded[MAX_RUN_BYTES + LP_CODE_SLACK];
        if (used + LP_CODE_SLACK > bytes)
            next = memcpy(padded, next, run.bytes);
        decode_run(&run, symbols, plan->limit, rounding, noise, next, target, adds);
    }
    return used;
}

static size_t adaptive_decode(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                              enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                              size_t bytes, const struct lp_adaptive_target *target)
{
    if (rounding == LP_DITHER)
        return adaptive_decode_as(plan, symbols, LP_DITHER, noise, codes, bytes, *target,
                                  target->addend);
    if (target->addend)
        return adaptive_decode_as(plan, symbols, rounding, noise, codes, bytes, *target, true);
    return adaptive_decode_as(plan, symbols, rounding, noise, codes, bytes, *target, false);
}

static void pack(const int32_t *codes, size_t count, int width, uint8_t *bytes)
{
    for (size_t first = 0; first < count; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        for (size_t i = 0; i < GROUP_VECTORS; i++)
            group[i] = load_ints(codes + first + i * LANES);
        pack_groups(group, 1, width, bytes + first / 8 * (size_t)width);
    }
}

static void unpack(const uint8_t *bytes, size_t count, int width, int32_t *codes)
{
    for (size_t first = 0; first < count; first += LP_GROUP) {
        vint group[GROUP_VECTORS];
        unpack_group(bytes + first / 8 * (size_t)width, width, group);
        for (size_t i = 0; i < GROUP_VECTORS; i++)
            store_ints(codes + first + i * LANES, group[i]);
    }
}

#endif
