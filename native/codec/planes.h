/* Values as byte planes, each coded by itself, as docs/payload-format.md specifies them. */
#ifndef LP_CODEC_PLANES_H
#define LP_CODEC_PLANES_H

#include "codec/kernels/kernels.h"

/* Room to work in. */
struct lp_planes {
    uint8_t planes[sizeof(uint64_t)][LP_PLANE_STRIDE];
    uint8_t symbols[LP_PLANE_STRIDE];
};

struct lp_plane_coder {
    const struct lp_kernels *kernels;
    struct lp_planes *room;
    size_t size, count; /* of one value, and of the values, which is not 0 */
};

/* Returns the end of what it writes, or NULL if that might be beyond `limit`. It may overwrite
 * LP_UNARY_SLACK bytes after the end. A plane takes a bit a value or more, unless it is constant.
 */
uint8_t *lp_planes_put(const struct lp_plane_coder *coder, enum lp_transform transform,
                       const void *values, uint8_t *at, const uint8_t *limit);

/* Returns false, and writes nothing, unless the planes are well formed and end at `end`. With no
 * `out`, it only checks that. */
bool lp_planes_get(const struct lp_plane_coder *coder, const uint8_t *at, const uint8_t *end,
                   void *out);

#endif
