/* The tile in shared memory, and the stages that treat its values one by one.
 *
 * Here neighbouring threads take neighbouring quads, so that global memory is accessed in whole
 * lines. Codecs give each thread a run of its own. A stage ends with a barrier if it changes
 * the tile, or if the next may. */
#ifndef LP_CUDA_KERNELS_TILE_H
#define LP_CUDA_KERNELS_TILE_H

#include "cuda/kernels/thread_block.h"

enum { QUADS_PER_THREAD = LP_TILE_VALUES / 4 / LP_JOB_THREADS };

/* Quads are permuted within each 128 bytes, so that neither way of access has bank conflicts. */
LP_INLINE struct lp_quad *tile_quad(uint32_t index)
{
    return &block_memory()->tile[index ^ (index >> 3 & 7)];
}

LP_INLINE float *tile_value(uint32_t at)
{
    return &tile_quad(at / 4)->value[at % 4];
}

LP_INLINE uint32_t tile_count(void)
{
    return block_memory()->job.count;
}

/* What becomes of the tile's values when others arrive. */
enum landing { REPLACE, ADD, SUBTRACT };

LP_INLINE float land(float old, float value, enum landing landing)
{
    return lp_canonical_float(old + flip_signs(value, mask_of(landing == SUBTRACT)));
}

LP_INLINE void land_quad(uint32_t index, struct lp_quad quad, enum landing landing)
{
    if (landing != REPLACE) {
        struct lp_quad old = *tile_quad(index);
        UNROLLED for (int i = 0; i < 4; i++)
        {
            quad.value[i] = land(old.value[i], quad.value[i], landing);
        }
    }
    *tile_quad(index) = quad;
}

/* A thread's run is in its registers. It starts at a multiple of 4, and its length is constant. */
LP_INLINE void read_run(uint32_t start, uint32_t length, float *run)
{
    UNROLLED for (uint32_t i = 0; i < length; i += 4)
    {
        struct lp_quad quad = *tile_quad((start + i) / 4);
        UNROLLED for (uint32_t j = 0; j < 4; j++)
        {
            run[i + j] = quad.value[j];
        }
    }
}

LP_INLINE void land_run(uint32_t start, uint32_t length, const float *run, enum landing landing)
{
    UNROLLED for (uint32_t i = 0; i < length; i += 4)
    {
        struct lp_quad quad = {{run[i], run[i + 1], run[i + 2], run[i + 3]}};
        land_quad((start + i) / 4, quad, landing);
    }
}

/* ---- Forms ---- */

LP_INLINE uint32_t form_bytes(unsigned form)
{
    return form == LP_FORM_FLOAT32 ? 4 : 2;
}

/* A GPU's conversions give other NaNs than a processor's. */
LP_INLINE float widen(uint16_t half, unsigned form)
{
    return form == LP_FORM_FLOAT16 ? lp_canonical_float(widen_half(half)) : lp_from_bfloat16(half);
}

LP_INLINE uint16_t narrow(float value, unsigned form, float saturates_to)
{
    if (form == LP_FORM_BITS16)
        return (uint16_t)(lp_float_bits(value) >> 16);
    if (form == LP_FORM_BFLOAT16)
        return lp_to_bfloat16(value);
    return value == value ? narrow_to_half(lp_saturate_float16(value, saturates_to))
                          : lp_to_float16(lp_float_from(LP_FLOAT_NAN));
}

/* ---- Arrays ---- */

/* The tile's values follow each other at an address, or lie in the array there as it is dealt. */
enum order { DENSE, DEALT };

/* Each thread finds one of the tile's runs. There is no barrier. */
LP_INLINE void find_runs(const struct lp_dealing *dealing)
{
    if (thread_index() < LP_MOST_TILE_RUNS)
        block_memory()->runs[thread_index()] =
            (uint32_t)lp_dealt_run(dealing->runs, dealing->first / LP_RUN_VALUES + thread_index());
}

/* A tile starts at a whole quad, and a run is many lines long, so a warp still takes whole lines.
 */
LP_INLINE uint64_t position_of(uint32_t at, enum order order)
{
    const struct lp_block_memory *memory = block_memory();
    uint32_t in_runs = (uint32_t)memory->job.dealing.first % LP_RUN_VALUES + at;
    uint64_t run = memory->runs[in_runs / LP_RUN_VALUES];
    return order == DENSE ? at : run * LP_RUN_VALUES + in_runs % LP_RUN_VALUES;
}

LP_INLINE uint64_t quad_position(uint32_t index, enum order order)
{
    return position_of(4 * index, order) / 4;
}

/* How many quads of an array can move whole. The values after them move one by one. */
LP_INLINE uint32_t whole_quads(uint64_t address, unsigned form)
{
    return (address & (4 * form_bytes(form) - 1)) == 0 ? tile_count() / 4 : 0;
}

/* ---- Stages ---- */

/* All of a thread's loads are under way before the first is used. Beyond the end they repeat the
 * last quad, which is cheaper than a branch. */
LP_INLINE void load_quads(const uint8_t *array, enum order order, unsigned form, uint32_t quads,
                          enum landing landing)
{
    struct lp_quad wide[QUADS_PER_THREAD];
    struct two_words halves[QUADS_PER_THREAD];
    UNROLLED for (uint32_t i = 0; i < QUADS_PER_THREAD; i++)
    {
        uint64_t index =
            quad_position(LP_MIN(thread_index() + i * LP_JOB_THREADS, quads - 1), order);
        if (form == LP_FORM_FLOAT32)
            wide[i] = ((const struct lp_quad *)array)[index];
        else
            halves[i] = ((const struct two_words *)array)[index];
    }
    UNROLLED for (uint32_t i = 0; i < QUADS_PER_THREAD; i++)
    {
        uint32_t index = thread_index() + i * LP_JOB_THREADS;
        UNROLLED for (int j = 0; j < 4; j++)
        {
            if (form != LP_FORM_FLOAT32)
                wide[i].value[j] = widen((uint16_t)(halves[i].word[j / 2] >> j % 2 * 16), form);
        }
        if (index < quads)
            land_quad(index, wide[i], landing);
    }
}

STAGE void load_values(uint64_t address, enum order order, unsigned form, enum landing landing)
{
    const uint8_t *array = global_memory(address);
    uint32_t quads = whole_quads(address, form), count = tile_count();
    if (quads > 0 && form == LP_FORM_FLOAT32)
        load_quads(array, order, LP_FORM_FLOAT32, quads, landing);
    else if (quads > 0)
        load_quads(array, order, form == LP_FORM_FLOAT16 ? LP_FORM_FLOAT16 : LP_FORM_BFLOAT16,
                   quads, landing);
    for (uint32_t at = 4 * quads + thread_index(); at < count; at += LP_JOB_THREADS) {
        uint64_t from = position_of(at, order);
        float value = form == LP_FORM_FLOAT32 ? ((const float *)array)[from]
                                              : widen(((const uint16_t *)array)[from], form);
        *tile_value(at) = landing == REPLACE ? value : land(*tile_value(at), value, landing);
    }
    sync_block();
}

/* With a constant `form`, no value needs a branch. */
LP_INLINE void store_halves(uint8_t *array, enum order order, unsigned form, uint32_t quads,
                            float saturates_to)
{
    NOT_UNROLLED for (uint32_t index = thread_index(); index < quads; index += LP_JOB_THREADS)
    {
        struct lp_quad quad = *tile_quad(index);
        struct two_words halves = {{0}};
        UNROLLED for (int j = 0; j < 4; j++)
        {
            halves.word[j / 2] |= (uint32_t)narrow(quad.value[j], form, saturates_to) << j % 2 * 16;
        }
        ((struct two_words *)array)[quad_position(index, order)] = halves;
    }
}

STAGE void store_values(uint64_t address, enum order order, unsigned form)
{
    uint8_t *array = global_memory(address);
    uint32_t quads = whole_quads(address, form), count = tile_count();
    float saturates_to = block_memory()->job.saturates_to;
    if (form == LP_FORM_FLOAT32) {
        for (uint32_t index = thread_index(); index < quads; index += LP_JOB_THREADS)
            ((struct lp_quad *)array)[quad_position(index, order)] = *tile_quad(index);
    } else if (form == LP_FORM_FLOAT16) {
        store_halves(array, order, LP_FORM_FLOAT16, quads, saturates_to);
    } else if (form == LP_FORM_BFLOAT16) {
        store_halves(array, order, LP_FORM_BFLOAT16, quads, saturates_to);
    } else {
        store_halves(array, order, LP_FORM_BITS16, quads, saturates_to);
    }
    NOT_UNROLLED for (uint32_t at = 4 * quads + thread_index(); at < count; at += LP_JOB_THREADS)
    {
        if (form == LP_FORM_FLOAT32)
            ((float *)array)[position_of(at, order)] = *tile_value(at);
        else
            ((uint16_t *)array)[position_of(at, order)] =
                narrow(*tile_value(at), form, saturates_to);
    }
}

/* Copies plain values of that form into an array, bit for bit. */
STAGE void scatter_bits(uint64_t address, uint64_t values, unsigned form)
{
    uint8_t *array = global_memory(address);
    const uint8_t *from = global_memory(values);
    uint32_t quads = whole_quads(address, form), count = tile_count();
    NOT_UNROLLED for (uint32_t index = thread_index(); index < quads; index += LP_JOB_THREADS)
    {
        uint64_t to = quad_position(index, DEALT);
        if (form == LP_FORM_FLOAT32)
            ((struct four_words *)array)[to] = ((const struct four_words *)from)[index];
        else
            ((struct two_words *)array)[to] = ((const struct two_words *)from)[index];
    }
    NOT_UNROLLED for (uint32_t at = 4 * quads + thread_index(); at < count; at += LP_JOB_THREADS)
    {
        if (form == LP_FORM_FLOAT32)
            ((uint32_t *)array)[position_of(at, DEALT)] = ((const uint32_t *)from)[at];
        else
            ((uint16_t *)array)[position_of(at, DEALT)] = ((const uint16_t *)from)[at];
    }
}

LP_INLINE void prefetch_residual(void)
{
    uint32_t at = thread_index() * (LP_TILE_VALUES / LP_JOB_THREADS); /* a line for each thread */
    if (at < tile_count())
        prefetch_line(block_memory()->job.residual + position_of(at, DEALT) * sizeof(float));
}

STAGE void clear_residual(void)
{
    float *residual = (float *)global_memory(block_memory()->job.residual);
    uint32_t count = tile_count();
    for (uint32_t at = thread_index(); at < count; at += LP_JOB_THREADS)
        residual[position_of(at, DEALT)] = 0;
}

/* The tile holds rounding errors. A residual that the job has taken counts as zeros. */
STAGE void add_to_residual(void)
{
    const struct lp_job *job = &block_memory()->job;
    float *residual = (float *)global_memory(job->residual), factor = job->residual_factor;
    uint32_t quads = whole_quads(job->residual, LP_FORM_FLOAT32), count = tile_count();
    bool is_taken = job->flags & LP_JOB_TAKES_RESIDUAL;
    struct lp_quad kept[QUADS_PER_THREAD];
    if (quads > 0) {
        UNROLLED for (uint32_t i = 0; i < QUADS_PER_THREAD; i++)
        {
            uint32_t index = thread_index() + i * LP_JOB_THREADS;
            struct lp_quad nothing = {{0}};
            kept[i] = index < quads && !is_taken
                          ? ((const struct lp_quad *)residual)[quad_position(index, DEALT)]
                          : nothing;
        }
        UNROLLED for (uint32_t i = 0; i < QUADS_PER_THREAD; i++)
        {
            uint32_t index = thread_index() + i * LP_JOB_THREADS;
            if (index >= quads)
                continue;
            struct lp_quad errors = *tile_quad(index);
            UNROLLED for (int j = 0; j < 4; j++)
            {
                kept[i].value[j] = lp_residual_with(kept[i].value[j], errors.value[j], factor);
            }
            ((struct lp_quad *)residual)[quad_position(index, DEALT)] = kept[i];
        }
    }
    NOT_UNROLLED for (uint32_t at = 4 * quads + thread_index(); at < count; at += LP_JOB_THREADS)
    {
        float *value = &residual[position_of(at, DEALT)];
        *value = lp_residual_with(is_taken ? 0 : *value, *tile_value(at), factor);
    }
    sync_block();
}

/* Codecs and sum_squares() take the values after the last up to a whole block. */
LP_INLINE void clear_padding(void)
{
    uint32_t count = tile_count(), padding = -count % LP_ADAPTIVE_BLOCK;
    if (padding == 0)
        return;
    if (thread_index() < padding)
        *tile_value(count + thread_index()) = 0;
    sync_block();
}

LP_INLINE void scale_values(float operand, bool multiplies)
{
    uint32_t quads = (tile_count() + 3) / 4;
    NOT_UNROLLED for (uint32_t index = thread_index(); index < quads; index += LP_JOB_THREADS)
    {
        struct lp_quad quad = *tile_quad(index);
        UNROLLED for (int j = 0; j < 4; j++)
        {
            float value = quad.value[j];
            quad.value[j] = lp_canonical_float(multiplies ? value * operand : value / operand);
        }
        *tile_quad(index) = quad;
    }
}

STAGE void divide_values(float divisor)
{
    /* The reciprocal of a power of two is exact, and so gives the same quotients. */
    if (lp_float_bits(divisor) << 9 == 0)
        scale_values(1 / divisor, true);
    else
        scale_values(divisor, false);
    sync_block();
}

/* Only the first warp gets the sum. */
STAGE double sum_squares(void)
{
    uint32_t quads = (tile_count() + 3) / 4;
    double sum = 0;
    NOT_UNROLLED for (uint32_t index = thread_index(); index < quads; index += LP_JOB_THREADS)
    {
        struct lp_quad quad = *tile_quad(index);
        UNROLLED for (int j = 0; j < 4; j++)
        {
            sum += (double)quad.value[j] * quad.value[j];
        }
    }
    return lp_canonical_double(block_sum_doubles(sum));
}

#endif
