/* The layout that integer and float formats share: codes of one width, then a scale per block. */
#ifndef LP_CODEC_PACKED_H
#define LP_CODEC_PACKED_H

#include "codec/kernels/kernels.h"
#include "codec/passes.h"

enum { LP_INTEGER_SCALE_BYTES = 2 };

struct lp_packed_sizes {
    size_t codes, scales; /* bytes of each */
};

/* `scale_bytes` is the size of one block's scale, which may be 0. */
static inline LP_PORTABLE struct lp_packed_sizes
lp_packed_sizes_of(int width, uint32_t block, size_t scale_bytes, size_t count)
{
    return (struct lp_packed_sizes){lp_divide_up(count * width, 8),
                                    lp_divide_up(count, block) * scale_bytes};
}

size_t lp_packed_bound(const struct lp_codec *codec, size_t scale_bytes, size_t count);

size_t lp_packed_encode(const struct lp_codec *codec, size_t scale_bytes, lp_encode_kernel *kernel,
                        const struct lp_pass *pass, const float *values, uint8_t *payload,
                        double *squared_error);

size_t lp_packed_decode(const struct lp_codec *codec, size_t scale_bytes, lp_decode_kernel *kernel,
                        const struct lp_pass *pass, const uint8_t *payload, size_t bytes,
                        const float *addend, float *out);

#endif
