/* One pass over a tile of float32 values, as the kernels of the CPU and the GPU see it. */
#ifndef LP_CODEC_KERNELS_PASS_H
#define LP_CODEC_KERNELS_PASS_H

#include "base/util.h"
#include "codec/codec.h"

enum {
    LP_PASS_SCRATCH_BYTES = 3 * 4 * LP_TILE_VALUES,
    /* Kernels count the error in their padding too, so that of a shorter tile is measured. */
    LP_SHORT_TILE = 64,
};

struct lp_pass {
    size_t count;
    uint64_t noise;                            /* the key of its random numbers */
    int shift;                                 /* as in lp_tile */
    float peak;                                /* as in lp_tile, for the first pass; else 0 */
    float global_scale;                        /* nvfp4's, when decoding */
    void *scratch;                             /* LP_PASS_SCRATCH_BYTES on a cache line */
    const void *const *runs, *const *upcoming; /* as in lp_tile */
};

/* The noise of pass number `index` of the tile with this key. */
static inline LP_PORTABLE uint64_t lp_pass_noise(uint64_t seed, uint64_t key, int index)
{
    return lp_hash(lp_hash(lp_hash(0, seed), key), (uint64_t)index);
}

#endif
