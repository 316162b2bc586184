/* Evenly spaced levels for a selection's magnitudes, by Lloyd's method: round to the levels, fit a
 * line to the codes by least squares, and repeat. With two levels, each is the mean of its values.
 */
#include "codec/kernels/float_bits.h"
#include "codec/topk.h"

enum { MOST_REFITS = 3, BFLOAT16_UNIT = 1 << 16, LARGEST_BFLOAT16 = 0x7f7f0000 };

enum direction { DOWN = 0, NEAREST = BFLOAT16_UNIT / 2, UP = BFLOAT16_UNIT - 1 };

struct sums {
    double codes, squared_codes, magnitudes, products, squared_error;
};

/* The result is finite, and not negative. */
static float to_bfloat16(double number, enum direction direction)
{
    double largest = lp_float_from(LARGEST_BFLOAT16);
    uint32_t bits = lp_float_bits(number > 0 ? (float)LP_MIN(number, largest) : 0);
    return lp_float_from((bits + direction) / BFLOAT16_UNIT * BFLOAT16_UNIT);
}

static struct sums assign_codes(struct lp_selection *selection, struct lp_levels levels,
                                uint32_t last_code)
{
    double per_step = levels.step > 0 ? 1.0 / levels.step : 0;
    struct sums sums = {0};
    for (size_t i = 0; i < selection->count; i++) {
        double magnitude = lp_float_from((uint32_t)selection->magnitudes[i]);
        double steps = (magnitude - levels.base) * per_step + 0.5;
        uint32_t code = (uint32_t)LP_MIN(LP_MAX(steps, 0.0), (double)last_code);
        double error = magnitude - lp_level(levels, code);
        selection->codes[i] = (uint16_t)code;
        sums.codes += code;
        sums.squared_codes += code * code;
        sums.magnitudes += magnitude;
        sums.products += code * magnitude;
        sums.squared_error += error * error;
    }
    return sums;
}

static struct lp_levels fit_line(struct sums sums, double count)
{
    double spread = count * sums.squared_codes - sums.codes * sums.codes;
    double step = spread > 0 ? (count * sums.products - sums.codes * sums.magnitudes) / spread : 0;
    return (struct lp_levels){to_bfloat16((sums.magnitudes - step * sums.codes) / count, NEAREST),
                              to_bfloat16(step, NEAREST)};
}

static struct lp_levels span_range(const struct lp_selection *selection, uint32_t last_code)
{
    int32_t least = INT32_MAX, most = 0;
    for (size_t i = 0; i < selection->count; i++) {
        least = LP_MIN(least, selection->magnitudes[i]);
        most = LP_MAX(most, selection->magnitudes[i]);
    }
    float base = to_bfloat16(lp_float_from((uint32_t)least), DOWN);
    double range = (double)lp_float_from((uint32_t)most) - base;
    return (struct lp_levels){base, last_code ? to_bfloat16(range / last_code, UP) : 0};
}

struct lp_levels lp_fit_levels(struct lp_selection *selection, unsigned width)
{
    uint32_t last_code = (1U << width) - 1;
    struct lp_levels best = span_range(selection, last_code);
    struct sums of_best = assign_codes(selection, best, last_code);
    for (int refit = 0; refit < MOST_REFITS; refit++) {
        struct lp_levels levels = fit_line(of_best, (double)selection->count);
        if (levels.base == best.base && levels.step == best.step)
            break;
        struct sums sums = assign_codes(selection, levels, last_code);
        if (sums.squared_error >= of_best.squared_error) {
            assign_codes(selection, best, last_code);
            break;
        }
        best = levels;
        of_best = sums;
    }
    return best;
}
