#include "call/layout.h"

#include "reduce/message.h"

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

/* An even split, moved back to the start of a block. */
static uint64_t shard_end(const struct lp_call *call, uint64_t shard, uint64_t shards)
{
    uint64_t even =
        call->values / shards * (shard + 1) + call->values % shards * (shard + 1) / shards;
    if (even == call->values)
        return even;
    const struct lp_segment *segment = find_segment(call, even, false);
    return even - (even - segment->first_value) % LP_MAX(segment->codec.block, SMALLEST_CUT);
}

static void size_pieces(struct lp_layout *layout, const struct lp_schedule *schedule)
{
    const struct lp_call *call = layout->call;
    size_t largest_payload = 0;
    size_t largest_sum = 1;
    uint64_t tiles = 0;
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        size_t count = LP_MIN(segment->count, LP_TILE_VALUES);
        size_t sum_bytes = count * segment->wide_bytes;
        size_t payload = segment->codec.exact || count == 0
                             ? sum_bytes
                             : lp_codec_bound(&segment->codec, segment->wide, count);
        largest_payload = LP_MAX(largest_payload, payload);
        largest_sum = LP_MAX(largest_sum, sum_bytes);
        tiles += lp_divide_up(segment->count, LP_TILE_VALUES);
    }
    size_t record =
        lp_tile_record_bytes(LP_MAX(largest_payload, schedule->mixes_exact ? largest_sum : 0));
    layout->tile_sum_bytes = lp_round_up(largest_sum, 64);
    size_t fit = LP_MIN(FRAME_TARGET_BYTES / record, LP_ACCUMULATOR_BYTES / layout->tile_sum_bytes);
    /* Both ends must cut alike, so sizes that only one of them knows cannot count. */
    layout->tiles_per_piece = call->uneven ? 1 : LP_MAX(LP_MIN(fit, tiles), 1);
    layout->message_bytes = sizeof(struct lp_message) + layout->tiles_per_piece * record;
    layout->rounded_bytes =
        sizeof(struct lp_message) + layout->tiles_per_piece * lp_tile_record_bytes(largest_payload);
}

void lp_layout_init(struct lp_layout *layout, struct lp_shard *shards, const struct lp_call *call,
                    const struct lp_schedule *schedule)
{
    *layout = (struct lp_layout){.call = call, .shards = shards, .most_pieces = 1};
    size_pieces(layout, schedule);
    int filled = schedule->shard_count - schedule->has_token;
    uint64_t begin = 0;
    for (int i = 0; i < filled; i++) {
        struct lp_shard *shard = &shards[i];
        *shard = (struct lp_shard){.begin = begin};
        shard->end = call->sliced ? begin + call->segments[i].count
                                  : shard_end(call, (uint64_t)i, (uint64_t)filled);
        if (shard->end > begin) {
            shard->first_tile = tile_at(call, begin);
            shard->tiles = tile_at(call, shard->end - 1) + 1 - shard->first_tile;
        }
        /* Ranks must meet even if there is nothing to send, or they could not differ safely. */
        bool always_travels = call->sliced || (call->values == 0 && i == 0);
        shard->pieces = LP_MAX(lp_divide_up(shard->tiles, layout->tiles_per_piece), always_travels);
        layout->most_pieces = LP_MAX(layout->most_pieces, shard->pieces);
        begin = shard->end;
    }
    if (schedule->has_token)
        shards[filled] = (struct lp_shard){.pieces = 1};
}

size_t lp_layout_capacity(const struct lp_layout *layout, const struct lp_step *step)
{
    return step->exact ? layout->message_bytes : layout->rounded_bytes;
}

bool lp_layout_tile(const struct lp_layout *layout, int shard, uint64_t piece, size_t index,
                    struct lp_span *span)
{
    const struct lp_shard *bounds = &layout->shards[shard];
    uint64_t nth = piece * layout->tiles_per_piece + index;
    if (index >= layout->tiles_per_piece || nth >= bounds->tiles)
        return false;
    uint64_t tile = bounds->first_tile + nth;
    const struct lp_segment *segment = find_segment(layout->call, tile, true);
    uint64_t begin = segment->first_value + (tile - segment->first_tile) * LP_TILE_VALUES;
    uint64_t end = LP_MIN(begin + LP_TILE_VALUES, segment->first_value + segment->count);
    begin = LP_MAX(begin, bounds->begin);
    end = LP_MIN(end, bounds->end);
    *span = (struct lp_span){segment, begin - segment->first_value, end - begin};
    return true;
}
