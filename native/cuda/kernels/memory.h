/* A thread block's shared memory: this struct, then a payload's codes, then the rest of it. */
#ifndef LP_CUDA_KERNELS_MEMORY_H
#define LP_CUDA_KERNELS_MEMORY_H

#include "codec/adaptive_plan.h"
#include "cuda/kernels/job.h"

enum {
    LP_WARP = 32,
    LP_WARPS = LP_JOB_THREADS / LP_WARP,
    LP_CUDA_MAX_WIDTH = 16,
    LP_CUDA_MAX_BLOCK = LP_WARP * LP_GROUP, /* one warp finds a block's peak */
};

struct __attribute__((aligned(16))) lp_quad {
    float value[4];
};

struct lp_block_memory {
    struct lp_quad tile[LP_TILE_VALUES / 4];
    struct lp_job job;
    struct lp_job_codec codec;
    struct lp_job_report report;
    union {
        int32_t ints[LP_WARPS];
        double doubles[LP_WARPS];
    } by_warp;
};

/* What follows the codes of `adaptive`. Those of other codecs are followed by their scales. */
struct __attribute__((aligned(16))) lp_adaptive_memory {
    struct lp_adaptive_header header; /* these two start the payload */
    uint16_t
        packed_symbols[LP_ADAPTIVE_BLOCKS * LP_MAX_SYMBOL_WIDTH / 16 + 1]; /* one more is read */
    int32_t symbols[LP_ADAPTIVE_BLOCKS];
};

#endif
