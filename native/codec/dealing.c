#include "codec/dealing.h"

#include "codec/arith.h"

void lp_dealing_find_runs(struct lp_dealing dealing, const void *array, size_t value_bytes,
                          struct lp_run_table *runs)
{
    size_t run_bytes = LP_RUN_VALUES * value_bytes;
    if (!dealing.runs) {
        for (size_t i = 0; i < LP_LENGTH(runs->at); i++)
            runs->at[i] = lp_address_after(array, dealing.first * value_bytes + i * run_bytes);
        return;
    }
    /* As lp_dealt_run, but each halving is made only once. */
    uint64_t starts[LP_TILE_RUNS];
    starts[0] = 0;
    UNROLLED for (size_t bit = 1; bit < LP_TILE_RUNS; bit *= 2)
    {
        for (size_t part = 0; part < bit; part++)
            starts[bit + part] = starts[part] + lp_first_half(dealing.runs, part, bit);
    }
    for (size_t i = 0; i < LP_TILE_RUNS; i++) {
        uint64_t run = dealing.first / LP_RUN_VALUES + i;
        if (run < dealing.runs)
            run = starts[run % LP_TILE_RUNS] + lp_run_in_part(dealing.runs, run);
        runs->at[i] = lp_address_after(array, run * run_bytes);
        runs->at[LP_TILE_RUNS + i] = lp_address_after(array, (run + 1) * run_bytes);
    }
}

void lp_dealing_gather(struct lp_dealing dealing, size_t count, lpcoll_dtype from,
                       const void *array, lpcoll_dtype to, void *tile)
{
    size_t from_bytes = lp_dtype_info(from)->size, to_bytes = lp_dtype_info(to)->size;
    for (size_t i = 0; i < lp_dealing_run_count(dealing, count); i++) {
        struct lp_dealt_values run = lp_dealing_run(dealing, count, i);
        lp_convert(from, (const char *)array + run.in_array * from_bytes, to,
                   (char *)tile + run.in_tile * to_bytes, run.count);
    }
}

void lp_dealing_scatter(struct lp_dealing dealing, size_t count, lpcoll_dtype from,
                        const void *tile, lpcoll_dtype to, void *array)
{
    size_t from_bytes = lp_dtype_info(from)->size, to_bytes = lp_dtype_info(to)->size;
    for (size_t i = 0; i < lp_dealing_run_count(dealing, count); i++) {
        struct lp_dealt_values run = lp_dealing_run(dealing, count, i);
        lp_convert(from, (const char *)tile + run.in_tile * from_bytes, to,
                   (char *)array + run.in_array * to_bytes, run.count);
    }
}
