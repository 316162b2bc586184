/* Compiles every kernel for the including file's instruction set, as the table KERNELS. */
#include "codec/kernels/adaptive.h"
#include "codec/kernels/fingerprint.h"
#include "codec/kernels/grid.h"
#include "codec/kernels/integer.h"
#include "codec/kernels/loops.h"
#include "codec/kernels/lossless.h"
#include "codec/kernels/minifloat.h"
#include "codec/kernels/nvfp4.h"
#include "codec/kernels/sketch.h"

const struct lp_kernels KERNELS = {
    .integer_encode = integer_encode,
    .integer_decode = integer_decode,
    .minifloat_encode = minifloat_encode,
    .minifloat_decode = minifloat_decode,
    .nvfp4_encode = nvfp4_encode,
    .nvfp4_decode = nvfp4_decode,
    .adaptive_survey = adaptive_survey,
    .adaptive_code_bytes = adaptive_code_bytes,
    .adaptive_encode = adaptive_encode,
    .adaptive_decode = adaptive_decode,
    .pack = pack,
    .unpack = unpack,
    .grid_peaks = grid_peaks,
    .grid_encode = grid_encode,
    .grid_decode = grid_decode,
    .mark_differences = mark_differences,
    .split_planes = split_planes,
    .join_planes = join_planes,
    .varying_bits = varying_bits,
    .put_bits = put_bits,
    .get_bits = get_bits,
    .centre = centre,
    .uncentre = uncentre,
    .sum_high_bits = sum_high_bits,
    .put_unary = put_unary,
    .find_unary_end = find_unary_end,
    .get_unary = get_unary,
    .fingerprint = fingerprint,
    .combine = combine,
    .convert = convert,
    .divide = divide,
    .sum_squares = sum_squares,
    .sketch_add = sketch_add,
    .max_finite = max_finite,
    .residual_keep = residual_keep,
    .subtract = subtract,
    .narrow_scaled = narrow_scaled,
    .widen_scaled = widen_scaled,
};
