/* A list of pairs of numbers, of which most are small, as docs/payload-format.md specifies it. */
#ifndef LP_CODEC_PAIRS_H
#define LP_CODEC_PAIRS_H

#include "codec/kernels/kernels.h"

struct lp_pairs {
    size_t count;
    uint64_t numbers[2][LP_TILE_VALUES]; /* the first and the second of each pair */
    uint8_t classes[2 * LP_TILE_VALUES + LP_BYTES_SLACK]; /* for the functions below */
};

/* Returns the end of what it writes, or NULL if that would be beyond `limit`. It may overwrite
 * LP_UNARY_SLACK bytes after the end. */
uint8_t *lp_pairs_put(const struct lp_kernels *kernels, struct lp_pairs *pairs, uint8_t *at,
                      const uint8_t *limit);

/* Reads the first `columns` numbers of each pair. Returns the end of the list, or NULL if it is
 * malformed or goes beyond `end`. */
const uint8_t *lp_pairs_get(const struct lp_kernels *kernels, const uint8_t *at, const uint8_t *end,
                            int columns, struct lp_pairs *pairs);

#endif
