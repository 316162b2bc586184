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

/* A cache line for each block, so that memory is busy all the time. */
LP_INLINE void prefetch_upcoming(const void *const *upcoming, size_t line)
{
    enum { LINE_BYTES = 64, LINES = LP_RUN_VALUES * sizeof(float) / LINE_BYTES };
    prefetch_bytes(upcoming[line / LINES], line % LINES * LINE_BYTES);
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

/* Rotates INTERLEAVED blocks, and gives the peaks in each lane before and after. */
LP_INLINE void survey_blocks(const float *values, float *rotated, vfloat *plain, vfloat *turned)
{
    /* One transform is a long chain of dependent steps, so several go side by side. */
    vfloat vectors[INTERLEAVED * BLOCK_VECTORS];
    UNROLLED for (size_t i = 0; i < LP_LENGTH(vectors); i++)
    {
        vectors[i] = load(values + i * LANES);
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

static size_t adaptive_survey(const void *const *values, const void *const *upcoming,
                              float *rotated, struct lp_adaptive_plan *plan, int32_t *symbols,
                              int32_t *priorities)
{
    size_t padded = lp_round_up(plan->count, LP_GROUP);
    vint top = all_ints(0), limit = all_ints(0), widest = all_ints(0);
    vint nonzero_values = all_ints(0), nonzero_blocks = all_ints(0);
    for (size_t start = 0; start < padded; start += RUN_BLOCKS) {
        size_t count = LP_MIN(padded - start, (size_t)RUN_BLOCKS);
        vfloat plain[RUN_BLOCKS], turned[RUN_BLOCKS];
        for (size_t i = 0; i < count; i += INTERLEAVED) {
            size_t at = (start + i) * LP_ADAPTIVE_BLOCK;
            UNROLLED for (size_t j = 0; j < INTERLEAVED; j++)
            {
                prefetch_upcoming(upcoming, start + i + j);
                nonzero_values = adaptive_count_nonzero(
                    nonzero_values, block_in(values, start + i) + j * LP_ADAPTIVE_BLOCK);
            }
            survey_blocks(block_in(values, start + i), rotated + at, plain + i, turned + i);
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
        nonzero_blocks += min_int(symbol, all_ints(1));
    }
    plan->symbol_width = adaptive_symbol_width(largest_lane(widest));
    return (size_t)sum_of_lanes(nonzero_blocks * LP_ADAPTIVE_BLOCK - nonzero_values);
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
};

/* Of the blocks of a run from `first` on, which lie in one batch. A block without codes is rounded
 * too, which costs less than a branch: its width is 0, and its error is left out. */
LP_INLINE uint8_t *encode_blocks(const struct run *run, size_t first, const struct factors *factors,
                                 enum lp_rounding rounding, uint64_t noise,
                                 const void *const *values, const float *turned,
                                 const void *const *upcoming, uint8_t *codes, vfloat *squares,
                                 struct adaptive_products *products)
{
    const struct adaptive_grids *grids = &run->grids[first / LANES];
    size_t lane = first % LANES;
    vint rounded[PACKED_TOGETHER][BLOCK_VECTORS];
    uint64_t rotated = run->rotated >> first;
    size_t start = (run->start + first) * LP_ADAPTIVE_BLOCK;
    const float *sources[] = {block_in(values, run->start + first), turned + start};
    UNROLLED for (size_t i = 0; i < PACKED_TOGETHER; i++)
    {
        size_t at = i * LP_ADAPTIVE_BLOCK;
        prefetch_upcoming(upcoming, LP_ADAPTIVE_BLOCKS + run->start + first + i);
        squares[first + i] = adaptive_round_block(
            grids, lane + i, factors->inverses[first + i], factors->weights[first + i], rounding,
            noise, sources[rotated >> i & 1] + at, start + at, rounded[i], products);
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
                   enum lp_rounding rounding, uint64_t noise, const void *const *values,
                   const void *const *upcoming, const float *rotated, uint8_t *codes, size_t bytes)
{
    struct errors errors = {0};
    struct lp_adaptive_sums sums = {0};
    size_t used = 0;
    for (size_t start = 0; start < plan->count; start += RUN_BLOCKS) {
        struct run run;
        plan_run(plan, symbols, rounding, start, &run);
        struct factors factors;
        for (size_t i = 0; i < run.count; i += LANES) {
            store(factors.inverses + i, 1 / load(run.grids[i / LANES].step));
            store(factors.weights + i, adaptive_weights(plan, &run.grids[i / LANES]));
        }

        uint8_t padded[MAX_RUN_BYTES + LP_CODE_SLACK];
        bool has_slack = used + run.bytes + LP_CODE_SLACK <= bytes;
        uint8_t *next = has_slack ? codes + used : padded;
        vfloat squares[RUN_BLOCKS];
        struct adaptive_products products = {all_ints(0), all_ints(0)};
        NOT_UNROLLED for (size_t i = 0; i < lp_round_up(run.count, LANES); i += PACKED_TOGETHER)
        {
            next = encode_blocks(&run, i, &factors, rounding, noise, values, rotated, upcoming,
                                 next, squares, &products);
        }
        sums.xe += sum_of_lanes(products.xe);
        sums.xx += sum_of_lanes(products.xx);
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

static struct lp_adaptive_sums adaptive_encode(const struct lp_adaptive_plan *plan,
                                               const int32_t *symbols, enum lp_rounding rounding,
                                               uint64_t noise, const void *const *values,
                                               const void *const *upcoming, const float *rotated,
                                               uint8_t *codes, size_t bytes)
{
    if (rounding == LP_NEAREST)
        return adaptive_encode_as(plan, symbols, LP_NEAREST, noise, values, upcoming, rotated,
                                  codes, bytes);
    return adaptive_encode_as(plan, symbols, rounding, noise, values, upcoming, rotated, codes,
                              bytes);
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

/* Returns the number of the next block to fetch. */
LP_INLINE size_t prefetch_blocks(const void *const *upcoming, size_t first, size_t blocks)
{
    UNROLLED for (size_t i = 0; i < blocks; i++)
    {
        const float *block = block_in(upcoming, (first + i) % LP_ADAPTIVE_BLOCKS);
        prefetch(block, 0);
        prefetch(block, LP_GROUP);
    }
    return first + blocks;
}

LP_INLINE const float *addend_of(struct lp_adaptive_target target, size_t block)
{
    return target.addend ? block_in(target.addend, block) : NULL;
}

LP_INLINE void deliver_block(const float *values, float limit, struct lp_adaptive_target target,
                             size_t block)
{
    adaptive_deliver(values, limit, addend_of(target, block), block_in(target.out, block), 0);
}

/* Takes the blocks by kind, since a branch on each could not be predicted. */
LP_INLINE void decode_run(const struct run *run, const int32_t *symbols, float limit,
                          enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                          struct lp_adaptive_target target)
{
    size_t fetched = run->start;
    const uint8_t *starts[RUN_BLOCKS];
    find_codes(run, codes, starts);
    for (uint64_t set = ~run->coded & UINT64_MAX >> (RUN_BLOCKS - run->count); set;) {
        size_t block = run->start + take_lowest(&set);
        fetched = prefetch_blocks(target.upcoming, fetched, 1);
        deliver_constant(lp_float_from(symbols[block] == LP_SYMBOL_NAN ? LP_FLOAT_NAN : 0),
                         addend_of(target, block), block_in(target.out, block), 0,
                         LP_ADAPTIVE_BLOCK);
    }
    for (uint64_t set = run->coded & ~run->rotated; set;) {
        size_t block = take_lowest(&set);
        float values[LP_ADAPTIVE_BLOCK];
        decode_block_of(run, block, rounding, noise, starts, values);
        deliver_block(values, limit, target, run->start + block);
        fetched = prefetch_blocks(target.upcoming, fetched, 1);
    }
    for (uint64_t set = run->rotated; set;) {
        size_t first = take_lowest(&set), second = set ? take_lowest(&set) : first;
        float values[2 * LP_ADAPTIVE_BLOCK];
        decode_block_of(run, first, rounding, noise, starts, values);
        decode_block_of(run, second, rounding, noise, starts, values + LP_ADAPTIVE_BLOCK);
        adaptive_rotate_back(values, 2);
        deliver_block(values, limit, target, run->start + first);
        if (second != first)
            deliver_block(values + LP_ADAPTIVE_BLOCK, limit, target, run->start + second);
        fetched = prefetch_blocks(target.upcoming, fetched, 2);
    }
}

LP_INLINE size_t adaptive_decode_as(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                                    enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                                    size_t bytes, struct lp_adaptive_target target)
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
        decode_run(&run, symbols, plan->limit, rounding, noise, next, target);
    }
    return used;
}

static size_t adaptive_decode(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                              enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                              size_t bytes, const struct lp_adaptive_target *target)
{
    if (rounding == LP_DITHER)
        return adaptive_decode_as(plan, symbols, LP_DITHER, noise, codes, bytes, *target);
    if (target->addend)
        return adaptive_decode_as(plan, symbols, rounding, noise, codes, bytes, *target);
    struct lp_adaptive_target no_addend = {NULL, target->out, target->upcoming};
    return adaptive_decode_as(plan, symbols, rounding, noise, codes, bytes, no_addend);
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
