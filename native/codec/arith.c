#include "codec/arith.h"

#include <string.h>

#include "base/util.h"
#include "codec/kernels/kernels.h"

static const struct lp_dtype_info dtypes[] = {
    [LPCOLL_FLOAT32] = {"float32", 4, true, LPCOLL_FLOAT32, LPCOLL_FLOAT32},
    [LPCOLL_FLOAT64] = {"float64", 8, true, LPCOLL_FLOAT64, LPCOLL_FLOAT64},
    [LPCOLL_FLOAT16] = {"float16", 2, true, LPCOLL_FLOAT16, LPCOLL_FLOAT32},
    [LPCOLL_BFLOAT16] = {"bfloat16", 2, true, LPCOLL_BFLOAT16, LPCOLL_FLOAT32},
    [LPCOLL_COMPLEX64] = {"complex64", 8, true, LPCOLL_FLOAT32, LPCOLL_FLOAT32},
    [LPCOLL_COMPLEX128] = {"complex128", 16, true, LPCOLL_FLOAT64, LPCOLL_FLOAT64},
    [LPCOLL_INT8] = {"int8", 1, false, LPCOLL_INT8, LPCOLL_INT8},
    [LPCOLL_INT16] = {"int16", 2, false, LPCOLL_INT16, LPCOLL_INT16},
    [LPCOLL_INT32] = {"int32", 4, false, LPCOLL_INT32, LPCOLL_INT32},
    [LPCOLL_INT64] = {"int64", 8, false, LPCOLL_INT64, LPCOLL_INT64},
    [LPCOLL_UINT8] = {"uint8", 1, false, LPCOLL_UINT8, LPCOLL_UINT8},
    [LPCOLL_UINT16] = {"uint16", 2, false, LPCOLL_UINT16, LPCOLL_UINT16},
    [LPCOLL_UINT32] = {"uint32", 4, false, LPCOLL_UINT32, LPCOLL_UINT32},
    [LPCOLL_UINT64] = {"uint64", 8, false, LPCOLL_UINT64, LPCOLL_UINT64},
    [LPCOLL_BOOL] = {"bool", 1, false, LPCOLL_BOOL, LPCOLL_BOOL},
};

const struct lp_dtype_info *lp_dtype_info(lpcoll_dtype dtype)
{
    return (size_t)dtype < LP_LENGTH(dtypes) ? &dtypes[dtype] : NULL;
}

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
        memcpy(out, in, count * dtypes[from].size);
}

void lp_divide(lpcoll_dtype wide, const void *in, double divisor, void *out, size_t count)
{
    lp_kernels()->divide(wide, in, divisor, out, count);
}

double lp_sum_squares(lpcoll_dtype wide, const void *values, size_t count)
{
    return lp_kernels()->sum_squares(wide, values, 1, count);
}

double lp_max_finite(lpcoll_dtype wide, const void *values, size_t count)
{
    return lp_kernels()->max_finite(wide, values, count);
}

void lp_residual_take(lpcoll_dtype wide, const void *in, float *residual, void *out, size_t count)
{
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

#if defined(__x86_64__)

#include <xmmintrin.h>

uint64_t lp_float_mode_enter(void)
{
    enum { DEFAULT_MXCSR = 0x1f80, STATUS_FLAGS = 0x3f };
    unsigned callers_mode = _mm_getcsr();
    if ((callers_mode & ~(unsigned)STATUS_FLAGS) != DEFAULT_MXCSR)
        _mm_setcsr(DEFAULT_MXCSR);
    return callers_mode;
}

void lp_float_mode_leave(uint64_t callers_mode)
{
    if (_mm_getcsr() != callers_mode)
        _mm_setcsr((unsigned)callers_mode);
}

#elif defined(__aarch64__)

uint64_t lp_float_mode_enter(void)
{
    uint64_t callers_mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(callers_mode));
    if (callers_mode)
        __asm__ volatile("msr fpcr, xzr" : : : "memory");
    return callers_mode;
}

void lp_float_mode_leave(uint64_t callers_mode)
{
    if (callers_mode)
        __asm__ volatile("msr fpcr, %0" : : "r"(callers_mode) : "memory");
}

#else

#include <fenv.h>

/* Standard C controls the rounding direction, but knows no flush-to-zero mode. */
uint64_t lp_float_mode_enter(void)
{
    int callers_mode = fegetround();
    fesetround(FE_TONEAREST);
    return (uint64_t)callers_mode;
}

void lp_float_mode_leave(uint64_t callers_mode)
{
    fesetround((int)callers_mode);
}

#endif
