#include "call/layout.h"

#include "call/message.h"

/* Frames are filled up to this: large enough to hide the cost of a system call, small enough to
 * stay in cache between encoding and sending. A single tile may be larger. */
enum { FRAME_TARGET_BYTES = 130 * 1024, SMALLEST_CUT = 64 };

/* The last segment that starts at or before `position`, counted in tiles or in values. */
static const struct lp_segment *find_segment(const struct lp_call *call, uint64_t position,
                                             bool in_tiles)
{
    const struct lp_segment *first = call->segments;
    for (size_t count = call->segment_count; count > 1;) {
        const struct lp_segment *middle = first + count / 2;
        if ((in_tiles ? middle->first_tile : middle->first_value) <= position)
            first = middle;
        count -= count / 2;
    }
    return first;
}

static uint64_t tile_at(const struct lp_call *call, uint64_t position)
{
    const struct lp_segment *segment = find_segment(call, position, false);
    return segment->first_tile + (position - segment->first_value) / LP_TILE_VALUES;
}

/* The nearest position that cuts no tile shorter than LP_SHORTEST_DEALT_TILE off a whole one. */
static uint64_t avoid_short_tiles(uint64_t position)
{
    enum { SHORTEST = LP_SHORTEST_DEALT_TILE };
    bool is_near_edge = (position + SHORTEST) % LP_TILE_VALUES < 2 * (uint64_t)SHORTEST;
    return is_near_edge ? (position + SHORTEST / 2) / SHORTEST * SHORTEST : position;
}

/* An even split, moved back to the start of a block. A rider joins the last shard. */
static uint64_t shard_end(const struct lp_call *call, uint64_t shard, uint64_t shards)
{
    uint64_t values = call->rider ? call->rider->first_value : call->values;
    uint64_t even = values / shards * (shard + 1) + values % shards * (shard + 1) / shards;
    if (even == values)
        return call->values;
    const struct lp_segment *segment = find_segment(call, even, false);
    uint64_t end = even - segment->first_value;
    end -= end % LP_MAX(segment->codec.lossless ? 0 : segment->codec.block, SMALLEST_CUT);
    /* Shorter shards would become uneven. */
    if (segment->codec.deals && values / shards >= LP_TILE_VALUES / 2)
        end = LP_MIN(avoid_short_tiles(end), segment->count);
    return segment->first_value + end;
}

/* A rider is a shard of its own, after the slices. */
static uint64_t slice_end(const struct lp_call *call, size_t shard)
{
    size_t next = (shard + 1) * call->segments_per_shard;
    return next < call->segment_count ? call->segments[next].first_value : call->values;
}

/* Returns the most tiles in any shard. */
static uint64_t cut_shards(struct lp_shard *shards, int count, const struct lp_call *call)
{
    uint64_t most_tiles = 0;
    uint64_t begin = 0;
    for (int i = 0; i < count; i++) {
        struct lp_shard *shard = &shards[i];
        *shard = (struct lp_shard){.begin = begin};
        shard->end = call->sliced ? slice_end(call, (size_t)i)
                                  : shard_end(call, (uint64_t)i, (uint64_t)count);
        if (shard->end > begin) {
            shard->first_tile = tile_at(call, begin);
            shard->tiles = tile_at(call, shard->end - 1) + 1 - shard->first_tile;
        }
        most_tiles = LP_MAX(most_tiles, shard->tiles);
        begin = shard->end;
    }
    return most_tiles;
}

/* Bytes of the largest tile in any segment. */
struct tile_sizes {
    size_t sum, expected_payload, largest_payload;
};

static struct tile_sizes measure_tiles(const struct lp_call *call)
{
    struct tile_sizes most = {.sum = 1};
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        size_t count = LP_MIN(segment->count, LP_TILE_VALUES);
        size_t sum = count * segment->wide_bytes;
        struct tile_sizes sizes = {sum, sum, sum};
        if (segment->codec.coded && count > 0) {
            sizes.expected_payload = lp_codec_expected_bytes(&segment->codec, segment->wide, count);
            sizes.largest_payload = lp_codec_bound(&segment->codec, segment->wide, count);
        }
        most.sum = LP_MAX(most.sum, sizes.sum);
        most.expected_payload = LP_MAX(most.expected_payload, sizes.expected_payload);
        most.largest_payload = LP_MAX(most.largest_payload, sizes.largest_payload);
    }
    return most;
}

static size_t message_bytes(size_t tiles, size_t payload_bytes)
{
    return sizeof(struct lp_message) + tiles * lp_tile_record_bytes(payload_bytes);
}

static void size_pieces(struct lp_layout *layout, uint64_t most_tiles, bool mixes_exact)
{
    struct tile_sizes tile = measure_tiles(layout->call);
    size_t uncoded = mixes_exact ? tile.sum : 0;
    size_t expected = LP_MAX(tile.expected_payload, uncoded);
    layout->tile_sum_bytes = lp_round_up(tile.sum, 64);

    size_t tiles = LP_MIN(most_tiles, LP_MOST_TILES_PER_PIECE);
    if (tiles > 1) {
        tiles = LP_MIN(tiles, FRAME_TARGET_BYTES / lp_tile_record_bytes(expected));
        tiles = LP_MIN(tiles, LP_ACCUMULATOR_BYTES / layout->tile_sum_bytes);
    }
    /* Both ends must cut alike. A slice of several tiles has a full one, which without a codec is
     * the largest at both. With one, a slice that only one end knows may be exact, and larger. */
    tiles = layout->call->uneven && layout->call->coded ? 1 : LP_MAX(tiles, 1);
    layout->tiles_per_piece = tiles;
    layout->expected_bytes = message_bytes(tiles, expected);
    size_t sketch = lp_is_sketched(layout->call) ? sizeof(struct lp_sketch) : 0;
    layout->message_bytes = message_bytes(tiles, LP_MAX(tile.largest_payload, uncoded)) + sketch;
    layout->rounded_bytes = message_bytes(tiles, tile.largest_payload) + sketch;
}

void lp_layout_init(struct lp_layout *layout, struct lp_shard *shards, const struct lp_call *call,
                    const struct lp_schedule *schedule)
{
    *layout = (struct lp_layout){.call = call, .shards = shards, .most_pieces = 1};
    int filled = schedule->shard_count - schedule->has_token;
    size_pieces(layout, cut_shards(shards, filled, call), schedule->mixes_exact);
    for (int i = 0; i < filled; i++) {
        /* Ranks exchange a message even if there is nothing to send, or they could differ unseen.
         */
        bool always_travels = call->sliced || (call->values == 0 && i == 0);
        shards[i].pieces =
            LP_MAX(lp_divide_up(shards[i].tiles, layout->tiles_per_piece), always_travels);
        layout->most_pieces = LP_MAX(layout->most_pieces, shards[i].pieces);
    }
    if (schedule->has_token)
        shards[filled] = (struct lp_shard){.pieces = 1};
}

size_t lp_layout_capacity(const struct lp_layout *layout, const struct lp_step *step)
{
    return step->exact ? layout->message_bytes : layout->rounded_bytes;
}

struct lp_span lp_layout_tile(const struct lp_layout *layout, int shard, uint64_t piece,
                              size_t index)
{
    const struct lp_shard *bounds = &layout->shards[shard];
    uint64_t tile = bounds->first_tile + piece * layout->tiles_per_piece + index;
    const struct lp_segment *segment = find_segment(layout->call, tile, true);
    uint64_t begin = segment->first_value + (tile - segment->first_tile) * LP_TILE_VALUES;
    uint64_t end = LP_MIN(begin + LP_TILE_VALUES, segment->first_value + segment->count);
    begin = LP_MAX(begin, bounds->begin);
    end = LP_MIN(end, bounds->end);
    return (struct lp_span){segment, begin - segment->first_value, end - begin};
}
