/* The stages of `adaptive`. Each thread has one block, which it rotates in its registers. */
#ifndef LP_CUDA_KERNELS_ADAPTIVE_H
#define LP_CUDA_KERNELS_ADAPTIVE_H

#include <assert.h>

#include "codec/kernels/adaptive_block.h"
#include "cuda/kernels/payload.h"

static_assert((int)LP_JOB_THREADS == (int)LP_ADAPTIVE_BLOCKS, "a thread for each block");
static_assert((int)LP_WARP * (int)LP_GROUP == (int)LP_ADAPTIVE_BLOCKS,
              "one warp packs all symbols");

LP_INLINE struct lp_adaptive_memory *adaptive_memory(void)
{
    return (struct lp_adaptive_memory *)after_codes();
}

LP_INLINE uint32_t own_start(void)
{
    return thread_index() * LP_ADAPTIVE_BLOCK;
}

/* Where this thread's codes start, and where all end. */
LP_INLINE struct running_sum place_codes(const struct lp_adaptive_plan *plan, int32_t symbol)
{
    return block_running_sum(adaptive_widths(plan, symbol, thread_index()) * LP_BYTES_PER_WIDTH);
}

/* The symbol of this thread's block, from the payload in shared memory. */
LP_INLINE int32_t own_symbol(const struct lp_adaptive_plan *plan)
{
    if (thread_index() >= plan->count)
        return LP_SYMBOL_ZERO;
    uint32_t bit = thread_index() * plan->symbol_width;
    const uint16_t *halves = adaptive_memory()->packed_symbols + bit / 16;
    uint32_t window = halves[0] | (uint32_t)halves[1] << 16;
    return (int32_t)(window >> bit % 16 & ((1U << plan->symbol_width) - 1));
}

/* ---- Encoding ---- */

/* Starts the plan, and sets the symbols. */
LP_INLINE void survey(struct lp_adaptive_plan *plan)
{
    struct adaptive_choice choice = {0, 0, LP_SYMBOL_ZERO};
    plan->count = lp_divide_up(tile_count(), LP_ADAPTIVE_BLOCK);
    if (thread_index() < plan->count) {
        float block[LP_ADAPTIVE_BLOCK];
        read_run(own_start(), LP_ADAPTIVE_BLOCK, block);
        int32_t plain = batch_peaks(block, 0, LP_ADAPTIVE_BLOCK, LP_ADAPTIVE_BLOCK);
        adaptive_rotate(block, block);
        choice =
            adaptive_choose(plain, batch_peaks(block, 0, LP_ADAPTIVE_BLOCK, LP_ADAPTIVE_BLOCK));
    }
    plan->top_scale = block_max(choice.scale);
    plan->gain = 0;
    plan->is_dense = false; /* store_density() knows */
    plan->limit = from_bits(block_max(choice.peak));
    int32_t symbol = adaptive_final_symbol(choice.symbol, plan->top_scale);
    adaptive_memory()->symbols[thread_index()] = symbol;
    plan->symbol_width = adaptive_symbol_width(block_max(symbol));
}

LP_INLINE size_t warp_code_bytes(const struct lp_adaptive_plan *plan, const int32_t *symbols)
{
    int32_t widths = 0;
    UNROLLED for (uint32_t i = 0; i < LP_ADAPTIVE_BLOCKS / LP_WARP; i++)
    {
        uint32_t block = i * LP_WARP + lane_index();
        widths += adaptive_widths(plan, symbols[block], block);
    }
    return (size_t)warp_sum(widths) * LP_BYTES_PER_WIDTH;
}

/* Completes the plan, and stores it as the start of the payload. Each probe of the search depends
 * on the last, so one warp makes them all and needs no barriers. */
LP_INLINE void complete_plan(struct lp_adaptive_plan *plan)
{
    struct lp_adaptive_memory *memory = adaptive_memory();
    if (warp_index() == 0) {
        lp_adaptive_fit_size(plan, memory->symbols, job_codec()->bits, tile_count(),
                             warp_code_bytes);
        if (thread_index() == 0)
            memory->header = lp_adaptive_header_of(plan);
        pack_groups(memory->symbols + lane_index() * LP_GROUP, 1, plan->symbol_width,
                    (uint8_t *)(memory->packed_symbols + lane_index() * plan->symbol_width));
    }
    sync_block();
}

/* The plan of the payload in shared memory, whose header is known to be sound. */
LP_INLINE struct lp_adaptive_plan stored_plan(void)
{
    struct lp_adaptive_plan plan;
    lp_adaptive_read_header(adaptive_memory()->header, tile_count(), SIZE_MAX, &plan);
    return plan;
}

/* Returns the block's squared error, in steps. */
LP_INLINE float round_own_block(const struct lp_adaptive_plan *plan,
                                const struct adaptive_grids *grids, int32_t symbol,
                                enum lp_rounding rounding, int32_t *rounded,
                                struct adaptive_products *products)
{
    /* A division is a call, which must not come while the block fills the registers. */
    float inverse = 1 / grids->step[0], weight = adaptive_weights(plan, grids);
    float block[LP_ADAPTIVE_BLOCK];
    read_run(own_start(), LP_ADAPTIVE_BLOCK, block);
    if (symbol & 1)
        adaptive_rotate(block, block);
    return adaptive_round_block(grids, 0, inverse, weight, rounding,
                                run_noise(block_memory()->job.key, own_start()), block, 0, rounded,
                                products);
}

/* Returns the block's squared error. */
LP_INLINE double encode_own_block(const struct lp_adaptive_plan *plan, int32_t symbol,
                                  enum lp_rounding rounding, uint8_t *codes)
{
    struct adaptive_grids grids = adaptive_grids_at(plan, symbol, thread_index(), rounding);
    if (grids.width[0] == 0)
        return 0;
    int32_t rounded[LP_ADAPTIVE_BLOCK];
    struct adaptive_products unused = {0, 0}; /* a gain needs the squares in their order */
    float squares = round_own_block(plan, &grids, symbol, rounding, rounded,
                                    rounding == LP_NEAREST ? &unused : NULL);
    pack_groups(rounded, LP_ADAPTIVE_BLOCK / LP_GROUP, grids.width[0], codes);
    struct errors errors = {{0}};
    add_batch_errors(&errors, &squares, grids.step[0]);
    return total_error(&errors);
}

STAGE void store_plan(void)
{
    struct lp_adaptive_plan plan;
    survey(&plan);
    complete_plan(&plan);
}

STAGE void store_density(void)
{
    int32_t nonzero = 0;
    if (own_start() < tile_count()) {
        float block[LP_ADAPTIVE_BLOCK];
        read_run(own_start(), LP_ADAPTIVE_BLOCK, block);
        nonzero = adaptive_count_nonzero(0, block);
    }
    int32_t zeros = block_running_sum(nonzero ? LP_ADAPTIVE_BLOCK - nonzero : 0).total;
    if (thread_index() == 0 && lp_adaptive_is_dense(zeros, tile_count()))
        adaptive_memory()->header.limit |= LP_HEADER_DENSE;
    sync_block();
}

STAGE void store_codes(void)
{
    struct lp_adaptive_plan plan = stored_plan();
    plan.gain = 0; /* as a constant */
    int32_t symbol = own_symbol(&plan);
    struct running_sum place = place_codes(&plan, symbol);
    set_payload_bytes(place.total, lp_adaptive_codes_offset(&plan)); /* now, to free registers */
    uint8_t *codes = shared_codes() + place.before;
    /* With the rounding as a variable, sm_120 runs out of registers. */
    double squared_error =
        job_rounding() == LP_NEAREST  ? encode_own_block(&plan, symbol, LP_NEAREST, codes)
        : job_rounding() == LP_DITHER ? encode_own_block(&plan, symbol, LP_DITHER, codes)
                                      : encode_own_block(&plan, symbol, LP_STOCHASTIC, codes);
    finish_encoding(squared_error);
}

/* This rounds the values again, since the registers do not hold both the codes and the sums. */
STAGE void store_gain(void)
{
    if (!lp_adaptive_has_gain(job_codec()->bits, job_rounding(), (enum lp_bias)job_codec()->bias))
        return;
    struct lp_adaptive_plan plan = stored_plan();
    plan.gain = 0;
    int32_t symbol = own_symbol(&plan), unused[LP_ADAPTIVE_BLOCK];
    struct adaptive_grids grids = adaptive_grids_at(&plan, symbol, thread_index(), LP_NEAREST);
    struct adaptive_products own = {0, 0};
    round_own_block(&plan, &grids, symbol, LP_NEAREST, unused, &own);
    int32_t has_codes = mask_of(symbol > LP_SYMBOL_NAN);
    double xe = block_sum_doubles((int32_t)own.xe & has_codes);
    double xx = block_sum_doubles((int32_t)own.xx & has_codes);
    if (thread_index() == 0) {
        struct lp_adaptive_sums sums = {block_memory()->rounding_error, xe, xx};
        plan = stored_plan();
        plan.gain = lp_adaptive_gain_code(sums);
        adaptive_memory()->header.widths |= (uint32_t)plan.gain << LP_HEADER_LEVEL_BITS;
        block_memory()->rounding_error = lp_adaptive_error_with_gain(&plan, sums);
    }
    sync_block();
}

/* In fewer stages it runs out of registers. */
LP_INLINE void adaptive_encode(void)
{
    store_plan();
    store_density();
    store_codes();
    store_gain();
}

/* ---- Decoding ---- */

STAGE bool adaptive_fetch(uint64_t address, uint32_t bytes)
{
    struct lp_adaptive_memory *memory = adaptive_memory();
    const uint8_t *payload = global_memory(address);
    if (bytes < sizeof memory->header ||
        bytes > lp_adaptive_bound(job_codec()->most_bits, tile_count()))
        return false;
    block_copy(memory, payload,
               LP_MIN(bytes, sizeof memory->header + sizeof memory->packed_symbols));
    sync_block();
    struct lp_adaptive_plan plan;
    if (!lp_adaptive_read_header(memory->header, tile_count(), bytes, &plan))
        return false;

    uint32_t offset = lp_adaptive_codes_offset(&plan);
    block_copy(shared_codes(), payload + offset, bytes - offset);
    /* This has the barrier that the copy needs. */
    return offset + place_codes(&plan, own_symbol(&plan)).total == bytes;
}

LP_INLINE void decode_own_block(const struct lp_adaptive_plan *plan, int32_t symbol,
                                enum lp_rounding rounding, uint64_t key, const uint8_t *codes,
                                enum landing landing)
{
    struct adaptive_grids grids = adaptive_grids_at(plan, symbol, thread_index(), rounding);
    float block[LP_ADAPTIVE_BLOCK];
    adaptive_decode_block(&grids, 0, rounding, run_noise(key, own_start()), codes, 0, block);
    if (symbol & 1)
        adaptive_rotate_back(block, 1);
    adaptive_deliver(block, plan->limit, NULL, block, 0);
    land_run(own_start(), LP_ADAPTIVE_BLOCK, block, landing);
}

STAGE void adaptive_decode(uint64_t key, enum landing landing)
{
    struct lp_adaptive_plan plan = stored_plan();
    int32_t symbol = own_symbol(&plan);
    const uint8_t *codes = shared_codes() + place_codes(&plan, symbol).before;
    if (adaptive_widths(&plan, symbol, thread_index()) == 0) {
        float block[LP_ADAPTIVE_BLOCK];
        deliver_constant(lp_float_from(symbol == LP_SYMBOL_NAN ? LP_FLOAT_NAN : 0), NULL, block, 0,
                         LP_ADAPTIVE_BLOCK);
        land_run(own_start(), LP_ADAPTIVE_BLOCK, block, landing);
    } else if (job_rounding() == LP_NEAREST) {
        decode_own_block(&plan, symbol, LP_NEAREST, key, codes, landing);
    } else {
        decode_own_block(&plan, symbol, job_rounding(), key, codes, landing);
    }
    sync_block();
}

#endif
