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
    LP_SOURCES_AT_ONCE = 8,
};

struct __attribute__((aligned(16))) lp_quad {
    float value[4];
};

/* A job's source, once its prefix and its report have been read. */
struct lp_opened_source {
    uint64_t payload, key;
    double squared_error, sources_error, squared_norm, squared_input;
    uint32_t bytes;
    uint32_t format; /* LP_TILE_FORMATS if it is malformed */
    int32_t culprit;
};

struct lp_block_memory {
    struct lp_quad tile[LP_TILE_VALUES / 4];
    struct lp_job job;
    struct lp_job_report report; /* only the first thread touches it */
    struct lp_opened_source sources[LP_SOURCES_AT_ONCE];
    uint32_t runs[LP_MOST_TILE_RUNS]; /* which of its arrays' runs the tile has */
    /* Of the payload that was encoded: its parts at shared_codes() and at after_codes(). */
    uint32_t code_bytes, other_bytes;
    double rounding_error; /* squared; likewise only for the first thread */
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
