/* What is true of each lpcoll_dtype. */
#ifndef LP_BASE_DTYPE_H
#define LP_BASE_DTYPE_H

#include <stdbool.h>

#include "lpcoll.h"

struct lp_dtype_info {
    const char *name;   /* as NumPy spells it */
    size_t size;        /* bytes per element */
    bool is_float;      /* complex types too, but none that is only moved */
    lpcoll_dtype value; /* the real type of a complex element's two values; else the type itself */
    lpcoll_dtype wide;  /* what values accumulate in: float32 for 16-bit floats; else `value` */
    bool only_moved;    /* there is no arithmetic on it, and no payload of it */
};

enum { LP_DTYPE_COUNT = LPCOLL_FLOAT8_E8M0FNU + 1 };
extern const struct lp_dtype_info lp_dtypes[LP_DTYPE_COUNT];

/* NULL if `dtype` is not one of the enum. */
static inline const struct lp_dtype_info *lp_dtype_info(lpcoll_dtype dtype)
{
    return (size_t)dtype < LP_DTYPE_COUNT ? &lp_dtypes[dtype] : NULL;
}

/* The unsigned integers of 1, 2, 4 or 8 bytes. */
static inline lpcoll_dtype lp_plain_bits(size_t bytes)
{
    return (lpcoll_dtype)(LPCOLL_UINT8 + __builtin_ctzl(bytes));
}

#endif
