/* What the two ways of building a tile from passes share: refine= in tile.c, tol= in tolerance.c.
 */
#ifndef LP_CODEC_PASSES_H
#define LP_CODEC_PASSES_H

#include "codec/family.h"

/* The layout of lp_tile.scratch. The first two hold values of the tile's type. */
struct lp_workspace {
    double sum[LP_TILE_VALUES];       /* of the decoded passes so far */
    double remainder[LP_TILE_VALUES]; /* the values less that sum */
    float narrow[LP_TILE_VALUES];     /* one pass of a float64 tile */
    uint8_t pass[LP_PASS_SCRATCH_BYTES];
};

struct lp_pass lp_tile_pass(const struct lp_codec *codec, const struct lp_tile *tile, int index);

/* out = addend + pass number `index`, which in a float64 tile is first multiplied by `factor`.
 * Returns the pass's size, or 0 if it is malformed. */
size_t lp_tile_decode_pass(const struct lp_codec *codec, const struct lp_tile *tile, int index,
                           double factor, const uint8_t *payload, size_t bytes, const void *addend,
                           void *out);

/* lp_codec_bound, lp_codec_encode and lp_codec_decode for tol=. */
size_t lp_tolerance_bound(lpcoll_dtype wide, size_t count);
size_t lp_tolerance_encode(const struct lp_codec *codec, const struct lp_tile *tile,
                           const void *values, uint8_t *payload, double *squared_error);
bool lp_tolerance_decode(const struct lp_codec *codec, const struct lp_tile *tile,
                         const uint8_t *payload, size_t bytes, const void *addend, void *out);

#endif
