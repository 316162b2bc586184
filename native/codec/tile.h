/* What the two ways of building a tile from passes share: refine= in tile.c, tol= in tolerance.c.
 */
#ifndef LP_CODEC_TILE_H
#define LP_CODEC_TILE_H

#include "codec/family.h"

/* The layout of lp_tile.scratch. The first two hold values of the tile's type. */
struct lp_workspace {
    double sum[LP_TILE_VALUES];       /* of the decoded passes so far */
    double remainder[LP_TILE_VALUES]; /* the values less that sum */
    float narrow[LP_TILE_VALUES];     /* one pass of a float64 tile */
    uint8_t pass[LP_PASS_SCRATCH_BYTES];
};

struct lp_pass lp_tile_pass(const struct lp_codec *codec, const struct lp_tile *tile, int index);

#endif
