#include "engine/pipeline.h"

#include "base/clock.h"
#include "engine/moves.h"
#include "engine/send_buffers.h"
#include "engine/window.h"

struct pipeline {
    struct lp_layout layout;
    struct lp_order order;
    struct lp_reducer reducer;
    struct lp_executor *executor;
    struct lp_wire *wire;

    struct lp_cursor receiving, sending, encoding, prefetching;
    int source;           /* whose frame the latest attempt lacked, or LP_NO_RANK */
    int target;           /* to whom this rank is sending, or last sent */
    bool awaits_executor; /* a cursor does, in the latest attempt, and the executor is busy */
    uint64_t next_tick;   /* of which an executor that gathers has not been told */

    uint64_t submitted; /* pieces */
    struct lp_pipeline_report *report;
    double busy_since;

    struct lp_send_buffers buffers;
    bool moves_values; /* as in moves.h */
    uint64_t leaves_submitted, leaves_sent;
};

/* ---- Send buffers ---- */

/* Returns `ready`. An executor that holds a piece back is not busy: a peer is awaited then. */
static bool note_executor(struct pipeline *pipeline, bool ready)
{
    pipeline->awaits_executor |= !ready && lp_executor_is_busy(pipeline->executor);
    return ready;
}

static bool is_complete(struct pipeline *pipeline, const struct lp_send_buffer *buffer)
{
    return note_executor(pipeline, buffer->message != NULL);
}

static bool has_room(struct pipeline *pipeline)
{
    return note_executor(pipeline, lp_executor_has_room(pipeline->executor));
}

/* Of an executor that has a pool; any other is done with what it was lent. */
static uint64_t completed_pieces(const struct pipeline *pipeline)
{
    return pipeline->submitted - (pipeline->executor->pool ? pipeline->executor->in_flight : 0);
}

static bool executor_is_done_with(struct pipeline *pipeline, const struct lp_send_buffer *buffer)
{
    return note_executor(pipeline, buffer->message && completed_pieces(pipeline) >= buffer->pieces);
}

/* For one whose message has been sent to all its targets. */
static bool is_reusable(struct pipeline *pipeline, struct lp_send_buffer *buffer)
{
    if (!executor_is_done_with(pipeline, buffer))
        return false;
    const struct lp_step *step = buffer->sender;
    for (int i = 0; step && i < step->target_count; i++) {
        if (lp_wire_is_reading(pipeline->wire, lp_step_target(pipeline->order.schedule, step, i),
                               buffer->wire_mark, buffer->message))
            return false;
    }
    buffer->sender = NULL;
    return true;
}

/* ---- The executor ---- */

static void stop_clock_if_idle(struct pipeline *pipeline)
{
    if (pipeline->busy_since > 0 && lp_executor_is_idle(pipeline->executor)) {
        lp_telemetry_note_codec(pipeline->report->codec_timer, pipeline->busy_since, lp_now());
        pipeline->busy_since = 0;
    }
}

/* `buffer` is for the piece's message, or NULL. */
static lpcoll_result submit(struct pipeline *pipeline, struct lp_piece *piece,
                            struct lp_send_buffer *buffer)
{
    struct lp_executor *executor = pipeline->executor;
    pipeline->submitted++;
    if (buffer && lp_step_lies_in_output(&pipeline->buffers, piece->step)) {
        buffer->pieces = pipeline->submitted;
    } else if (buffer) {
        buffer->message = NULL;
        piece->produced = buffer->room;
        piece->published = &buffer->message;
    }
    if (pipeline->report->codec_timer && lp_executor_is_idle(executor))
        pipeline->busy_since = lp_now();
    LP_TRY(executor->ops->submit(executor, &pipeline->reducer, piece));
    stop_clock_if_idle(pipeline);
    return LPCOLL_SUCCESS;
}

static lpcoll_result poll_executor(struct pipeline *pipeline)
{
    LP_TRY(pipeline->executor->ops->poll(pipeline->executor));
    stop_clock_if_idle(pipeline);
    return lp_wire_release_held(pipeline->wire, completed_pieces(pipeline));
}

/* ---- The cursors; each function returns LPCOLL_PENDING if its cursor cannot go on ---- */

/* Where the receiving cursor's message is to go; NULL if there will be none yet. */
static lpcoll_result claim_buffer(struct pipeline *pipeline, struct lp_send_buffer **buffer)
{
    const struct lp_cursor *at = &pipeline->receiving;
    const struct lp_step *step = lp_cursor_step(at);
    if (!lp_step_is_banked(&pipeline->buffers, step) || at->peer + 1 < step->source_count)
        return LPCOLL_SUCCESS;
    *buffer = lp_banked_buffer(&pipeline->buffers, at->tick, at->slot, at->step);
    if (at->tick < LP_BANKS)
        return LPCOLL_SUCCESS;
    bool was_sent = lp_cursor_is_past(&pipeline->sending, at->tick - LP_BANKS, at->slot,
                                      pipeline->order.schedule->step_count);
    return was_sent && is_reusable(pipeline, *buffer) ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

/* The message of this rank's own step before the receiving cursor's. */
static struct lp_send_buffer *kept_buffer(const struct pipeline *pipeline)
{
    const struct lp_cursor *at = &pipeline->receiving;
    return lp_banked_buffer(&pipeline->buffers, at->tick - 1, at->slot, at->step - 1);
}

/* A result is summed in the output, which may be the input that a pool is still reading for the
 * kept message. Any other result adds the input first, or comes from ranks that have got it. */
static bool may_write_output(struct pipeline *pipeline)
{
    const struct lp_cursor *at = &pipeline->receiving;
    const struct lp_step *step = lp_cursor_step(at);
    bool follows_kept = step->role == LP_RESULT && at->step > 0 && step[-1].kept;
    return !pipeline->executor->pool || !follows_kept ||
           is_complete(pipeline, kept_buffer(pipeline));
}

static lpcoll_result take_kept(struct pipeline *pipeline, struct lp_piece *piece)
{
    struct lp_send_buffer *kept = kept_buffer(pipeline);
    if (!is_complete(pipeline, kept))
        return LPCOLL_PENDING;
    piece->received = (struct lp_bytes){kept->message, lp_message_bytes(kept->message)};
    piece->is_lent = pipeline->executor->pool != NULL;
    kept->pieces = pipeline->submitted + 1;
    return LPCOLL_SUCCESS;
}

static bool is_moved(const struct pipeline *pipeline, const struct lp_step *step)
{
    return pipeline->moves_values && lp_step_only_stores(pipeline->layout.call, step);
}

static lpcoll_result submit_received(struct pipeline *pipeline, int source, struct lp_piece *piece,
                                     struct lp_send_buffer *buffer)
{
    struct lp_wire *wire = pipeline->wire;
    bool moves =
        is_moved(pipeline, piece->step) && pipeline->layout.message_bytes >= LP_IOVEC_SMALLEST_PART;
    if (moves && lp_move_has_come(wire, &pipeline->reducer, piece, source))
        return LPCOLL_SUCCESS;
    pipeline->source = source;
    LP_TRY(moves ? lp_move_receive(wire, &pipeline->reducer, piece, source)
                 : lp_wire_receive(wire, source, pipeline->layout.message_bytes, &piece->received));
    pipeline->source = LP_NO_RANK;
    piece->is_lent = pipeline->executor->pool && lp_wire_can_hold(pipeline->wire, piece->received);
    LP_TRY(submit(pipeline, piece, buffer));
    if (!piece->is_lent)
        return lp_wire_release(pipeline->wire, source);
    lp_wire_hold(pipeline->wire, source, pipeline->submitted);
    return LPCOLL_SUCCESS;
}

static void announce_tick(struct pipeline *pipeline)
{
    struct lp_executor *executor = pipeline->executor;
    uint64_t tick = pipeline->receiving.tick;
    if (executor->gathers && tick >= pipeline->next_tick) {
        executor->ops->begin_tick(executor, lp_order_tiles(&pipeline->order, tick));
        pipeline->next_tick = tick + 1;
    }
}

static lpcoll_result receive_next(struct pipeline *pipeline)
{
    struct lp_cursor *at = &pipeline->receiving;
    if (at->done)
        return LPCOLL_PENDING;
    announce_tick(pipeline);
    if (!has_room(pipeline) || !may_write_output(pipeline))
        return LPCOLL_PENDING;
    struct lp_send_buffer *buffer = NULL;
    LP_TRY(claim_buffer(pipeline, &buffer));

    const struct lp_schedule *schedule = pipeline->order.schedule;
    const struct lp_step *step = lp_cursor_step(at);
    struct lp_piece piece = {step, at->piece, .source = at->peer};
    int source = step->source_count > 0 ? lp_step_source(schedule, step, at->peer) : LP_NO_RANK;
    if (source == schedule->rank)
        LP_TRY(take_kept(pipeline, &piece));
    if (source == LP_NO_RANK && is_moved(pipeline, step))
        lp_move_own(&pipeline->layout, &piece);
    else if (source == schedule->rank || source == LP_NO_RANK)
        LP_TRY(submit(pipeline, &piece, buffer));
    else
        LP_TRY(submit_received(pipeline, source, &piece, buffer));
    lp_cursor_advance(at, step->source_count);
    return LPCOLL_SUCCESS;
}

static lpcoll_result submit_leaf(struct pipeline *pipeline)
{
    struct lp_cursor *at = &pipeline->encoding;
    if (at->done ||
        pipeline->leaves_submitted - pipeline->leaves_sent == pipeline->buffers.leaf_ring ||
        !has_room(pipeline))
        return LPCOLL_PENDING;
    struct lp_send_buffer *buffer = lp_leaf_buffer(&pipeline->buffers, pipeline->leaves_submitted);
    if (!is_reusable(pipeline, buffer))
        return LPCOLL_PENDING;
    struct lp_piece piece = {lp_cursor_step(at), .index = at->piece};
    pipeline->leaves_submitted++;
    LP_TRY(submit(pipeline, &piece, buffer));
    lp_cursor_advance(at, 0);
    return LPCOLL_SUCCESS;
}

static lpcoll_result prefetch_input(struct pipeline *pipeline)
{
    struct lp_cursor *at = &pipeline->prefetching;
    if (at->done)
        return LPCOLL_PENDING;
    struct lp_piece piece = {lp_cursor_step(at), .index = at->piece};
    LP_TRY(pipeline->executor->ops->prefetch(pipeline->executor, &pipeline->reducer, &piece));
    lp_cursor_advance(at, 0);
    return LPCOLL_SUCCESS;
}

static lpcoll_result send_buffered(struct pipeline *pipeline, struct lp_send_buffer *buffer)
{
    if (!is_complete(pipeline, buffer))
        return LPCOLL_PENDING;
    LP_TRY(lp_wire_send(pipeline->wire, pipeline->target, buffer->message));
    struct lp_executor *executor = pipeline->executor;
    const struct lp_cursor *at = &pipeline->sending;
    buffer->sender = executor->gathers ? NULL : lp_cursor_step(at);
    buffer->wire_mark = lp_wire_mark(pipeline->wire);
    if (executor->gathers && at->peer + 1 == lp_cursor_step(at)->target_count)
        return executor->ops->release(executor, buffer->message);
    return LPCOLL_SUCCESS;
}

/* Makes the message in its frame: a leaf's, or that of an exact result, which lies in the output.
 */
static lpcoll_result send_in_place(struct pipeline *pipeline)
{
    const struct lp_step *step = lp_cursor_step(&pipeline->sending);
    struct lp_piece piece = {step, .index = pipeline->sending.piece};
    if (!lp_step_is_leaf(step) || pipeline->buffers.places.leaves_in_input)
        return lp_move_send(pipeline->wire, &pipeline->reducer, piece, pipeline->target);
    LP_TRY(lp_wire_acquire(pipeline->wire, pipeline->target,
                           lp_layout_capacity(&pipeline->layout, step), &piece.produced));
    LP_TRY(submit(pipeline, &piece, NULL));
    return lp_wire_commit(pipeline->wire, pipeline->target, piece.produced, NULL);
}

static lpcoll_result send_banked(struct pipeline *pipeline)
{
    const struct lp_cursor *at = &pipeline->sending;
    struct lp_send_buffer *buffer =
        lp_banked_buffer(&pipeline->buffers, at->tick, at->slot, at->step);
    if (!lp_step_lies_in_output(&pipeline->buffers, lp_cursor_step(at)))
        return send_buffered(pipeline, buffer);
    return executor_is_done_with(pipeline, buffer) ? send_in_place(pipeline) : LPCOLL_PENDING;
}

/* A result that is this rank's input need not wait until it is in the output. */
static bool is_sent_as_given(const struct pipeline *pipeline, const struct lp_step *step)
{
    return pipeline->moves_values && lp_step_sends_input(pipeline->layout.call, step);
}

static lpcoll_result send_next(struct pipeline *pipeline)
{
    struct lp_cursor *at = &pipeline->sending;
    if (at->done)
        return LPCOLL_PENDING;
    const struct lp_step *step = lp_cursor_step(at);
    bool is_ahead = lp_step_runs_ahead(&pipeline->buffers, step);
    bool is_in_ring = is_ahead && pipeline->buffers.leaf_ring > 0;
    if (!is_ahead && !is_sent_as_given(pipeline, step) &&
        !lp_cursor_is_past(&pipeline->receiving, at->tick, at->slot, at->step))
        return LPCOLL_PENDING;
    if (is_in_ring && pipeline->leaves_sent == pipeline->leaves_submitted)
        return LPCOLL_PENDING;

    pipeline->target = lp_step_target(pipeline->order.schedule, step, at->peer);
    if (is_in_ring)
        LP_TRY(send_buffered(pipeline, lp_leaf_buffer(&pipeline->buffers, pipeline->leaves_sent)));
    else if (lp_step_is_banked(&pipeline->buffers, step))
        LP_TRY(send_banked(pipeline));
    else
        LP_TRY(send_in_place(pipeline));
    pipeline->leaves_sent += is_in_ring && at->peer + 1 == step->target_count;
    lp_cursor_advance(at, step->target_count);
    return LPCOLL_SUCCESS;
}

/* ---- Waiting ---- */

static bool should_poll(const struct pipeline *pipeline)
{
    const struct lp_executor *executor = pipeline->executor;
    return pipeline->awaits_executor || lp_wire_is_copying(pipeline->wire) ||
           (executor->ops->works_when_polled && !lp_executor_is_idle(executor));
}

static bool has_local_work(const struct pipeline *pipeline)
{
    return !lp_executor_is_idle(pipeline->executor) || lp_wire_is_copying(pipeline->wire);
}

/* Sending comes first: others may be waiting for it, and it keeps the link busy. */
static lpcoll_result take_step(struct pipeline *pipeline)
{
    pipeline->awaits_executor =
        pipeline->sending.done && pipeline->receiving.done && has_local_work(pipeline);
    lpcoll_result result = lp_wire_flush(pipeline->wire);
    if (result == LPCOLL_PENDING)
        result = send_next(pipeline);
    /* Such an executor has room for a whole window, which must not keep a message waiting. */
    if (result == LPCOLL_PENDING && pipeline->awaits_executor && pipeline->executor->gathers)
        result = poll_executor(pipeline);
    if (result == LPCOLL_PENDING)
        result = submit_leaf(pipeline);
    if (result == LPCOLL_PENDING)
        result = prefetch_input(pipeline);
    if (result == LPCOLL_PENDING)
        result = receive_next(pipeline);
    if (result == LPCOLL_PENDING && should_poll(pipeline))
        result = poll_executor(pipeline);
    return result;
}

static int first_undrained(const struct pipeline *pipeline)
{
    const struct lp_schedule *schedule = pipeline->order.schedule;
    for (int i = 0; i < schedule->peer_count; i++) {
        int peer = schedule->peers[i];
        if (peer != schedule->rank && !lp_link_is_drained(pipeline->wire->links, peer))
            return peer;
    }
    return pipeline->target;
}

/* Succeeds once the work is done, and all that was sent is on its way. */
static lpcoll_result attempt_step(void *context, struct lp_attempt *attempt)
{
    struct pipeline *pipeline = context;
    lpcoll_result step = take_step(pipeline);
    if (step > LPCOLL_PENDING)
        return step;
    attempt->progressed = step == LPCOLL_SUCCESS;
    bool done = pipeline->sending.done && pipeline->receiving.done && !has_local_work(pipeline);
    if (attempt->progressed && !done)
        return LPCOLL_PENDING;

    attempt->peer = pipeline->source != LP_NO_RANK ? pipeline->source : pipeline->target;
    if (pipeline->awaits_executor)
        attempt->local_work = pipeline->executor->ops->work;
    if (should_poll(pipeline))
        attempt->poll_seconds = LP_LOCAL_POLL_SECONDS;
    lpcoll_result drained = lp_links_progress(pipeline->wire->links);
    attempt->peer_is_reading = lp_links_are_read(pipeline->wire->links);
    if (done && drained == LPCOLL_PENDING)
        attempt->peer = first_undrained(pipeline);
    if (pipeline->report->sampler)
        attempt->longest_sleep = lp_sampler_sample(pipeline->report->sampler);
    return done || drained != LPCOLL_SUCCESS ? drained : LPCOLL_PENDING;
}

static lpcoll_result arm(void *context, struct lp_events *events)
{
    const struct pipeline *pipeline = context;
    struct lp_links *links = pipeline->wire->links;
    /* A frame for which the executor has no room would only wake this thread in vain. */
    if (pipeline->source != LP_NO_RANK && lp_executor_has_room(pipeline->executor))
        LP_TRY(lp_link_arm(links, pipeline->source, &events->at[events->count++]));
    return lp_links_arm_sending(links, events->at, &events->count);
}

static void disarm(void *context, const struct lp_events *events)
{
    (void)events;
    lp_links_disarm(((struct pipeline *)context)->wire->links);
}

/* ---- The run ---- */

static lpcoll_result plan(struct pipeline *pipeline, const struct lp_call *call,
                          const struct lp_schedule *schedule, struct lp_pipeline_memory *memory)
{
    size_t shard_bytes = (size_t)schedule->shard_count * sizeof(struct lp_shard);
    LP_TRY(lp_buffer_reserve(&memory->tables,
                             shard_bytes + (size_t)schedule->step_count * sizeof(int)));
    lp_layout_init(&pipeline->layout, (struct lp_shard *)memory->tables.start, call, schedule);
    pipeline->order = lp_order_for(schedule, &pipeline->layout, memory->window_bytes);
    pipeline->reducer = (struct lp_reducer){&pipeline->layout, .schedule = schedule};
    size_t measures_bytes =
        lp_reducer_measure_count(&pipeline->reducer) * sizeof(struct lp_measures);
    if (measures_bytes > 0) {
        LP_TRY(lp_buffer_reserve(&memory->measures, measures_bytes));
        pipeline->reducer.measures = memset(memory->measures.start, 0, measures_bytes);
    }
    struct lp_executor *executor = pipeline->executor;
    if (executor->ops->start)
        LP_TRY(executor->ops->start(executor, &pipeline->reducer, pipeline->order.batch));
    pipeline->buffers = (struct lp_send_buffers){
        &pipeline->order, executor, .place_in_slot = (int *)(memory->tables.start + shard_bytes)};
    LP_TRY(lp_send_buffers_plan(&pipeline->buffers, &memory->send_buffers));
    pipeline->moves_values = !call->coded && executor->depth == 0;
    struct lp_wire *wire = pipeline->wire;
    wire->pool = executor->pool;
    wire->has_pinned = !executor->gathers &&
                       lp_pin_messages(wire->links, &pipeline->reducer, &pipeline->buffers.places);

    lp_cursor_start(&pipeline->receiving, &pipeline->order,
                    executor->gathers ? LP_AT_ALL : LP_AT_ALL_BUT_LEAVES);
    lp_cursor_start(&pipeline->sending, &pipeline->order, LP_AT_SENDERS);
    pipeline->encoding.done = pipeline->prefetching.done = true;
    if (executor->ops->prefetch)
        lp_cursor_start(&pipeline->prefetching, &pipeline->order, LP_AT_OTHER_INPUTS);
    if (pipeline->buffers.leaf_ring > 0)
        lp_cursor_start(&pipeline->encoding, &pipeline->order, LP_AT_LEAVES);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_pipeline_run(const struct lp_call *call, const struct lp_schedule *schedule,
                              struct lp_executor *executor, struct lp_wire *wire,
                              struct lp_pipeline_memory *memory, struct lp_pipeline_report *report)
{
    static const struct lp_wait_ops ops = {attempt_step, arm, .disarm = disarm};
    struct pipeline pipeline = {.executor = executor,
                                .wire = wire,
                                .source = LP_NO_RANK,
                                .target = LP_NO_RANK,
                                .report = report};
    LP_TRY(plan(&pipeline, call, schedule, memory));
    struct pollfd events[LP_LINKS_MOST_SENDING_EVENTS + 2];
    LP_TRY(lp_wait(wire->waiter, &ops, &pipeline, events));
    report->relative_error = lp_reducer_relative_error(&pipeline.reducer);
    lp_reducer_report_measures(&pipeline.reducer);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_pipeline_memory_init(struct lp_pipeline_memory *memory, int size)
{
    *memory = (struct lp_pipeline_memory){.window_bytes = LP_NARROWEST_WINDOW};
    memory->wire.runs = lp_allocate((size_t)size, sizeof *memory->wire.runs);
    return memory->wire.runs ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_pipeline_memory_free(struct lp_pipeline_memory *memory)
{
    free(memory->tables.start);
    free(memory->send_buffers.start);
    free(memory->measures.start);
    free(memory->wire.runs);
    free(memory->wire.assembly.start);
    *memory = (struct lp_pipeline_memory){0};
}
