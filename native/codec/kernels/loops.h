/* The kernels behind arith.h: mostly plain loops, written so that the compiler vectorizes them. */
#ifndef LP_CODEC_KERNELS_LOOPS_H
#define LP_CODEC_KERNELS_LOOPS_H

#include <math.h>

#include "codec/kernels/lanes.h"

/* An output that equals an input is harmless, but fails the compiler's own test for overlap. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* out[i] = expression, in which `a` is left[i] and `b` is right[i]. */
#define EACH_PAIR(type, expression)                                                                \
    do {                                                                                           \
        INDEPENDENT for (size_t i = 0; i < count; i++)                                             \
        {                                                                                          \
            type a = ((const type *)left)[i], b = ((const type *)right)[i];                        \
            ((type *)out)[i] = (type)(expression);                                                 \
        }                                                                                          \
    } while (0)

#define EACH_PAIR_BY_OP(type, sum, product, least, greatest)                                       \
    do {                                                                                           \
        if (op == LPCOLL_PROD)                                                                     \
            EACH_PAIR(type, product);                                                              \
        else if (op == LPCOLL_MIN)                                                                 \
            EACH_PAIR(type, least);                                                                \
        else if (op == LPCOLL_MAX)                                                                 \
            EACH_PAIR(type, greatest);                                                             \
        else                                                                                       \
            EACH_PAIR(type, sum);                                                                  \
    } while (0)

/* Sums and products are taken in `wrapping`, an unsigned type, where overflow is defined. */
#define COMBINE_INTEGERS(type, wrapping)                                                           \
    EACH_PAIR_BY_OP(type, (wrapping)a + (wrapping)b, (wrapping)a * (wrapping)b, LP_MIN(a, b),      \
                    LP_MAX(a, b))

/* Sums are split over this many accumulators on every path, so that their bits agree. */
enum { ACCUMULATORS = 32 };

/* The two candidates differ only for zeros of both signs, and OR then gives -0. */
LP_INLINE float least_float(float a, float b)
{
    float least = lp_float_from(lp_float_bits(a < b ? a : b) | lp_float_bits(b < a ? b : a));
    return lp_canonical_float(least);
}

LP_INLINE double least_double(double a, double b)
{
    double least = lp_double_from(lp_double_bits(a < b ? a : b) | lp_double_bits(b < a ? b : a));
    return lp_canonical_double(least);
}

/* Compilers fuse the products of a vectorized complex multiplication, whatever they are told. */
#define MULTIPLY_COMPLEX(type, tidy)                                                               \
    for (size_t i = 0; i < 2 * count; i += 2) {                                                    \
        const type *a = (const type *)left + i, *b = (const type *)right + i;                      \
        volatile type products[] = {a[0] * b[0], a[1] * b[1], a[0] * b[1], a[1] * b[0]};           \
        ((type *)out)[i] = tidy(products[0] - products[1]);                                        \
        ((type *)out)[i + 1] = tidy(products[2] + products[3]);                                    \
    }

static void combine_floats(lpcoll_op op, const void *left, const void *right, void *out,
                           size_t count)
{
    EACH_PAIR_BY_OP(float, lp_canonical_float(a + b), lp_canonical_float(a * b), least_float(a, b),
                    lp_canonical_float(-least_float(-a, -b)));
}

static void combine_doubles(lpcoll_op op, const void *left, const void *right, void *out,
                            size_t count)
{
    EACH_PAIR_BY_OP(double, lp_canonical_double(a + b), lp_canonical_double(a * b),
                    least_double(a, b), lp_canonical_double(-least_double(-a, -b)));
}

static void combine(lpcoll_dtype dtype, lpcoll_op op, const void *left, const void *right,
                    void *out, size_t count)
{
    switch (dtype) {
    case LPCOLL_FLOAT32:
        combine_floats(op, left, right, out, count);
        break;
    case LPCOLL_FLOAT64:
        combine_doubles(op, left, right, out, count);
        break;
    case LPCOLL_COMPLEX64:
        if (op == LPCOLL_PROD)
            MULTIPLY_COMPLEX(float, lp_canonical_float)
        else
            combine_floats(op, left, right, out, 2 * count);
        break;
    case LPCOLL_COMPLEX128:
        if (op == LPCOLL_PROD)
            MULTIPLY_COMPLEX(double, lp_canonical_double)
        else
            combine_doubles(op, left, right, out, 2 * count);
        break;
    case LPCOLL_INT8:
        COMBINE_INTEGERS(int8_t, uint32_t);
        break;
    case LPCOLL_INT16:
        COMBINE_INTEGERS(int16_t, uint32_t);
        break;
    case LPCOLL_INT32:
        COMBINE_INTEGERS(int32_t, uint32_t);
        break;
    case LPCOLL_INT64:
        COMBINE_INTEGERS(int64_t, uint64_t);
        break;
    case LPCOLL_UINT8:
        COMBINE_INTEGERS(uint8_t, uint32_t);
        break;
    case LPCOLL_UINT16:
        COMBINE_INTEGERS(uint16_t, uint32_t);
        break;
    case LPCOLL_UINT32:
        COMBINE_INTEGERS(uint32_t, uint32_t);
        break;
    case LPCOLL_UINT64:
        COMBINE_INTEGERS(uint64_t, uint64_t);
        break;
    case LPCOLL_BOOL:
        EACH_PAIR_BY_OP(uint8_t, (a | b) != 0, LP_MIN(a, b) != 0, LP_MIN(a, b) != 0, (a | b) != 0);
        break;
    default: /* 16-bit floats are widened first, and 8-bit ones are only moved */
        break;
    }
}

static void subtract(lpcoll_dtype wide, const void *left, const void *right, void *out,
                     size_t count)
{
    if (wide == LPCOLL_FLOAT32)
        EACH_PAIR(float, lp_canonical_float(a - b));
    else
        EACH_PAIR(double, lp_canonical_double(a - b));
}

static void widen_scaled(const float *in, double factor, const double *addend, double *out,
                         size_t count)
{
    if (addend) {
        INDEPENDENT for (size_t i = 0; i < count; i++)
        {
            out[i] = lp_canonical_double(addend[i] + in[i] * factor);
        }
    } else {
        for (size_t i = 0; i < count; i++)
            out[i] = lp_canonical_double(in[i] * factor);
    }
}

static void widen_float16(const uint16_t *in, float *out, size_t count)
{
    size_t whole = count - count % LANES;
    for (size_t at = 0; at < whole; at += LANES)
        store(out + at, canonical(load_float16(in + at)));
    for (size_t at = whole; at < count; at++)
        out[at] = lp_from_float16(in[at]);
}

static void narrow_float16(const float *in, uint16_t *out, size_t count)
{
    size_t whole = count - count % LANES;
    for (size_t at = 0; at < whole; at += LANES)
        store_float16(out + at, canonical(load(in + at)));
    for (size_t at = whole; at < count; at++)
        out[at] = lp_to_float16(in[at]);
}

static void convert(lpcoll_dtype from, const void *in, lpcoll_dtype to, void *out, size_t count)
{
    const uint16_t *halves = in;
    const float *floats = in;
    if (from == LPCOLL_FLOAT16)
        widen_float16(halves, out, count);
    else if (from == LPCOLL_BFLOAT16)
        for (size_t i = 0; i < count; i++)
            ((float *)out)[i] = lp_from_bfloat16(halves[i]);
    else if (from == LPCOLL_FLOAT64)
        for (size_t i = 0; i < count; i++)
            ((float *)out)[i] = lp_canonical_float((float)((const double *)in)[i]);
    else if (to == LPCOLL_FLOAT16)
        narrow_float16(floats, out, count);
    else if (to == LPCOLL_BFLOAT16)
        for (size_t i = 0; i < count; i++)
            ((uint16_t *)out)[i] = lp_to_bfloat16(floats[i]);
    else
        widen_scaled(floats, 1, NULL, out, count);
}

static void divide(lpcoll_dtype wide, const void *in, double divisor, void *out, size_t count)
{
    const void *left = in, *right = in;
    if (wide == LPCOLL_FLOAT64)
        EACH_PAIR(double, ((void)b, lp_canonical_double(a / divisor)));
    else if ((float)divisor == divisor)
        EACH_PAIR(float, ((void)b, lp_canonical_float(a / (float)divisor)));
    else
        EACH_PAIR(float, ((void)b, lp_canonical_float((float)(a / divisor))));
}

LP_INLINE double wide_value(lpcoll_dtype wide, const void *values, size_t i)
{
    return wide == LPCOLL_FLOAT32 ? ((const float *)values)[i] : ((const double *)values)[i];
}

LP_INLINE double total_of(const double *sums)
{
    double total = 0;
    for (size_t i = 0; i < ACCUMULATORS; i++)
        total += sums[i];
    return total;
}

LP_INLINE double sum_squares_as(lpcoll_dtype wide, const void *values, double factor, size_t count)
{
    double sums[ACCUMULATORS] = {0};
    size_t whole = count - count % ACCUMULATORS;
    for (size_t first = 0; first < whole; first += ACCUMULATORS) {
        for (size_t i = 0; i < ACCUMULATORS; i++) {
            double value = wide_value(wide, values, first + i) * factor;
            sums[i] += value * value;
        }
    }
    double total = total_of(sums);
    for (size_t i = whole; i < count; i++) {
        double value = wide_value(wide, values, i) * factor;
        total += value * value;
    }
    return lp_canonical_double(total);
}

static double sum_squares(lpcoll_dtype wide, const void *values, double factor, size_t count)
{
    if (wide == LPCOLL_FLOAT64)
        return sum_squares_as(LPCOLL_FLOAT64, values, factor, count);
    return sum_squares_as(LPCOLL_FLOAT32, values, 1, count) * factor * factor;
}

static double narrow_scaled(const double *in, double factor, float *out, size_t count)
{
    double sums[ACCUMULATORS] = {0};
    for (size_t first = 0; first < count; first += ACCUMULATORS) {
        size_t length = LP_MIN(count - first, (size_t)ACCUMULATORS);
        for (size_t i = 0; i < length; i++) {
            double value = in[first + i] * factor;
            out[first + i] = lp_canonical_float((float)value);
            double square = (value - (float)value) * (value - (float)value);
            sums[i] += lp_double_from(lp_double_bits(square) & -(uint64_t)(square < INFINITY));
        }
    }
    return total_of(sums);
}

static double max_finite(lpcoll_dtype wide, const void *values, size_t count)
{
    if (wide == LPCOLL_FLOAT32) {
        int32_t peak = 0;
        for (size_t i = 0; i < count; i++) {
            int32_t bits = (int32_t)lp_float_bits(((const float *)values)[i]) & INT32_MAX;
            bits &= -(int32_t)(bits < LP_FLOAT_INF);
            peak = LP_MAX(peak, bits);
        }
        return lp_float_from((uint32_t)peak);
    }
    int64_t peak = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t bits = (int64_t)lp_double_bits(((const double *)values)[i]) & INT64_MAX;
        bits &= -(int64_t)(bits < INT64_C(0x7ff) << 52);
        peak = LP_MAX(peak, bits);
    }
    return lp_double_from((uint64_t)peak);
}

static void residual_keep(lpcoll_dtype wide, const void *values, const void *rounded, double factor,
                          float *residual, size_t count)
{
    if (wide == LPCOLL_FLOAT32) {
        const float *before = values, *after = rounded;
        for (size_t i = 0; i < count; i++)
            residual[i] = lp_residual_with(residual[i], before[i] - after[i], (float)factor);
    } else {
        const double *before = values, *after = rounded;
        for (size_t i = 0; i < count; i++)
            residual[i] = lp_finite_or_zero((float)(residual[i] + (before[i] - after[i]) * factor));
    }
}

#endif
