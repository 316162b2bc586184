/* A pass of NVFP4, on a processor or a GPU: its codes, a byte for each block, and a global scale.
 */
#ifndef LP_CODEC_NVFP4_H
#define LP_CODEC_NVFP4_H

#include <float.h>
#include <stdbool.h>

#include "codec/kernels/float_bits.h"

enum { LP_NVFP4_WIDTH = 4, LP_NVFP4_SCALE_BYTES = 1 };

/* Takes the largest finite magnitude to the largest code under the largest block scale. The global
 * scale is its reciprocal. */
LP_INLINE float lp_nvfp4_factor(float peak)
{
    return peak > 0 ? LP_MIN(6 * 448 / peak, FLT_MAX) : 1;
}

/* Of a stored global scale: whether it is positive, and every block scale times it is finite. */
LP_INLINE bool lp_nvfp4_is_valid(float global_scale)
{
    return global_scale > 0 && global_scale <= FLT_MAX / 2048;
}

#endif
