/* The plan of a pass of `adaptive`, on a processor or a GPU: how it is stored, and how the level
 * from which the widths follow is fitted to a size. */
#ifndef LP_CODEC_ADAPTIVE_PLAN_H
#define LP_CODEC_ADAPTIVE_PLAN_H

#include "codec/kernels/adaptive_gain.h"

enum {
    LP_BYTES_PER_WIDTH = LP_ADAPTIVE_BLOCK / 8,
    LP_MAX_SYMBOL_WIDTH = 12,
    LP_HEADER_DENSE = 1 << 15,
    LP_HEADER_SCALE_BITS = 12,
    LP_HEADER_LEVEL_BITS = 21,
    LP_HEADER_LEAST_SHIFT = LP_HEADER_LEVEL_BITS + LP_GAIN_BITS,
};

struct lp_adaptive_header {
    uint16_t limit;  /* the top half of a float32 whose other bits are set; or LP_HEADER_DENSE */
    uint16_t scale;  /* top_scale in LP_HEADER_SCALE_BITS, below symbol_width */
    uint32_t widths; /* level in LP_HEADER_LEVEL_BITS, below gain, below least_width */
};

LP_INLINE size_t lp_adaptive_bytes_for(double bits, size_t count)
{
    return (size_t)(bits * (double)count / 8);
}

LP_INLINE size_t lp_adaptive_bound(double bits, size_t count)
{
    enum { SMALL_TILE = 256 }; /* below this many values, the headers come on top of bits= */
    if (count >= SMALL_TILE)
        return lp_adaptive_bytes_for(bits, count);
    size_t generous = sizeof(struct lp_adaptive_header) +
                      lp_adaptive_bytes_for(bits, lp_round_up(count, LP_ADAPTIVE_BLOCK));
    return LP_MIN(generous, lp_adaptive_bytes_for(bits, SMALL_TILE));
}

/* `zeros` leaves out whole blocks of them. Those that fill up the last block need no code either.
 */
LP_INLINE bool lp_adaptive_is_dense(size_t zeros, size_t count)
{
    return zeros <= -count % LP_ADAPTIVE_BLOCK;
}

LP_INLINE size_t lp_adaptive_codes_offset(const struct lp_adaptive_plan *plan)
{
    return sizeof(struct lp_adaptive_header) + lp_divide_up(plan->count * plan->symbol_width, 8);
}

/* Rotating back can overshoot, and a 16-bit array must not overflow for that. A cut at the peak
 * would be a bias, so it is only where float16 or bfloat16 ends. */
LP_INLINE uint16_t lp_adaptive_limit_for(float peak)
{
    const uint16_t float16_end = 0x477e, bfloat16_end = 0x7f7e;
    uint16_t limit = (uint16_t)(lp_float_bits(peak) >> 16);
    return peak <= 0x1p15F ? float16_end : LP_MAX(limit, bfloat16_end);
}

LP_INLINE struct lp_adaptive_header lp_adaptive_header_of(const struct lp_adaptive_plan *plan)
{
    return (struct lp_adaptive_header){
        .limit = (uint16_t)(lp_adaptive_limit_for(plan->limit) | plan->is_dense * LP_HEADER_DENSE),
        .scale = (uint16_t)(plan->top_scale | plan->symbol_width << LP_HEADER_SCALE_BITS),
        .widths = (uint32_t)(plan->level | plan->gain << LP_HEADER_LEVEL_BITS |
                             plan->least_width << LP_HEADER_LEAST_SHIFT),
    };
}

/* Sets the plan of a pass of `count` values. False if the header is malformed, or if the symbols do
 * not fit the pass's `bytes`. */
LP_INLINE bool lp_adaptive_read_header(struct lp_adaptive_header header, size_t count, size_t bytes,
                                       struct lp_adaptive_plan *plan)
{
    plan->count = lp_divide_up(count, LP_ADAPTIVE_BLOCK);
    plan->is_dense = header.limit & LP_HEADER_DENSE;
    header.limit &= LP_HEADER_DENSE - 1;
    plan->limit = lp_float_from((uint32_t)header.limit << 16 | 0xffff);
    plan->top_scale = header.scale & ((1 << LP_HEADER_SCALE_BITS) - 1);
    plan->symbol_width = header.scale >> LP_HEADER_SCALE_BITS;
    plan->level = (int32_t)(header.widths & ((1U << LP_HEADER_LEVEL_BITS) - 1));
    plan->gain = (int32_t)(header.widths >> LP_HEADER_LEVEL_BITS & ((1U << LP_GAIN_BITS) - 1));
    plan->least_width = (int32_t)(header.widths >> LP_HEADER_LEAST_SHIFT);
    return header.limit <= LP_FLOAT_MAX >> 16 &&
           plan->top_scale <= LP_FLOAT_MAX >> LP_SCALE_SHIFT &&
           plan->symbol_width <= LP_MAX_SYMBOL_WIDTH && bytes >= lp_adaptive_codes_offset(plan);
}

/* Returns the bytes that the codes take under a plan. `blocks` has a number for each block, such
 * as its symbol, which only the sizer reads. */
typedef size_t lp_adaptive_sizer(const struct lp_adaptive_plan *plan, const int32_t *blocks);

struct lp_adaptive_probe {
    int64_t level, size;
};

LP_INLINE struct lp_adaptive_probe lp_adaptive_probe_at(struct lp_adaptive_plan *plan,
                                                        const int32_t *blocks, int64_t level,
                                                        lp_adaptive_sizer *code_bytes)
{
    plan->level = (int32_t)level;
    return (struct lp_adaptive_probe){level, (int64_t)code_bytes(plan, blocks)};
}

/* Sets the least width, and a level at which a pass of `count` values comes as close to its bound
 * as it can, and no further. */
LP_INLINE void lp_adaptive_fit_size(struct lp_adaptive_plan *plan, const int32_t *blocks,
                                    double bits, size_t count, lp_adaptive_sizer *code_bytes)
{
    enum { MAX_SECANTS = 10 };
    int64_t budget =
        (int64_t)lp_adaptive_bound(bits, count) - (int64_t)lp_adaptive_codes_offset(plan);
    budget -= budget % LP_BYTES_PER_WIDTH;
    /* Optimizers such as Adam scale small gradients up, so those keep half the mean width. */
    plan->least_width = (int32_t)(bits / 2 + 0.5);
    int64_t last_rank = LP_LEVELS_PER_SCALE / 2 << plan->symbol_width;
    struct lp_adaptive_probe low =
        lp_adaptive_probe_at(plan, blocks, plan->least_width * LP_LEVELS_PER_BIT, code_bytes);
    struct lp_adaptive_probe high = lp_adaptive_probe_at(
        plan, blocks, LP_ADAPTIVE_MAX_WIDTH * LP_LEVELS_PER_BIT + last_rank, code_bytes);
    if (high.size <= budget)
        return;
    /* The size is nearly linear in the level, so secants find it sooner than halving does. */
    struct lp_adaptive_probe older = high, newer = low;
    for (int step = 0; low.size < budget && high.level - low.level > 1; step++) {
        int64_t level = low.level, rise = newer.size - older.size;
        if (rise != 0 && step < MAX_SECANTS)
            level = newer.level + (budget - newer.size) * (newer.level - older.level) / rise;
        if (level <= low.level || level >= high.level)
            level = (low.level + high.level) / 2;
        older = newer;
        newer = lp_adaptive_probe_at(plan, blocks, level, code_bytes);
        if (newer.size <= budget)
            low = newer;
        else
            high = newer;
    }
    plan->level = (int32_t)low.level;
}

#endif
