/* How a call's values are cut into shards, pieces and tiles.
 *
 * Shards and tiles decide the bits of a lossy result. A piece is just the run of a shard's tiles
 * that travels as one message: as many as are expected to fill a frame. */
#ifndef LP_CALL_LAYOUT_H
#define LP_CALL_LAYOUT_H

#include "base/util.h"
#include "call/call.h"
#include "codec/dealing.h"

/* The sums of one piece's tiles fit into this, and so into a core's cache. */
enum { LP_ACCUMULATOR_BYTES = 512 * 1024 };

/* Only a list of tiny arrays comes near this. */
enum { LP_MOST_TILES_PER_PIECE = 512 };

/* Positions are those of lp_segment.first_value and first_tile. */
struct lp_shard {
    uint64_t begin, end;
    uint64_t first_tile, tiles;
    uint64_t pieces;
    /* Of the results stored so far. Kept by shard, so that the window does not change their sum. */
    double squared_error, squared_norm;
};

struct lp_layout {
    const struct lp_call *call;
    struct lp_shard *shards;
    uint64_t most_pieces; /* in any shard; at least 1 */
    size_t tiles_per_piece;
    size_t tile_sum_bytes; /* the largest tile, as wide values */
    size_t expected_bytes; /* of the message for a full piece */
    size_t message_bytes;  /* the largest message for one piece */
    size_t rounded_bytes;  /* the same, from a step that is not exact */
};

/* One tile. If its segment is dealt, positions here and in shards are those of the dealt order. */
struct lp_span {
    const struct lp_segment *segment;
    uint64_t offset; /* in the segment */
    size_t count;
};

static inline struct lp_dealing lp_span_dealing(struct lp_span span)
{
    return lp_dealing_for(&span.segment->codec, span.segment->count, span.offset);
}

/* `shards` has room for the schedule's. */
void lp_layout_init(struct lp_layout *layout, struct lp_shard *shards, const struct lp_call *call,
                    const struct lp_schedule *schedule);

/* The largest message that the step makes. */
size_t lp_layout_capacity(const struct lp_layout *layout, const struct lp_step *step);

static inline size_t lp_layout_tile_count(const struct lp_layout *layout, int shard, uint64_t piece)
{
    uint64_t before = piece * layout->tiles_per_piece;
    return LP_MIN(layout->shards[shard].tiles - before, layout->tiles_per_piece);
}

struct lp_span lp_layout_tile(const struct lp_layout *layout, int shard, uint64_t piece,
                              size_t index);

#endif
