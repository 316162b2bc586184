/* What the host and the CUDA kernels agree on: plain data, laid out alike on both sides.
 *
 * A launch has one thread block for each job. A job takes one tile through the stages below, in
 * their order, and skips those whose address is 0. Its results have the bits of the CPU's. */
#ifndef LP_CUDA_KERNELS_JOB_H
#define LP_CUDA_KERNELS_JOB_H

#include <stdint.h>

enum { LP_JOB_THREADS = 512 };

/* How a tile's values lie in memory. Any address is aligned to one value; 16 bytes are faster. */
enum lp_job_form {
    LP_FORM_FLOAT32,
    LP_FORM_FLOAT16,
    LP_FORM_BFLOAT16,
    LP_FORM_CODED, /* a payload of the launch's codec, at any address */
};

enum {
    LP_JOB_TAKES_RESIDUAL = 1 << 0,
    LP_JOB_MEASURES_NORM = 1 << 1,
    /* Replaces all stages: `received` is copied to `output`, if it has the size of `output_form`.
     */
    LP_JOB_COPIES = 1 << 2,
};

/* Addresses are the device's. `input` may equal `produced` or `output` if their forms are the same;
 * nothing else that a launch writes may overlap what it reads or writes. */
struct lp_job {
    uint32_t count; /* 1 to LP_TILE_VALUES */
    uint32_t flags;
    uint8_t input_form, received_form, produced_form, output_form; /* only payloads may be coded */

    /* 1. The values are the input, or a sum that an earlier job produced. With
     * LP_JOB_TAKES_RESIDUAL, the residual is added and cleared. They are divided by `headroom`, a
     * power of two. */
    float headroom; /* 0 or 1 for none */
    uint64_t input, residual;

    /* 2. A payload is added to them or, if there is no input, becomes them. If it is malformed, or
     * has a size that no encoder gives it, the job ends here. */
    uint64_t received, received_key; /* keys are as in lp_tile */
    uint32_t received_bytes;

    /* 3. Unless `divisor` is 0 they are divided by it, which makes NaNs canonical even if it is 1.
     *    Then LP_JOB_MEASURES_NORM sums their squares. */
    float divisor;

    /* 4. They are written to `produced`. If that is coded, it needs room for lp_codec_bound(); the
     *    rounding errors times `residual_factor`, unless it is 0, are added to the residual; and
     *    the values become the decoded ones. */
    uint64_t produced, produced_key;
    float residual_factor;

    /* 5. They are stored. Magnitudes above float16's largest, up to `saturates_to`, become that
     *    largest: here, and in a `produced` that is not coded. */
    float saturates_to; /* 0 for none */
    uint64_t output;
};

struct lp_job_report {
    double squared_error; /* of a coded `produced`; its last digits differ from the CPU's */
    double squared_norm;  /* likewise; 0 unless it was measured */
    uint32_t produced_bytes;
    uint32_t is_valid; /* 0 if `received` was malformed */
};

/* The fields of lp_codec that kernels need. */
struct lp_job_codec {
    double bits;
    uint64_t seed;
    uint32_t block_shift; /* a block has 2^block_shift values */
    int32_t width, mantissa_bits, scaling, rounding;
    uint32_t code_capacity; /* bytes of shared memory for a tile's codes */
};

/* The one parameter of a codec's kernel, passed by value. */
struct lp_job_list {
    uint64_t jobs, reports; /* the device's addresses of two arrays, indexed by thread block */
    struct lp_job_codec codec;
};

#define LP_STRIDED_COPY_KERNEL "lp_copy_strided"
enum { LP_MAX_DIMENSIONS = 16 };

/* The parameter of that kernel, which takes any number of blocks and no shared memory. */
struct lp_strided_copy {
    uint64_t to, from;   /* the first items; every item is aligned to its size */
    uint64_t count;      /* the product of the shape */
    uint32_t item_bytes; /* 1, 2, 4, 8 or 16 */
    uint32_t dimensions;
    uint64_t shape[LP_MAX_DIMENSIONS];
    int64_t to_strides[LP_MAX_DIMENSIONS], from_strides[LP_MAX_DIMENSIONS]; /* in bytes */
};

#endif
