/* The kernels of `adaptive`: loops over adaptive_block.h. */
#ifndef LP_CODEC_KERNELS_ADAPTIVE_H
#define LP_CODEC_KERNELS_ADAPTIVE_H

#include "codec/kernels/adaptive_block.h"

enum {
    BATCH_VALUES = LANES * LP_ADAPTIVE_BLOCK,
    RUN_BLOCKS = 64, /* decoded at a time, within the first-level cache */
};

LP_INLINE int32_t largest_lane(vint v)
{
    int32_t lanes[LANES], largest = 0;
    store_ints(lanes, v);
    for (size_t i = 0; i < LANES; i++)
        largest = LP_MAX(largest, lanes[i]);
    return largest;
}

static void adaptive_survey(const float *values, float *rotated, struct lp_adaptive_plan *plan,
                            int32_t *symbols)
{
    size_t padded = lp_round_up(plan->count, LP_GROUP);
    vint top = all_ints(0), limit = all_ints(0), widest = all_ints(0);
    for (size_t first = 0; first < padded; first += LANES) {
        size_t start = first * LP_ADAPTIVE_BLOCK, end = start + BATCH_VALUES;
        for (size_t at = start; at < end; at += INTERLEAVED * LP_ADAPTIVE_BLOCK)
            adaptive_rotate(values + at, rotated + at);
        vint plain = batch_peaks(values + start, 0, LP_ADAPTIVE_BLOCK, BATCH_VALUES);
        vint turned = batch_peaks(rotated + start, 0, LP_ADAPTIVE_BLOCK, BATCH_VALUES);
        struct adaptive_choice choice = adaptive_choose(plain, turned);
        top = max_int(top, choice.scale);
        limit = max_int(limit, choice.peak);
        store_ints(symbols + first, choice.symbol);
    }
    plan->top_scale = largest_lane(top);
    plan->limit = lp_float_from((uint32_t)largest_lane(limit));

    int32_t top_scale = plan->top_scale;
    for (size_t first = 0; first < padded; first += LANES) {
        vint symbol = adaptive_final_symbol(load_ints(symbols + first), top_scale);
        store_ints(symbols + first, symbol);
        widest = max_int(widest, symbol);
    }
    plan->symbol_width = adaptive_symbol_width(largest_lane(widest));
}

static size_t adaptive_code_bytes(const struct lp_adaptive_plan *plan, const int32_t *symbols)
{
    vint sums = all_ints(0);
    for (size_t first = 0; first < plan->count; first += LANES)
        sums += adaptive_widths(plan, load_ints(symbols + first), first);
    int32_t lanes[LANES], total = 0;
    store_ints(lanes, sums);
    for (size_t i = 0; i < LANES; i++)
        total += lanes[i];
    return (size_t)total * LP_ADAPTIVE_BLOCK / 8;
}

LP_INLINE double adaptive_encode_as(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                                    enum lp_rounding rounding, uint64_t noise, const float *values,
                                    const float *rotated, uint8_t *codes)
{
    const float *sources[] = {values, rotated};
    struct errors errors = {0};
    for (size_t first = 0; first < plan->count; first += LANES) {
        struct adaptive_grids grids =
            adaptive_grids_at(plan, load_ints(symbols + first), first, rounding);
        float inverses[LANES];
        store(inverses, 1 / load(grids.step));
        vfloat squares[LANES];
        vint rounded[LANES][BLOCK_VECTORS];
        for (size_t lane = 0; lane < LANES; lane++) {
            size_t start = (first + lane) * LP_ADAPTIVE_BLOCK;
            const float *source = sources[symbols[first + lane] & 1];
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

/* Decodes blocks `start` to `end` into `run`, which is padded to whole batches. Returns the codes
 * that follow. The rotated blocks are listed and turned back afterwards, since a branch on each
 * could not be predicted. Meanwhile the next run of `cold` is fetched. */
LP_INLINE const uint8_t *adaptive_decode_run(const struct lp_adaptive_plan *plan,
                                             const int32_t *symbols, size_t start, size_t end,
                                             enum lp_rounding rounding, uint64_t noise,
                                             const uint8_t *codes, float *run, const float *cold)
{
    float *rotated[RUN_BLOCKS];
    size_t rotated_count = 0;
    for (size_t first = start; first < end; first += LANES) {
        struct adaptive_grids grids =
            adaptive_grids_at(plan, load_ints(symbols + first), first, rounding);
        for (size_t lane = 0; lane < LANES; lane++, run += LP_ADAPTIVE_BLOCK) {
            prefetch(cold, (first + lane + RUN_BLOCKS) * LP_ADAPTIVE_BLOCK);
            prefetch(cold, (first + lane + RUN_BLOCKS) * LP_ADAPTIVE_BLOCK + LP_GROUP);
            if (grids.width[lane] == 0) {
                deliver_constant(0, NULL, run, 0, LP_ADAPTIVE_BLOCK);
                continue;
            }
            adaptive_decode_block(&grids, lane, rounding, noise, codes,
                                  (first + lane) * LP_ADAPTIVE_BLOCK, run);
            codes += grids.width[lane] * LP_ADAPTIVE_BLOCK / 8;
            rotated[rotated_count] = run;
            rotated_count += symbols[first + lane] & 1;
        }
    }
    for (size_t i = 0; i < rotated_count; i++)
        adaptive_rotate_back(rotated[i]);
    return codes;
}

LP_INLINE void adaptive_decode_as(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                                  enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                                  const float *addend, float *out)
{
    _Alignas(64) float run[RUN_BLOCKS * LP_ADAPTIVE_BLOCK];
    float limit = plan->limit;
    for (size_t start = 0; start < plan->count; start += RUN_BLOCKS) {
        size_t end = LP_MIN(start + RUN_BLOCKS, plan->count);
        codes = adaptive_decode_run(plan, symbols, start, end, rounding, noise, codes, run,
                                    addend ? addend : out);
        for (size_t block = start; block < end; block++) {
            size_t at = block * LP_ADAPTIVE_BLOCK;
            const float *values = run + (block - start) * LP_ADAPTIVE_BLOCK;
            if (symbols[block] == LP_SYMBOL_NAN)
                deliver_constant(lp_float_from(LP_FLOAT_NAN), addend, out, at,
                                 at + LP_ADAPTIVE_BLOCK);
            else
                adaptive_deliver(values, limit, addend, out, at);
        }
    }
}

static double adaptive_encode(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                              enum lp_rounding rounding, uint64_t noise, const float *values,
                              const float *rotated, uint8_t *codes)
{
    if (rounding == LP_NEAREST)
        return adaptive_encode_as(plan, symbols, LP_NEAREST, noise, values, rotated, codes);
    return adaptive_encode_as(plan, symbols, rounding, noise, values, rotated, codes);
}

static void adaptive_decode(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                            enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                            const float *addend, float *out)
{
    if (rounding == LP_NEAREST)
        adaptive_decode_as(plan, symbols, LP_NEAREST, noise, codes, addend, out);
    else
        adaptive_decode_as(plan, symbols, rounding, noise, codes, addend, out);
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
