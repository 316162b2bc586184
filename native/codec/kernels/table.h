/* Compiles every kernel for the including file's instruction set, as the table KERNELS. */
#include "codec/kernels/integer.h"
#include "codec/kernels/loops.h"
#include "codec/kernels/minifloat.h"

const struct lp_kernels KERNELS = {
    .integer_encode = integer_encode,
    .integer_decode = integer_decode,
    .minifloat_encode = minifloat_encode,
    .minifloat_decode = minifloat_decode,
    .combine = combine,
    .convert = convert,
    .divide = divide,
    .sum_squares = sum_squares,
    .max_finite = max_finite,
    .residual_keep = residual_keep,
    .subtract = subtract,
    .narrow_scaled = narrow_scaled,
    .widen_scaled = widen_scaled,
};
