/* What adaptive:tol and adaptive:atol share: a tile starts with a byte, which is 0 if the values
 * themselves follow. */
#ifndef LP_CODEC_TOLERANCE_H
#define LP_CODEC_TOLERANCE_H

#include "codec/family.h"

/* The size of such a tile, and so the bound of both codecs. */
size_t lp_exact_tile_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count);

/* As lp_codec_encode and lp_codec_decode. */
size_t lp_exact_tile_encode(const struct lp_tile *tile, const void *values, uint8_t *payload);
bool lp_exact_tile_decode(const struct lp_tile *tile, const uint8_t *payload, size_t bytes,
                          const void *addend, void *out);

#endif
