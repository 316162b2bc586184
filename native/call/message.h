/* What travels for one piece: this header, then for each tile a prefix and a padded payload. */
#ifndef LP_CALL_MESSAGE_H
#define LP_CALL_MESSAGE_H

#include <stddef.h>
#include <string.h>

#include "base/util.h"
#include "codec/arith.h"

struct lp_message {
    /* All the rounding errors that went into these values, so the result arrives at every rank
     * with an estimate of its error, at no extra round. */
    double squared_error;
    double squared_norm; /* of a final result */
    uint32_t stream;     /* of the random numbers that rounded it */
    uint32_t bytes;      /* of the whole message, which may take several frames */
    uint32_t values;
    uint32_t payload_bytes;
    uint64_t shard_values; /* in an alltoall, the signature cannot vouch for this */
    uint64_t has_sketch;   /* 1 if one follows the records, else 0 */
};

/* Of one tile of a partial sum, as reduce/sketch.h describes. */
struct lp_sketch {
    float sums[LP_SKETCH_SUMS]; /* of the inputs in it, before any rounding */
    double squared_error;       /* that tile's part of the message's */
    uint64_t unused;            /* aligns what follows */
};

static inline size_t lp_message_bytes(const void *message)
{
    uint32_t bytes = 0;
    memcpy(&bytes, (const char *)message + offsetof(struct lp_message, bytes), sizeof bytes);
    return bytes;
}

enum lp_tile_format {
    LP_TILE_CODED,  /* by the segment's codec */
    LP_TILE_NATIVE, /* plain values of the array's own type */
    LP_TILE_WIDE,   /* plain values of the type in which they are summed */
    LP_TILE_FORMATS,
};

/* Added to either plain format: those bytes under a lossless codec, and as a difference if the
 * segment has a base. */
enum { LP_TILE_COMPRESSED = 16 };

struct lp_tile_prefix {
    uint64_t payload_bytes;
    uint64_t format;
};

static inline size_t lp_tile_record_bytes(size_t payload_bytes)
{
    return sizeof(struct lp_tile_prefix) +
           lp_round_up(payload_bytes, sizeof(struct lp_tile_prefix));
}

#endif
