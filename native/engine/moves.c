#include "engine/moves.h"

/* Where ranks share processors, to wait for a reader is to wait for its turn. A sender can leave
 * less than this in its frames, and go on. */
enum { LEAST_TRANSFER_IN_A_CROWD = 1024 * 1024 };

static struct lp_span last_tile(const struct lp_layout *layout, const struct lp_piece *piece)
{
    int shard = piece->step->shard;
    return lp_layout_tile(layout, shard, piece->index,
                          lp_layout_tile_count(layout, shard, piece->index) - 1);
}

/* The bytes of the whole pieces that follow in the same array, up to LP_MOST_AHEAD_BYTES. 0 unless
 * the piece ends at `end`, where its frame's last part does. */
static size_t bytes_ahead(const struct lp_layout *layout, const struct lp_piece *piece,
                          bool in_input, const char *end)
{
    struct lp_span last = last_tile(layout, piece);
    const struct lp_segment *segment = last.segment;
    uint64_t next = last.offset + last.count;
    if (end != (in_input ? segment->input : segment->output) + next * segment->value_bytes)
        return 0;
    uint64_t in_shard = layout->shards[piece->step->shard].end - segment->first_value - next;
    uint64_t values = LP_MIN(segment->count - next, LP_MOST_AHEAD_BYTES / segment->value_bytes);
    uint64_t per_piece = layout->tiles_per_piece * LP_TILE_VALUES;
    return (in_shard <= values ? in_shard : values - values % per_piece) * segment->value_bytes;
}

/* If the piece is among those that were taken ahead, makes the header that it would have had. */
static bool pass_over(struct lp_run *run, const struct lp_reducer *reducer,
                      const struct lp_piece *piece, struct lp_message *header)
{
    if (run->bytes == 0 || run->step != piece->step)
        return false;
    *header = lp_reducer_plain_header(reducer, piece);
    run->bytes -= LP_MIN(header->payload_bytes, run->bytes);
    return true;
}

/* ---- Sending ---- */

/* For the iovec's `transfer_bytes`. Even in place, a value is overwritten only by a result from
 * ranks that have got it. */
static size_t transfer_bytes(const struct lp_wire *wire, const struct lp_layout *layout,
                             const struct lp_step *step)
{
    const struct lp_call *call = layout->call;
    const struct lp_shard *shard = &layout->shards[step->shard];
    if (shard->end == shard->begin)
        return 0;
    size_t bytes = (shard->end - shard->begin) * call->segments[0].value_bytes;
    bool is_crowded = wire->waiter->backoff && wire->waiter->backoff->crowding > 1;
    return is_crowded && bytes < LEAST_TRANSFER_IN_A_CROWD ? 0 : bytes;
}

static bool is_only_work(const struct lp_schedule *schedule, const struct lp_step *step)
{
    return schedule->has_token && step->source_count == 0 && step->target_count == 1 &&
           schedule->step_count <= 3; /* two may be the token's */
}

/* Only from the input: the later pieces of an output may not be there yet. */
static void offer_ahead(struct lp_wire *wire, const struct lp_layout *layout,
                        const struct lp_piece *piece, int peer, struct lp_iovec *iovec)
{
    struct lp_run *run = &wire->memory->runs[peer].out;
    if (iovec->count == 0 || iovec->transfer_bytes == 0 || iovec->is_summed || run->bytes > 0 ||
        !lp_step_sends_input(layout->call, piece->step))
        return;
    const struct lp_iovec_part *last = &iovec->at[iovec->count - 1];
    iovec->ahead = bytes_ahead(layout, piece, true, last->source + last->bytes);
    *run = (struct lp_run){piece->step, .is_offered = iovec->ahead > 0};
}

lpcoll_result lp_move_send(struct lp_wire *wire, const struct lp_reducer *reducer,
                           struct lp_piece piece, int peer)
{
    const struct lp_layout *layout = reducer->layout;
    struct lp_run *run = &wire->memory->runs[peer].out;
    LP_TRY(lp_wire_await_answer(wire, peer));
    struct lp_message header;
    if (pass_over(run, reducer, &piece, &header)) {
        lp_wire_count_sent(wire, peer, &header);
        return LPCOLL_SUCCESS;
    }
    LP_TRY(lp_wire_acquire(wire, peer, lp_layout_capacity(layout, piece.step), &piece.produced));
    struct lp_iovec iovec;
    lp_iovec_init(&iovec, transfer_bytes(wire, layout, piece.step));
    lp_reducer_gather(reducer, &piece, &iovec);
    iovec.is_summed = piece.step->role == LP_PARTIAL && layout->call->spec.reduces;
    iovec.is_one_way = is_only_work(reducer->schedule, piece.step);
    offer_ahead(wire, layout, &piece, peer, &iovec);
    return lp_wire_commit(wire, peer, piece.produced, &iovec);
}

/* ---- Receiving ---- */

/* Not where the output is read again soon, as by a relay, or has just been read as an input. */
static bool streams(const struct lp_layout *layout, const struct lp_step *step)
{
    const struct lp_call *call = layout->call;
    return !call->spec.reduces && (step->target_count == 0 || step->source_count == 0) &&
           call->values * call->segments[0].value_bytes >= LP_LEAST_STREAMED_BYTES;
}

void lp_move_own(const struct lp_layout *layout, const struct lp_piece *piece)
{
    int shard = piece->step->shard;
    for (size_t i = 0; i < lp_layout_tile_count(layout, shard, piece->index); i++) {
        struct lp_span span = lp_layout_tile(layout, shard, piece->index, i);
        const struct lp_segment *segment = span.segment;
        size_t skipped = span.offset * segment->value_bytes;
        if (segment->input != segment->output)
            lp_copy(segment->output + skipped, segment->input + skipped,
                    span.count * segment->value_bytes, streams(layout, piece->step));
    }
}

bool lp_move_has_come(struct lp_wire *wire, const struct lp_reducer *reducer,
                      const struct lp_piece *piece, int peer)
{
    struct lp_message header;
    if (!pass_over(&wire->memory->runs[peer].in, reducer, piece, &header))
        return false;
    lp_counters_add(&wire->traffic.received, &header);
    return true;
}

lpcoll_result lp_move_receive(struct lp_wire *wire, const struct lp_reducer *reducer,
                              struct lp_piece *piece, int peer)
{
    struct lp_run *run = &wire->memory->runs[peer].in;
    struct lp_scatter scatter;
    size_t bytes = lp_reducer_scatter(reducer, piece, sizeof(struct lp_stamp), &scatter);
    scatter.streams = streams(reducer->layout, piece->step);
    /* A sum's pieces come one by one, and a long read would keep a relay's targets waiting. */
    if (scatter.count > 0 && run->bytes == 0 && !reducer->layout->call->spec.reduces &&
        piece->step->target_count == 0) {
        const struct lp_scatter_part *last = &scatter.at[scatter.count - 1];
        scatter.ahead = bytes_ahead(reducer->layout, piece, false, last->target + last->bytes);
    }
    LP_TRY(
        lp_wire_receive_into(wire, peer, bytes, &scatter, &piece->received, &piece->is_scattered));
    if (piece->is_scattered && scatter.ahead > 0)
        *run = (struct lp_run){piece->step, scatter.ahead, false};
    return LPCOLL_SUCCESS;
}
