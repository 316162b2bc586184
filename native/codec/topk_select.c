/* Selection without a sort. The maxima of groups of values give a floor that few values reach, and
 * bisection finds the threshold among those. No loop branches on a value. */
#include "codec/kernels/float_bits.h"
#include "codec/topk.h"

enum {
    INFINITY_BITS = 0x7f800000,
    /* With so many groups for each kept value, about a sixth more than those reach the floor. */
    GROUPS_PER_KEPT = 4,
    MOST_GROUPS = LP_TILE_VALUES / 4,
    GROUP_ALIGNMENT = 16,
    FLOOR_LOWEST_BIT = 18, /* the floor need only be within 3% */
};

static int32_t magnitude_of(float value)
{
    return (int32_t)(lp_float_bits(value) & INT32_MAX);
}

static size_t count_from(const int32_t *magnitudes, size_t count, int32_t least)
{
    uint32_t found = 0;
    for (size_t i = 0; i < count; i++)
        found += magnitudes[i] >= least;
    return found;
}

/* A number that `wanted` magnitudes reach: one that no more reach, or else the largest such
 * multiple of 2^lowest_bit. It is 0 if there are too few. */
static int32_t bisect(const int32_t *magnitudes, size_t count, size_t wanted, int lowest_bit)
{
    int32_t threshold = 0;
    for (int bit = 30; bit >= lowest_bit; bit--) {
        int32_t trial = threshold | 1 << bit;
        size_t found = count_from(magnitudes, count, trial);
        if (found == wanted)
            return trial;
        threshold = found > wanted ? trial : threshold;
    }
    return threshold;
}

/* It always writes, and keeps what it wrote only if that reaches the floor. */
static size_t consider(struct lp_selection *selection, size_t found, const float *values,
                       size_t position, int32_t floor)
{
    int32_t magnitude = magnitude_of(values[position]);
    selection->magnitudes[found] = magnitude;
    selection->positions[found] = (uint16_t)position;
    return found + (magnitude >= floor);
}

static size_t gather_nonzero(const float *values, size_t count, struct lp_selection *selection)
{
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        found = consider(selection, found, values, i, 1);
    return found;
}

/* The values are rows, and a group is a column. Only those whose maxima reach the floor are read
 * again. */
static size_t gather_large(const float *values, size_t count, size_t most, size_t groups,
                           struct lp_selection *selection)
{
    int32_t *maxima = selection->magnitudes;
    size_t in_rows = count - count % groups;
    memset(maxima, 0, groups * sizeof *maxima);
    for (size_t row = 0; row < in_rows; row += groups) {
        for (size_t i = 0; i < groups; i++)
            maxima[i] = LP_MAX(maxima[i], magnitude_of(values[row + i]));
    }
    int32_t floor = bisect(maxima, groups, most, FLOOR_LOWEST_BIT);
    floor = LP_MIN(LP_MAX(floor, 1), INFINITY_BITS);

    uint16_t columns[MOST_GROUPS];
    size_t column_count = 0;
    for (size_t i = 0; i < groups; i++) {
        columns[column_count] = (uint16_t)i;
        column_count += maxima[i] >= floor;
    }
    size_t found = 0;
    for (size_t row = 0; row < in_rows; row += groups) {
        for (size_t i = 0; i < column_count; i++)
            found = consider(selection, found, values, row + columns[i], floor);
    }
    for (size_t i = in_rows; i < count; i++)
        found = consider(selection, found, values, i, floor);
    return found;
}

static void keep_largest(struct lp_selection *selection, size_t most)
{
    int32_t *magnitudes = selection->magnitudes;
    int32_t threshold = bisect(magnitudes, selection->count, most, 0);
    size_t ties = most - count_from(magnitudes, selection->count, threshold + 1);
    size_t kept = 0;
    for (size_t i = 0; i < selection->count; i++) {
        bool is_kept_tie = (magnitudes[i] == threshold) & (ties > 0);
        magnitudes[kept] = magnitudes[i];
        selection->positions[kept] = selection->positions[i];
        kept += (magnitudes[i] > threshold) | is_kept_tie;
        ties -= is_kept_tie;
    }
    selection->count = kept;
}

bool lp_select_largest(const float *values, size_t count, size_t most,
                       struct lp_selection *selection)
{
    size_t groups = lp_round_up(GROUPS_PER_KEPT * most, GROUP_ALIGNMENT);
    selection->count = 4 * groups <= count ? gather_large(values, count, most, groups, selection)
                                           : gather_nonzero(values, count, selection);
    if (count_from(selection->magnitudes, selection->count, INFINITY_BITS) > 0)
        return false;
    if (selection->count > most)
        keep_largest(selection, most);
    return true;
}
