/* The inner loops of codec/, compiled once per instruction set from one source.
 *
 * scalar.c, avx2.c and their siblings each define the few operations that lanes.h lists, and then
 * include table.h. With one lane the source is plain C: that is the reference. */
#ifndef LP_CODEC_KERNELS_KERNELS_H
#define LP_CODEC_KERNELS_KERNELS_H

#include "codec/family.h"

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

struct lp_kernels {
    lp_encode_kernel *integer_encode, *minifloat_encode;
    lp_decode_kernel *integer_decode, *minifloat_decode;

    /* As in arith.h, but sum_squares first multiplies each value by `factor`. */
    void (*combine)(lpcoll_dtype dtype, lpcoll_op op, const void *left, const void *right,
                    void *out, size_t count);
    void (*convert)(lpcoll_dtype from, const void *in, lpcoll_dtype to, void *out, size_t count);
    void (*divide)(lpcoll_dtype wide, const void *in, double divisor, void *out, size_t count);
    double (*sum_squares)(lpcoll_dtype wide, const void *values, double factor, size_t count);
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
