/* A tile of adaptive:atol, as its coder and its kernels see it. */
#ifndef LP_CODEC_GRID_H
#define LP_CODEC_GRID_H

#include "codec/codec.h"

enum { LP_GRID_BLOCK = 32, LP_GRID_MAX_WIDTH = 52 };

/* The multiples of one step, for all values of a tile. */
struct lp_grid {
    double step, inverse;
    uint64_t noise;
    lpcoll_dtype wide;
    enum lp_rounding rounding;
};

/* A code of `width` bits stands for (base + code) * step. */
struct lp_grid_block {
    int64_t base;
    int width;
};

static inline size_t lp_grid_code_bytes(int width)
{
    return (size_t)width * LP_GRID_BLOCK / 8;
}

static inline int lp_bit_width(uint64_t number)
{
    return number ? 64 - __builtin_clzll(number) : 0;
}

#endif
