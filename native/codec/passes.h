/* Tiles that are built from passes over float32 values, each over what the earlier ones left.
 *
 * A lossy family need only code one pass: lp_refined_passes adds float64 and refine= on top. */
#ifndef LP_CODEC_PASSES_H
#define LP_CODEC_PASSES_H

#include "codec/family.h"
#include "codec/kernels/pass.h"

struct lp_pass_coder {
    size_t (*bound)(const struct lp_codec *codec, size_t count);
    /* Returns the bytes written, and adds to *squared_error. */
    size_t (*encode)(const struct lp_codec *codec, const struct lp_pass *pass, const float *values,
                     uint8_t *payload, double *squared_error);
    /* Returns how many of `bytes` the pass takes, or 0 if they do not hold a valid one. */
    size_t (*decode)(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out);
};

/* refine + 1 passes of the family's pass coder. */
extern const struct lp_tile_coder lp_refined_passes;

/* ---- For other ways of building a tile from passes ---- */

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

#endif
