/* What travels for one piece: this header, then for each tile a prefix and a padded payload. */
#ifndef LP_REDUCE_MESSAGE_H
#define LP_REDUCE_MESSAGE_H

#include <stddef.h>

#include "base/util.h"

struct lp_message {
    /* All the rounding errors that went into these values, so the result arrives at every rank
     * with an estimate of its error, at no extra round. */
    double squared_error;
    double squared_norm; /* of a final result */
    uint32_t stream;     /* of the random numbers that rounded it */
    uint32_t exact;      /* the codec was not applied */
    uint32_t values;
    uint32_t payload_bytes;
    uint64_t shard_values; /* in an alltoall, the signature cannot vouch for this */
    uint64_t unused;       /* aligns what follows */
};

struct lp_tile_prefix {
    uint64_t payload_bytes;
    uint64_t unused; /* aligns the payload */
};

static inline size_t lp_tile_record_bytes(size_t payload_bytes)
{
    return sizeof(struct lp_tile_prefix) +
           lp_round_up(payload_bytes, sizeof(struct lp_tile_prefix));
}

#endif
