/* Codecs: a tile of numbers to bytes and back. */
#ifndef LP_CODEC_CODEC_H
#define LP_CODEC_CODEC_H

#include <stdbool.h>

#include "lpcoll.h"

enum {
    LP_TILE_VALUES = 16384,
    /* No codec's payload for one tile is larger: float64 values, and a little for headers. */
    LP_TILE_MAX_BYTES = 8 * LP_TILE_VALUES + 4096,
    /* For a coded tile's own header and padding. One that exceeds its plain values by more is sent
     * or stored plain. */
    LP_TILE_ALLOWANCE = 64,
    LP_CODEC_SCRATCH_BYTES = 4 * 8 * LP_TILE_VALUES,
    LP_CODEC_NAME_BYTES = 112,
    /* The unit in which an array is dealt over tiles, and in which they are prefetched. */
    LP_RUN_VALUES = 512,
    LP_TILE_RUNS = LP_TILE_VALUES / LP_RUN_VALUES,
};

enum lp_rounding {
    LP_NEAREST,
    LP_STOCHASTIC,
    LP_DITHER,
    /* No option names it: a sum in a fixed format takes it against bias. Its key is the same in
     * every call, so its random numbers depend on the values too. Otherwise each position would
     * lean the same way in every step of training. */
    LP_STOCHASTIC_BY_VALUE,
};

/* What an encoder does about bias, if no random rounding was named. No decoder needs to know. */
enum lp_bias {
    LP_BIAS_BY_FORMAT, /* as the format specifies: only `adaptive` has a gain against it */
    LP_BIAS_AVOIDED,   /* and fixed formats act where kernels/sample.h finds one */
    LP_BIAS_KEPT,      /* not even the gain */
};

/* How the values of a float format are brought into its range. */
enum lp_scaling {
    LP_SCALE_BLOCK, /* by a power of two per block, with which the largest value fits */
    LP_SCALE_MX,    /* by OCP's rule, under which the largest value may saturate */
    LP_SCALE_APS,   /* by lp_tile.shift */
    LP_SCALE_NONE,  /* not at all: what is too large becomes Inf */
    LP_SCALE_CLAMP, /* not at all: what is too large saturates */
};

/* Which stages of cuda/kernels/ code a family's tiles. */
enum lp_gpu_family { LP_GPU_NONE, LP_GPU_INTEGER, LP_GPU_MINIFLOAT, LP_GPU_ADAPTIVE, LP_GPU_NVFP4 };

struct lp_codec;

/* A number on which the ranks must agree, for each array, before any of them encodes it. */
struct lp_prepass {
    lpcoll_op op; /* LPCOLL_MAX or LPCOLL_SUM: joins the tiles' measures, then the ranks' */
    double (*measure)(lpcoll_dtype wide, const void *values, size_t count);
    /* Gives lp_tile.shift, for values that are sums of up to `terms` of the measured ones. */
    int (*decide)(const struct lp_codec *codec, double agreed, int terms);
};

/* A parsed codec string. Plain data: it may be copied. */
struct lp_codec {
    char name[LP_CODEC_NAME_BYTES]; /* canonical: the same for strings that mean the same */
    uint64_t digest;                /* a hash of the name */
    const struct lp_family *family;
    const struct lp_prepass *prepass; /* NULL if it needs none */
    double tolerance;                 /* tol= or atol=, or 0 */
    double decay;   /* what a residual is multiplied by before a call adds it; 0 means 1 */
    uint32_t block; /* values that share a scale; divides LP_TILE_VALUES */
    bool coded;     /* tiles pass through lp_codec_encode and lp_codec_decode */
    bool lossless;  /* the result has the bits that `exact` gives */
    bool deals;     /* a tile takes runs from all over its array: dealing.h */
    /* In `quantize` and `encode`, lp_tile.peak is the array's largest magnitude that is finite in
     * float32. Ranks do not agree on one, as they would in a pre-pass. */
    bool uses_array_peak;

    /* The rest is for the families and their kernels. */
    const struct lp_kernels *kernels;
    int width;            /* bits per value, if all values have as many; else 0 */
    int mantissa_bits;    /* of a float format */
    int significant_bits; /* b, if Gaussian values lose less than 4 / 2^b; 0 if not known */
    enum lp_scaling scaling;
    enum lp_rounding rounding;
    enum lp_bias bias;
    int log2_terms; /* of the sum whose bias is avoided, rounded up */
    int refine;
    uint64_t seed;
    double bits, result_bits; /* those options, or 0 */
    /* For options that only one family has. The member follows from the option's kind. */
    union {
        double real;
        uint64_t integer;
    } parameters[2];
};

extern const struct lp_codec lp_exact_codec;

/* All that an encoding depends on, besides the codec and the values. */
struct lp_tile {
    size_t count;      /* 1 to LP_TILE_VALUES */
    lpcoll_dtype wide; /* the values' type: float32, float64 or, if lossless, any real type */
    uint64_t key;      /* selects the random numbers, with the codec's seed */
    int shift;         /* from the pre-pass; scale=aps multiplies values by 2^shift */
    float peak;        /* see uses_array_peak; 0 leaves it to the tile's own values */
    /* When encoding: under tol=, the most that |error| / |values| may be. Under atol=, the most
     * that any element's error may be, once the decoded values have become elements of `dtype`. */
    double tolerance;
    lpcoll_dtype dtype;
    /* NULL, or if the family takes a base, `count` earlier values of type `wide`. Only their
     * difference from the values is coded, so decoding needs the same ones. `out` may equal them.
     */
    const void *base;
    void *scratch; /* LP_CODEC_SCRATCH_BYTES on a cache line, for the codec to overwrite */
    /* NULL, or where lp_codec_takes_runs allows it, those of an lp_run_table. They stand
     * for `values` when encoding. When decoding they stand for `addend`, or without one for `out`.
     */
    const void *const *runs;
    /* A hint: the addresses of LP_TILE_RUNS runs that the caller will soon touch, and that need not
     * exist. If NULL, they are those that follow. */
    const void *const *upcoming;
};

/* Also fails if LPCOLL_VECTOR names no path that this processor can run. */
lpcoll_result lp_codec_parse(const char *text, struct lp_codec *codec);

/* As if the string's seed= were XORed with `mask`. */
lpcoll_result lp_codec_parse_reseeded(const char *text, uint64_t mask, struct lp_codec *codec);

/* The largest payload for `count` values, at most LP_TILE_MAX_BYTES. It never falls as `count`
 * grows. */
size_t lp_codec_bound(const struct lp_codec *codec, lpcoll_dtype wide, size_t count);

/* The payload's size on typical values. It is the bound, unless the size depends on the values. */
size_t lp_codec_expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count);

/* Returns the payload's size, and adds the sum of the squared rounding errors to *squared_error.
 * `payload` is aligned to 8 bytes. */
size_t lp_codec_encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                       void *payload, double *squared_error);

/* out = addend + the decoded values; `addend` may be NULL or equal to `out`. Returns false if the
 * payload is malformed. It never reads more than `bytes` bytes. */
bool lp_codec_decode(const struct lp_codec *codec, const struct lp_tile *tile, const void *payload,
                     size_t bytes, const void *addend, void *out);

/* The kernels in use, such as "avx2" or "scalar". */
const char *lp_vector_path(void);

#endif
