#include "codec/dealing.h"

#include "codec/arith.h"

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
