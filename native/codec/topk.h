/* The two halves of `topk`: which values of a block are kept, and how they are rounded. */
#ifndef LP_CODEC_TOPK_H
#define LP_CODEC_TOPK_H

#include <float.h>

#include "codec/codec.h"

/* The values that a block keeps, by rising position. While they are being chosen, it holds more. */
struct lp_selection {
    size_t count;
    int32_t magnitudes[LP_TILE_VALUES]; /* the bits of a float32, which order as it does */
    uint16_t positions[LP_TILE_VALUES];
    uint16_t codes[LP_TILE_VALUES]; /* of the magnitudes, as in lp_levels */
};

/* Keeps the `most` largest magnitudes, the earliest of equal ones, and never a zero. Returns false
 * if a value is not finite. It takes linear time, whatever the values. */
bool lp_select_largest(const float *values, size_t count, size_t most,
                       struct lp_selection *selection);

/* A code stands for the magnitude base + code * step. Both are bfloat16 numbers. */
struct lp_levels {
    float base, step;
};

static inline float lp_level(struct lp_levels levels, uint32_t code)
{
    float level = levels.base + (float)code * levels.step;
    return level < FLT_MAX ? level : FLT_MAX;
}

/* Fits codes of `width` bits, 0 to 15, to a selection that is not empty, and sets its codes. */
struct lp_levels lp_fit_levels(struct lp_selection *selection, unsigned width);

#endif
