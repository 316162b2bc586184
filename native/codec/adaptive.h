/* A pass of `adaptive` that aims at an error and not at a size, for tolerance.c. */
#ifndef LP_CODEC_ADAPTIVE_H
#define LP_CODEC_ADAPTIVE_H

#include "codec/passes.h"

extern const struct lp_pass_coder lp_adaptive_pass;

struct lp_adaptive_attempt {
    const uint8_t *payload; /* in the pass's scratch; lp_adaptive_pass decodes it */
    size_t bytes;
    bool is_capped; /* the goal needs wider codes than one pass has */
};

/* Encodes finite values with the narrowest widths, of `least_width` or more, whose squared error
 * is expected to be within `goal`. */
struct lp_adaptive_attempt lp_adaptive_attempt(const struct lp_codec *codec,
                                               const struct lp_pass *pass, const float *values,
                                               double goal, int least_width);

#endif
