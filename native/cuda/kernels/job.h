/* What the host and the CUDA kernels agree on: plain data, laid out alike on both sides.
 *
 * A launch has one thread block for each job, and its jobs may have any mix of codecs. A job takes
 * one tile through the stages below, in their order. Its results have the bits of the CPU's.
 *
 * Tiles come and go as the records of call/message.h, at multiples of 16 bytes, so the host need
 * not see a payload or know its size. All addresses are the device's, and 0 skips their stage. */
#ifndef LP_CUDA_KERNELS_JOB_H
#define LP_CUDA_KERNELS_JOB_H

#include <stdint.h>

#include "call/message.h"
#include "codec/dealing.h"

#define LP_JOBS_KERNEL "lp_run_jobs"
enum { LP_JOB_THREADS = 512 };

/* How an array's values lie in memory. Its address is aligned to one value; 16 bytes are faster. */
enum lp_job_form {
    LP_FORM_FLOAT32, /* or any 32 bits that are only moved */
    LP_FORM_FLOAT16,
    LP_FORM_BFLOAT16,
    LP_FORM_BITS16, /* they are only moved */
};

enum {
    LP_JOB_TAKES_RESIDUAL = 1 << 0,
    LP_JOB_MEASURES_NORM = 1 << 1,
    LP_JOB_ENCODES = 1 << 2,
    /* The values are a final result, which every rank must store alike. */
    LP_JOB_FINISHES = 1 << 3,
    /* Its one source is such a result. Plain values are copied to `output` bit for bit. */
    LP_JOB_RELAYS = 1 << 4,
    LP_JOB_MEASURES_INPUT = 1 << 5,
    LP_JOB_LOADS_SUM = 1 << 6,
    LP_JOB_STORES_SUM = 1 << 7,
};

/* The fields of lp_codec that kernels need. All are 0 for `exact`. */
struct lp_job_codec {
    double bits, most_bits; /* of the payload that the job makes; of any that it takes */
    uint64_t seed;
    uint32_t code_capacity; /* bytes of shared memory for a tile's codes */
    uint8_t family;         /* an enum lp_gpu_family */
    uint8_t block_shift;    /* a block has 2^block_shift values */
    uint8_t width, mantissa_bits, scaling, rounding, bias, log2_terms;
};

/* A job writes all of it. It may travel with the job's record, to be a source's `report`. A relay
 * has its source's sums. */
struct lp_job_report {
    /* Of the job's rounding, plus its sources' reports' over the square of `divisor`. The last
     * digits of both sums differ from the CPU's. */
    double squared_error;
    double sources_error;                     /* the second of those two parts */
    double squared_norm;                      /* if it was measured */
    double squared_input;                     /* likewise, plus its sources' reports' */
    uint32_t produced_bytes, produced_format; /* as in the record's prefix */
    /* If set, the job stopped at a source, its `output` is as it was, and its record is malformed
     * too. A source whose report is malformed passes on its culprit. */
    uint32_t malformed;
    int32_t culprit; /* that source's `sender` */
};

struct lp_job_source {
    uint64_t record;
    uint64_t key;          /* as in lp_tile */
    uint64_t report;       /* of the job that made the record, or 0 */
    uint32_t record_bytes; /* no more is read, whatever the prefix says */
    int32_t sender;
};

/* `input` may equal `output` if their forms are the same; nothing else that a launch writes may
 * overlap what it reads or writes. */
struct lp_job {
    uint16_t count; /* 1 to LP_TILE_VALUES */
    uint8_t flags;
    uint8_t input_form, native_form, output_form; /* the second is that of LP_TILE_NATIVE */
    uint8_t plain_format;                         /* LP_TILE_NATIVE or LP_TILE_WIDE */
    struct lp_job_codec codec;
    /* Where the tile lies in `input`, `residual` and `output`; it starts at a multiple of 4. A sum,
     * as LP_JOB_LOADS_SUM and LP_JOB_STORES_SUM mark it, is only the tile. */
    struct lp_dealing dealing;

    /* 1. The values are the input, or a sum that an earlier job stored. LP_JOB_MEASURES_INPUT sums
     * their squares. With
     * LP_JOB_TAKES_RESIDUAL, the residual is added and cleared. They are divided by `headroom`, a
     * power of two. */
    uint64_t input, residual;
    float headroom; /* 0 or 1 for none */

    /* 2. The sources are added in their order. If there is no input, the first becomes the values.
     */
    uint32_t first_source, source_count; /* in the launch's list */

    /* 3. Unless `divisor` is 0 they are divided by it, which makes NaNs canonical even if it is 1.
     *    Then LP_JOB_MEASURES_NORM sums their squares. */
    float divisor;

    /* 4. LP_JOB_ENCODES rounds them to a payload, and adds the errors times `residual_factor`,
     *    unless it is 0, to the residual. With LP_JOB_FINISHES they become the decoded values;
     *    without, there is no `output`. A payload above `most_coded_bytes` is dropped, and without
     *    LP_JOB_FINISHES so is the rounding. */
    uint64_t key;
    float residual_factor; /* 0 without LP_JOB_ENCODES */
    uint32_t most_coded_bytes;

    /* 5. The record gets that payload, or else the values in `plain_format`, and then zeros up to
     *    `record_bytes`. */
    uint64_t record;
    uint32_t record_bytes;

    /* 6. They are stored. Magnitudes above float16's largest, up to `saturates_to`, become that
     *    largest: here, and in a plain record. */
    float saturates_to; /* 0 for none */
    uint64_t output;

    uint64_t report;
};

/* The one parameter of that kernel, passed by value. */
struct lp_job_list {
    uint64_t jobs; /* indexed by thread block */
    uint64_t sources;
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
