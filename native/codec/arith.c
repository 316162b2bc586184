#include "codec/arith.h"

#include <string.h>

#include "base/util.h"
#include "codec/kernels/kernels.h"

void lp_combine(lpcoll_dtype dtype, lpcoll_op op, const void *left, const void *right, void *out,
                size_t count)
{
    lp_kernels()->combine(dtype, op, left, right, out, count);
}

void lp_convert(lpcoll_dtype from, const void *in, lpcoll_dtype to, void *out, size_t count)
{
    if (from != to)
        lp_kernels()->convert(from, in, to, out, count);
    else if (in != out && count > 0)
        memcpy(out, in, count * lp_dtype_info(from)->size);
}

void lp_divide(lpcoll_dtype wide, const void *in, double divisor, void *out, size_t count)
{
    lp_kernels()->divide(wide, in, divisor, out, count);
}

void lp_sketch_add(const float *values, size_t count, uint64_t key, float *sums)
{
    lp_kernels()->sketch_add(values, count, key, sums);
}

double lp_sum_squares(lpcoll_dtype wide, const void *values, size_t count)
{
    return lp_kernels()->sum_squares(wide, values, 1, count);
}

double lp_max_finite(lpcoll_dtype wide, const void *values, size_t count)
{
    return lp_kernels()->max_finite(wide, values, count);
}

void lp_residual_take(lpcoll_dtype wide, const void *in, float decay, float *residual, void *out,
                      size_t count)
{
    if (decay != 1) {
        for (size_t i = 0; i < count; i++)
            residual[i] *= decay;
    }
    if (wide == LPCOLL_FLOAT32)
        lp_combine(wide, LPCOLL_SUM, in, residual, out, count);
    else
        lp_kernels()->widen_scaled(residual, 1, in, out, count);
    memset(residual, 0, count * sizeof *residual);
}

void lp_residual_keep(lpcoll_dtype wide, const void *values, const void *rounded, double factor,
                      float *residual, size_t count)
{
    lp_kernels()->residual_keep(wide, values, rounded, factor, residual, count);
}
