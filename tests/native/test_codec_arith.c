/* The arithmetic of arith.h on every vector path: against known answers, and against each other. */
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "check.h"
#include "codec/arith.h"
#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"

enum { COUNT = 1003, HALVES = 1 << 16 };

static double left[2 * COUNT], right[2 * COUNT], out[2 * COUNT], reference[2 * COUNT];

/* Any bit patterns, and so some NaNs; one word in four is a zero or an Inf of either float type. */
static void fill(double *values, uint64_t seed)
{
    static const uint32_t specials[] = {0, 0x80000000, LP_FLOAT_INF, 0xfff00000};
    for (size_t i = 0; i < 4 * (size_t)COUNT; i++) {
        uint64_t random = lp_hash(seed, i);
        uint32_t word = random >> 62 ? (uint32_t)random : specials[random % 4];
        memcpy((char *)values + 4 * i, &word, 4);
    }
}

static void check_combine_agrees(const struct lp_vector_path *path)
{
    for (lpcoll_dtype dtype = LPCOLL_FLOAT32; dtype <= LPCOLL_BOOL; dtype++) {
        const struct lp_dtype_info *info = lp_dtype_info(dtype);
        for (lpcoll_op op = LPCOLL_SUM; op <= LPCOLL_PROD && info->value == info->wide; op++) {
            if (info->value != dtype && (op == LPCOLL_MIN || op == LPCOLL_MAX))
                continue;
            lp_scalar_kernels.combine(dtype, op, left, right, reference, COUNT);
            memcpy(out, left, sizeof out);
            path->kernels->combine(dtype, op, out, right, out, COUNT);
            CHECK(memcmp(out, reference, COUNT * info->size) == 0, "%s: op %d on %s", path->name,
                  op, info->name);
        }
    }
}

static void check_min_and_max(const struct lp_vector_path *path)
{
    float least[COUNT], greatest[COUNT], a[COUNT], b[COUNT];
    memcpy(a, left, sizeof a);
    memcpy(b, right, sizeof b);
    path->kernels->combine(LPCOLL_FLOAT32, LPCOLL_MIN, a, b, least, COUNT);
    path->kernels->combine(LPCOLL_FLOAT32, LPCOLL_MAX, a, b, greatest, COUNT);
    for (size_t i = 0; i < COUNT; i++) {
        bool a_is_less = a[i] < b[i] || (a[i] == b[i] && signbit(a[i]));
        bool has_nan = isnan(a[i]) || isnan(b[i]);
        uint32_t low = has_nan ? LP_FLOAT_NAN : lp_float_bits(a_is_less ? a[i] : b[i]);
        uint32_t high = has_nan ? LP_FLOAT_NAN : lp_float_bits(a_is_less ? b[i] : a[i]);
        CHECK(lp_float_bits(least[i]) == low && lp_float_bits(greatest[i]) == high, "%s: %g and %g",
              path->name, a[i], b[i]);
    }
}

/* Every 16-bit float widens to its value, and each midpoint narrows to its even neighbour. */
static void check_conversions(const struct lp_vector_path *path, lpcoll_dtype dtype,
                              int mantissa_bits)
{
    static uint16_t halves[HALVES], narrowed[HALVES];
    static float widened[HALVES], probes[HALVES];
    int bias = (1 << (14 - mantissa_bits)) - 1, infinity = (2 * bias + 1) << mantissa_bits;
    for (int i = 0; i < HALVES; i++)
        halves[i] = (uint16_t)i;
    path->kernels->convert(dtype, halves, LPCOLL_FLOAT32, widened, HALVES);
    CHECK(widened[infinity] == INFINITY && isnan(widened[infinity + 1]), "%s", path->name);
    for (int nudge = -1; nudge <= 1; nudge++) {
        for (int i = 0; i < infinity; i++) {
            int exponent = LP_MAX(i >> mantissa_bits, 1);
            double step = ldexp(1, exponent - bias - mantissa_bits);
            double value = (i - ((exponent - 1) << mantissa_bits)) * step;
            CHECK(widened[i] == value && widened[i + 0x8000] == -value, "%s: %#x", path->name, i);
            probes[i] = -lp_float_from(lp_float_bits((float)(value + step / 2)) + (uint32_t)nudge);
        }
        probes[infinity] = lp_float_from(0xff800001);
        path->kernels->convert(LPCOLL_FLOAT32, probes, dtype, narrowed, (size_t)infinity + 1);
        for (int i = 0; i < infinity; i++)
            CHECK(narrowed[i] == 0x8000 + i + (nudge ? nudge > 0 : i % 2), "%s: %#x", path->name,
                  i);
        CHECK(narrowed[infinity] == infinity + (1 << (mantissa_bits - 1)), "%s: NaN", path->name);
    }
}

static void check_reductions(const struct lp_vector_path *path)
{
    float values[COUNT];
    for (int exponent = -140; exponent <= 110; exponent += 125) {
        for (size_t i = 0; i < COUNT; i++)
            values[i] = ldexpf(-(float)i, exponent);
        double sum = ldexp((COUNT - 1.0) * COUNT * (2 * COUNT - 1) / 6, 2 * exponent);
        CHECK(path->kernels->sum_squares(LPCOLL_FLOAT32, values, 1, COUNT) == sum, "%s",
              path->name);
        values[3] = NAN;
        values[COUNT - 1] = -INFINITY;
        CHECK(path->kernels->max_finite(LPCOLL_FLOAT32, values, COUNT) ==
                  ldexp(COUNT - 2, exponent),
              "%s", path->name);
    }
}

static void check_residuals(void)
{
    float in[] = {1, INFINITY, 3}, residual[] = {0.5F, 1, 0}, sum[3];
    lp_residual_take(LPCOLL_FLOAT32, in, 1, residual, sum, 3);
    CHECK(sum[0] == 1.5F && residual[0] == 0 && residual[1] == 0, "take");
    residual[0] = residual[2] = 1;
    lp_residual_keep(LPCOLL_FLOAT32, sum, (float[]){1, INFINITY, NAN}, 4, residual, 3);
    CHECK(residual[0] == 3 && residual[1] == 0 && residual[2] == 0, "keep");
}

static void check_float_mode(void)
{
    float one = 1, third;
    fesetround(FE_DOWNWARD);
    uint64_t mode = lp_float_mode_enter();
    lp_divide(LPCOLL_FLOAT32, &one, 3, &third, 1);
    CHECK(lp_float_bits(third) == 0x3eaaaaab, "the caller's rounding was used");
    lp_float_mode_leave(mode);
    lp_divide(LPCOLL_FLOAT32, &one, 3, &third, 1);
    CHECK(lp_float_bits(third) == 0x3eaaaaaa, "the caller's rounding was not restored");
    fesetround(FE_TONEAREST);
}

int main(void)
{
    fill(left, 1);
    fill(right, 2);
    size_t path_count;
    const struct lp_vector_path *paths = lp_vector_paths(&path_count);
    for (size_t i = 0; i < path_count; i++) {
        check_combine_agrees(&paths[i]);
        check_min_and_max(&paths[i]);
        check_conversions(&paths[i], LPCOLL_FLOAT16, 10);
        check_conversions(&paths[i], LPCOLL_BFLOAT16, 7);
        check_reductions(&paths[i]);
    }
    check_residuals();
    check_float_mode();
    return EXIT_SUCCESS;
}
