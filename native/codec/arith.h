/* Element-wise arithmetic on plain arrays, with the same bits on every instruction set.
 *
 * Pointers are aligned to their element only. An output may equal an input of the same type. */
#ifndef LP_CODEC_ARITH_H
#define LP_CODEC_ARITH_H

#include "base/dtype.h"
#include "base/float_mode.h"

/* out = left op right, on `count` elements of any type but the 16-bit floats. LPCOLL_AVG adds.
 * Integers wrap; on bool, sum and max are "or", prod and min are "and"; complex types have no min
 * or max. min and max pass NaN on and order -0 below +0. Every NaN that comes out is canonical. */
void lp_combine(lpcoll_dtype dtype, lpcoll_op op, const void *left, const void *right, void *out,
                size_t count);

/* Between two real float types, of which one is float32 or both are the same. Rounds to nearest
 * even; what is too large becomes Inf. */
void lp_convert(lpcoll_dtype from, const void *in, lpcoll_dtype to, void *out, size_t count);

/* Adds each value to one of the sums, with a random sign that follows from `key` and its position.
 * That is linear, and the sums' squares add up to about those of the values. */
enum { LP_SKETCH_SUMS = 64 };
void lp_sketch_add(const float *values, size_t count, uint64_t key, float *sums);

/* The functions below take float32 or float64 values, as `wide` says. */

/* out = in / divisor, correctly rounded, with canonical NaNs. */
void lp_divide(lpcoll_dtype wide, const void *in, double divisor, void *out, size_t count);

/* The sum of squares, without overflow or underflow for any float32 input. */
double lp_sum_squares(lpcoll_dtype wide, const void *values, size_t count);

/* The largest finite magnitude, or 0 if there is none. */
double lp_max_finite(lpcoll_dtype wide, const void *values, size_t count);

/* Error feedback: out = in + decay * residual, and residual = 0. */
void lp_residual_take(lpcoll_dtype wide, const void *in, float decay, float *residual, void *out,
                      size_t count);

/* residual += (values - rounded) * factor, or 0 wherever that is not finite. */
void lp_residual_keep(lpcoll_dtype wide, const void *values, const void *rounded, double factor,
                      float *residual, size_t count);

#endif
