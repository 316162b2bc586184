/* The inner loops of codec/, compiled once per instruction set from one source.
 *
 * scalar.c, avx2.c and their siblings each define the few operations that lanes.h lists, and then
 * include table.h. With one lane the source is plain C: that is the reference. The CUDA kernels do
 * the same with the *_block.h files, and bring loops of their own. */
#ifndef LP_CODEC_KERNELS_KERNELS_H
#define LP_CODEC_KERNELS_KERNELS_H

#include "codec/grid.h"
#include "codec/kernels/pass.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "lpcoll needs a little-endian processor"
#endif

enum {
    LP_GROUP = 16,      /* kernels take values in whole groups */
    LP_CODE_SLACK = 16, /* bytes they may touch after the last code, unless its width is 8 or 16 */
    LP_MAX_SHIFT = 127, /* float32 holds 2^shift and its reciprocal */
};

/* Returns the sum of the squared errors. */
typedef double lp_encode_kernel(const struct lp_codec *codec, const struct lp_pass *pass,
                                const float *values, uint8_t *codes, uint8_t *scales);
typedef void lp_decode_kernel(const struct lp_codec *codec, const struct lp_pass *pass,
                              const uint8_t *codes, const uint8_t *scales, const float *addend,
                              float *out);

/* The blocks of one pass of `adaptive`. Each has a symbol; those from `count` to the next whole
 * group are zero. */
enum {
    LP_ADAPTIVE_BLOCK = 32,
    LP_ADAPTIVE_BLOCKS = LP_TILE_VALUES / LP_ADAPTIVE_BLOCK,
    LP_ADAPTIVE_MAX_WIDTH = 16,
    LP_SCALE_SHIFT = 20, /* a scale is the top bits of a float32 */
    LP_SCALES_PER_OCTAVE = 8,

    LP_LEVEL_SHIFT = 12,
    LP_LEVELS_PER_BIT = 1 << LP_LEVEL_SHIFT,
    /* One for each block, so that position breaks the ties between equal scales. */
    LP_LEVELS_PER_SCALE = LP_LEVELS_PER_BIT / LP_SCALES_PER_OCTAVE,
    /* Any other symbol is 2 + 2 * (how far the block's scale is below the top) + is_rotated. */
    LP_SYMBOL_ZERO = 0,
    LP_SYMBOL_NAN = 1,
};
struct lp_adaptive_plan {
    size_t count;
    int32_t top_scale;
    int32_t symbol_width;
    int32_t level, least_width; /* these give each block's width */
    int32_t gain;               /* the code of a factor for all steps; 0 stands for 1 */
    bool is_dense;              /* no block gives up a code to keep its zeros */
    float limit;                /* decoded magnitudes are cut off here */
};

/* Sums over a pass, of the values x and their errors e before any gain. The last two are whole
 * numbers of a unit that follows from the top scale, so the order of adding cannot change them. */
struct lp_adaptive_sums {
    double squared_error;
    double xe, xx;
};

/* out = addend + the decoded values. Each is the addresses of its runs; `addend` may be NULL. */
struct lp_adaptive_target {
    const void *const *addend, *const *out, *const *upcoming;
};

enum {
    LP_PLANE_BLOCK = 256, /* bytes of a plane that share a centre */
    /* Kernels may touch so many bytes after a plane or its symbols, but none after a payload... */
    LP_BYTES_SLACK = LP_PLANE_BLOCK + 64,
    LP_UNARY_SLACK = 8, /* ...except those that put_unary writes. */
    LP_PLANE_STRIDE = LP_TILE_VALUES + LP_BYTES_SLACK,
};

/* What is done to the bits of a value before they are split into bytes. */
enum lp_transform {
    LP_TRANSFORM_NONE,
    LP_TRANSFORM_FLOAT,  /* the sign goes to the bottom, so that the top byte is the exponent */
    LP_TRANSFORM_SIGNED, /* 0x80...80 is added, so that each byte of a small number is near 128 */
};

struct lp_kernels {
    lp_encode_kernel *integer_encode, *minifloat_encode, *nvfp4_encode;
    lp_decode_kernel *integer_decode, *minifloat_decode, *nvfp4_decode;

    /* Rotates plan->count blocks, padded with zeros to whole groups of blocks, and sets their
     * symbols and priorities, and the plan's top scale and symbol width. Its limit becomes the
     * largest magnitude in the finite blocks. It and the encoding each fetch half of `upcoming`.
     * Here values come and go by the addresses of their runs, as in lp_tile. Returns the number of
     * zeros in blocks that have other values too, or any from a block's worth up if there are more.
     */
    size_t (*adaptive_survey)(const void *const *values, const void *const *upcoming,
                              float *rotated, struct lp_adaptive_plan *plan, int32_t *symbols,
                              int32_t *priorities);
    size_t (*adaptive_code_bytes)(const struct lp_adaptive_plan *plan, const int32_t *priorities);
    /* These two touch no more than `bytes` of codes. Encoding needs just as many as
     * adaptive_code_bytes says. Decoding returns how many it needs, and stops if that is more. */
    struct lp_adaptive_sums (*adaptive_encode)(const struct lp_adaptive_plan *plan,
                                               const int32_t *symbols, enum lp_rounding rounding,
                                               bool has_gain, uint64_t noise,
                                               const void *const *values,
                                               const void *const *upcoming, const float *rotated,
                                               uint8_t *codes, size_t bytes);
    size_t (*adaptive_decode)(const struct lp_adaptive_plan *plan, const int32_t *symbols,
                              enum lp_rounding rounding, uint64_t noise, const uint8_t *codes,
                              size_t bytes, const struct lp_adaptive_target *target);
    /* `count` codes of one width below 16, rounded up to whole groups. */
    void (*pack)(const int32_t *codes, size_t count, int width, uint8_t *bytes);
    void (*unpack)(const uint8_t *bytes, size_t count, int width, int32_t *codes);

    /* The largest magnitude in each block, which is Inf or NaN if it has one. */
    void (*grid_peaks)(lpcoll_dtype wide, const void *values, size_t blocks, double *peaks);
    /* These two take the block at position `start` of their arrays, and need LP_CODE_SLACK. No
     * value may exceed 2^50 steps. */
    struct lp_grid_block (*grid_encode)(const struct lp_grid *grid, const void *values,
                                        size_t start, uint8_t *codes, void *errors);
    void (*grid_decode)(const struct lp_grid *grid, struct lp_grid_block block,
                        const uint8_t *codes, size_t start, void *out);

    /* Sets a bit for each value of `size` bytes that differs from `base`, or without one from 0,
     * and clears the others of their words. Returns how many it sets. */
    size_t (*mark_differences)(const void *values, const void *base, size_t size, size_t count,
                               uint64_t *marks);
    /* Plane i has byte i of each value. Those that are split lie LP_PLANE_STRIDE apart. */
    void (*split_planes)(const void *values, size_t size, size_t count, enum lp_transform transform,
                         uint8_t *planes);
    void (*join_planes)(const uint8_t *const *planes, size_t size, size_t count,
                        enum lp_transform transform, void *values);
    uint8_t (*varying_bits)(const uint8_t *plane, size_t count);
    /* A stream for each of the `chosen` bits. Putting returns their end; getting ORs them in. */
    uint8_t *(*put_bits)(uint8_t *plane, size_t count, uint8_t chosen, uint8_t *out);
    void (*get_bits)(const uint8_t *in, size_t count, uint8_t chosen, uint8_t *plane);
    /* A symbol numbers the distances 0, -1, 1, -2 and so on from its block's centre. Returns the
     * symbols' sum, and fills their last block with zeros, which sum_high_bits needs. */
    size_t (*centre)(const uint8_t *plane, size_t count, uint8_t *centres, uint8_t *symbols);
    void (*uncentre)(uint8_t *plane, size_t count, const uint8_t *centres);
    /* These four are about the symbols without their lowest `k` bits. `upcoming` is NULL, or memory
     * to prefetch meanwhile. find_unary_end returns NULL unless `count` codes, at least one, end
     * with a byte before `end`. get_unary needs that very end. */
    size_t (*sum_high_bits)(const uint8_t *symbols, size_t count, int k);
    uint8_t *(*put_unary)(const uint8_t *symbols, size_t count, int k, uint8_t *out,
                          const void *upcoming);
    const uint8_t *(*find_unary_end)(const uint8_t *at, const uint8_t *end, size_t count);
    void (*get_unary)(const uint8_t *in, const uint8_t *end, size_t count, int k, uint8_t *symbols,
                      const void *upcoming);
    /* What a chunk with this number adds to lp_fingerprint. */
    uint64_t (*fingerprint)(const uint8_t *chunk, size_t bytes, uint64_t number);

    /* As in arith.h, but sum_squares first multiplies each value by `factor`. */
    void (*combine)(lpcoll_dtype dtype, lpcoll_op op, const void *left, const void *right,
                    void *out, size_t count);
    void (*convert)(lpcoll_dtype from, const void *in, lpcoll_dtype to, void *out, size_t count);
    void (*divide)(lpcoll_dtype wide, const void *in, double divisor, void *out, size_t count);
    double (*sum_squares)(lpcoll_dtype wide, const void *values, double factor, size_t count);
    void (*sketch_add)(const float *values, size_t count, uint64_t key, float *sums);
    double (*max_finite)(lpcoll_dtype wide, const void *values, size_t count);
    void (*residual_keep)(lpcoll_dtype wide, const void *values, const void *rounded, double factor,
                          float *residual, size_t count);

    void (*subtract)(lpcoll_dtype wide, const void *left, const void *right, void *out,
                     size_t count);
    /* out = in * factor. Returns the sum of the squared errors of what stays finite. */
    double (*narrow_scaled)(const double *in, double factor, float *out, size_t count);
    /* out = addend + in * factor, where `addend` may be NULL. */
    void (*widen_scaled)(const float *in, double factor, const double *addend, double *out,
                         size_t count);
};

struct lp_vector_path {
    const char *name;
    const struct lp_kernels *kernels;
};

extern const struct lp_kernels lp_scalar_kernels, lp_avx2_kernels, lp_avx512_kernels,
    lp_neon_kernels;

/* The paths that this processor can run, from the scalar one to the fastest. */
const struct lp_vector_path *lp_vector_paths(size_t *count);

/* Those of the path that LPCOLL_VECTOR names, or else of the fastest. */
const struct lp_kernels *lp_kernels(void);

/* Fails if LPCOLL_VECTOR names none of lp_vector_paths(). */
lpcoll_result lp_kernels_check(void);

#endif
