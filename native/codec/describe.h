/* What is true of a codec string, for callers that cannot see into lp_codec. */
#ifndef LP_CODEC_DESCRIBE_H
#define LP_CODEC_DESCRIBE_H

#include <stdbool.h>

#include "lpcoll.h"

/* Copies the canonical name, with the seed XORed with `seed_mask`. */
lpcoll_result lp_codec_canonical(const char *text, uint64_t seed_mask, char *name, size_t capacity);

struct lp_codec_traits {
    bool lossless, bounds_error, has_prepass, is_random, sparsifies;
    int significant_bits;
    double more_result_bits;
};

lpcoll_result lp_codec_describe(const char *text, struct lp_codec_traits *traits);

#endif
