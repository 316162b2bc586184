/* What the threads of a block work out together. All of them must make each call. */
#ifndef LP_CUDA_KERNELS_THREAD_BLOCK_H
#define LP_CUDA_KERNELS_THREAD_BLOCK_H

#include "cuda/kernels/lane.h"
#include "cuda/kernels/memory.h"

LP_INLINE struct lp_block_memory *block_memory(void)
{
    return (struct lp_block_memory *)shared_memory();
}

LP_INLINE unsigned lane_index(void)
{
    return thread_index() % LP_WARP;
}

LP_INLINE unsigned warp_index(void)
{
    return thread_index() / LP_WARP;
}

/* Gives each warp's value to the lane of that warp's number, in all warps. Other lanes get 0. */
LP_INLINE int32_t exchange_among_warps(int32_t value)
{
    int32_t *by_warp = block_memory()->by_warp.ints;
    if (lane_index() == LP_WARP - 1)
        by_warp[warp_index()] = value;
    sync_block();
    value = lane_index() < LP_WARPS ? by_warp[lane_index()] : 0;
    sync_block();
    return value;
}

/* Of values that are not negative. */
LP_INLINE int32_t block_max(int32_t value)
{
    return warp_max(exchange_among_warps(warp_max(value)));
}

struct running_sum {
    int32_t before, total; /* over the threads before this one, and over all */
};

LP_INLINE struct running_sum block_running_sum(int32_t value)
{
    int32_t sum = value;
    UNROLLED for (unsigned distance = 1; distance < LP_WARP; distance *= 2)
    {
        int32_t earlier = warp_read(sum, (lane_index() - distance) % LP_WARP);
        sum += lane_index() >= distance ? earlier : 0;
    }
    int32_t of_warp = exchange_among_warps(sum);
    int32_t before = sum - value + warp_sum(lane_index() < warp_index() ? of_warp : 0);
    return (struct running_sum){before, warp_sum(of_warp)};
}

LP_INLINE double warp_sum_doubles(double value)
{
    UNROLLED for (unsigned distance = 1; distance < LP_WARP; distance *= 2)
    {
        uint64_t bits = lp_double_bits(value);
        uint64_t low = (uint32_t)warp_read((int32_t)bits, lane_index() ^ distance);
        uint64_t high = (uint32_t)warp_read((int32_t)(bits >> 32), lane_index() ^ distance);
        value += lp_double_from(high << 32 | low);
    }
    return value;
}

/* Only the first warp gets the sum. */
LP_INLINE double block_sum_doubles(double value)
{
    double *by_warp = block_memory()->by_warp.doubles;
    value = warp_sum_doubles(value);
    if (lane_index() == 0)
        by_warp[warp_index()] = value;
    sync_block();
    value = thread_index() < LP_WARPS ? by_warp[thread_index()] : 0;
    sync_block();
    return warp_index() == 0 ? warp_sum_doubles(value) : 0;
}

/* Starts to bring up to a tile of float32 into the L2 cache. Only two blocks share a
 * multiprocessor, too few to hide one wait for memory after another. */
LP_INLINE void block_prefetch(uint64_t address, uint32_t bytes)
{
    enum { LINE_BYTES = 128 };
    uint32_t offset = thread_index() * LINE_BYTES;
    if (offset < bytes)
        prefetch_line(address + offset);
}

/* Each thread has several loads under way before its first store. */
#define COPY_UNITS(type)                                                                           \
    do {                                                                                           \
        uint32_t units = bytes / sizeof(type);                                                     \
        NOT_UNROLLED for (uint32_t first = thread_index(); first < units;                          \
                          first += DEPTH * LP_JOB_THREADS)                                         \
        {                                                                                          \
            type held[DEPTH];                                                                      \
            UNROLLED for (uint32_t i = 0; i < DEPTH; i++)                                          \
            {                                                                                      \
                held[i] = ((const type *)from)[LP_MIN(first + i * LP_JOB_THREADS, units - 1)];     \
            }                                                                                      \
            UNROLLED for (uint32_t i = 0; i < DEPTH; i++)                                          \
            {                                                                                      \
                if (first + i * LP_JOB_THREADS < units)                                            \
                    ((type *)to)[first + i * LP_JOB_THREADS] = held[i];                            \
            }                                                                                      \
        }                                                                                          \
        copied = units * sizeof(type);                                                             \
    } while (0)

/* Between any memories, in the widest units that both addresses allow. There is no barrier. */
STAGE void block_copy(void *to, const void *from, uint32_t bytes)
{
    enum { DEPTH = 4 };
    uint32_t alignment = (uint32_t)((uintptr_t)to | (uintptr_t)from), copied = 0;
    if (alignment % 16 == 0)
        COPY_UNITS(struct four_words);
    else if (alignment % 8 == 0)
        COPY_UNITS(struct two_words);
    NOT_UNROLLED for (uint32_t at = copied + thread_index(); at < bytes; at += LP_JOB_THREADS)
    {
        ((uint8_t *)to)[at] = ((const uint8_t *)from)[at];
    }
}

#endif
