/* Small arithmetic that every layer needs. */
#ifndef LP_BASE_UTIL_H
#define LP_BASE_UTIL_H

#include <stddef.h>
#include <stdint.h>

#define LP_LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define LP_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LP_MAX(a, b) ((a) > (b) ? (a) : (b))

/* Marks a function that the CUDA kernels call too. */
#ifdef __CUDACC__
#define LP_PORTABLE __device__
#else
#define LP_PORTABLE
#endif

static inline LP_PORTABLE uint64_t lp_divide_up(uint64_t value, uint64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline LP_PORTABLE uint64_t lp_round_up(uint64_t value, uint64_t multiple)
{
    return lp_divide_up(value, multiple) * multiple;
}

/* Folds `value` into `hash`, with the finalizer of SplitMix64. Not for secrets. */
static inline LP_PORTABLE uint64_t lp_hash(uint64_t hash, uint64_t value)
{
    uint64_t mixed = (hash ^ value) + 0x9e3779b97f4a7c15U;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9U;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111ebU;
    return (mixed ^ (mixed >> 31)) + (hash << 1);
}

static inline LP_PORTABLE uint64_t lp_hash_text(uint64_t hash, const char *text)
{
    for (; *text; text++)
        hash = lp_hash(hash, (unsigned char)*text);
    return hash;
}

/* For prefetching, where a pointer beyond its array would be undefined. */
static inline const void *lp_address_after(const void *start, size_t bytes)
{
    return (const void *)((uintptr_t)start + bytes); // NOLINT(performance-no-int-to-ptr)
}

#endif
