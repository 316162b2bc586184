/* Random values by which the ranks of a job know each other. */
#ifndef LP_BASE_SECRET_H
#define LP_BASE_SECRET_H

#include <stdbool.h>

enum { LP_SECRET_BYTES = 16 };

struct lp_secret {
    unsigned char bytes[LP_SECRET_BYTES];
};

/* Takes constant time. */
static inline bool lp_secret_equals(const struct lp_secret *a, const struct lp_secret *b)
{
    unsigned difference = 0;
    for (int i = 0; i < LP_SECRET_BYTES; i++)
        difference |= a->bytes[i] ^ b->bytes[i];
    return difference == 0;
}

#endif
