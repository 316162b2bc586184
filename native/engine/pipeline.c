#include "engine/pipeline.h"

#include <stdlib.h>
#include <string.h>

#include "cuda/device_op.h"
#include "cuda/executor.h"
#include "engine/window.h"

/* Messages made in one tick are sent while those of the next are made. */
enum { BANKS = 2 };

struct cursor {
    uint64_t tick;
    uint64_t slot; /* within the batch */
    int step;
    int peer; /* index among the step's sources or targets */
    uint64_t piece;
    bool done;
};

/* A message that waits to be sent. */
struct held {
    size_t bytes;
    _Alignas(64) char message[];
};

struct pipeline {
    const struct lp_schedule *schedule;
    struct lp_layout layout;
    struct lp_reducer reducer;
    struct lp_wire *wire;
    bool inputs_travel_as_they_are;

    uint64_t batch; /* pieces */
    uint64_t ticks;
    struct cursor receiving, sending;

    int *lane_of; /* by step: which of a slot's held messages is its own */
    size_t lanes;
    size_t held_bytes;
    char *held;
};

/* ---- What a step needs ---- */

/* Its messages are encoded straight into frames, by the sending cursor. */
static bool is_leaf(const struct lp_step *step)
{
    return step->role == LP_PARTIAL && step->source_count == 0 && !step->kept;
}

/* An exact result waits in the output, from where it is copied into frames; but not on a GPU. */
static bool is_held(const struct pipeline *pipeline, const struct lp_step *step)
{
    if (step->role == LP_PARTIAL)
        return !is_leaf(step);
    const struct lp_call *call = pipeline->layout.call;
    return (call->lossy || call->device_op) && lp_step_makes_message(step);
}

static bool needs_no_arithmetic_to_send(const struct lp_call *call)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        if (call->segments[i].residual || call->segments[i].headroom != 1)
            return false;
    }
    return !call->lossy && !call->device_op;
}

static struct held *held_at(const struct pipeline *pipeline, uint64_t tick, uint64_t slot, int step)
{
    size_t index = (tick % BANKS * pipeline->batch + slot) * pipeline->lanes;
    return (struct held *)(pipeline->held +
                           (index + pipeline->lane_of[step]) * pipeline->held_bytes);
}

/* ---- Cursors ---- */

static void cursor_step_on(const struct pipeline *pipeline, struct cursor *cursor)
{
    const struct lp_schedule *schedule = pipeline->schedule;
    cursor->peer = 0;
    if (!schedule->sequential && ++cursor->step < schedule->step_count)
        return;
    if (++cursor->slot == pipeline->batch) {
        cursor->slot = 0;
        cursor->done = ++cursor->tick == pipeline->ticks;
    }
    cursor->step = schedule->sequential ? (int)(cursor->tick % (uint64_t)schedule->step_count) : 0;
}

static bool cursor_has_piece(const struct pipeline *pipeline, struct cursor *cursor)
{
    const struct lp_schedule *schedule = pipeline->schedule;
    const struct lp_step *step = &schedule->steps[cursor->step];
    if (cursor->tick < (uint64_t)step->stage)
        return false;
    uint64_t batch = cursor->tick - (uint64_t)step->stage;
    if (schedule->sequential)
        batch /= (uint64_t)schedule->stage_count;
    cursor->piece = batch * pipeline->batch + cursor->slot;
    return cursor->piece < pipeline->layout.shards[step->shard].pieces;
}

static bool cursor_has_work(const struct pipeline *pipeline, struct cursor *cursor)
{
    const struct lp_step *step = &pipeline->schedule->steps[cursor->step];
    bool concerned = cursor == &pipeline->sending ? step->target_count > 0 : !is_leaf(step);
    return concerned && cursor_has_piece(pipeline, cursor);
}

static void cursor_find_work(const struct pipeline *pipeline, struct cursor *cursor)
{
    while (!cursor->done && !cursor_has_work(pipeline, cursor))
        cursor_step_on(pipeline, cursor);
}

static void cursor_advance(const struct pipeline *pipeline, struct cursor *cursor, int peer_count)
{
    if (++cursor->peer < peer_count)
        return;
    cursor_step_on(pipeline, cursor);
    cursor_find_work(pipeline, cursor);
}

static bool cursor_is_past(const struct cursor *cursor, uint64_t tick, uint64_t slot, int step)
{
    if (cursor->done || cursor->tick != tick)
        return cursor->done || cursor->tick > tick;
    return cursor->slot != slot ? cursor->slot > slot : cursor->step > step;
}

/* ---- Receiving ---- */

static lpcoll_result receive_next(struct pipeline *pipeline, struct lp_attempt *outcome)
{
    const struct lp_schedule *schedule = pipeline->schedule;
    struct cursor *at = &pipeline->receiving;
    const struct lp_step *step = &schedule->steps[at->step];
    outcome->source = LP_NO_RANK;

    struct held *held = NULL;
    if (is_held(pipeline, step) && at->peer + 1 >= step->source_count) {
        if (at->tick >= BANKS &&
            !cursor_is_past(&pipeline->sending, at->tick - BANKS, at->slot, schedule->step_count))
            return LPCOLL_PENDING; /* its place still holds a message to send */
        held = held_at(pipeline, at->tick, at->slot, at->step);
    }

    int source = step->source_count > 0 ? lp_step_source(schedule, step, at->peer) : LP_NO_RANK;
    struct lp_bytes message = {NULL, 0};
    if (source == schedule->rank) {
        const struct held *kept = held_at(pipeline, at->tick - 1, at->slot, at->step - 1);
        message = (struct lp_bytes){kept->message, kept->bytes};
    } else if (source != LP_NO_RANK) {
        outcome->source = source;
        LP_TRY(lp_wire_receive(pipeline->wire, source, &message));
    }

    size_t unused = 0;
    LP_TRY(lp_reducer_run(&pipeline->reducer, step, at->piece, at->peer, message,
                          held ? held->message : NULL, held ? &held->bytes : &unused));
    if (outcome->source != LP_NO_RANK)
        LP_TRY(lp_wire_release(pipeline->wire, source));
    outcome->source = LP_NO_RANK;
    cursor_advance(pipeline, at, step->source_count);
    return LPCOLL_SUCCESS;
}

/* ---- Sending ---- */

static lpcoll_result send_next(struct pipeline *pipeline, struct lp_attempt *outcome)
{
    struct cursor *at = &pipeline->sending;
    const struct lp_step *step = &pipeline->schedule->steps[at->step];
    if (!is_leaf(step) && !cursor_is_past(&pipeline->receiving, at->tick, at->slot, at->step))
        return LPCOLL_PENDING; /* not made yet */

    const struct held *held =
        is_held(pipeline, step) ? held_at(pipeline, at->tick, at->slot, at->step) : NULL;
    size_t bytes = held ? held->bytes : lp_layout_capacity(&pipeline->layout, step);
    int target = outcome->target = lp_step_target(pipeline->schedule, step, at->peer);
    void *message = NULL;
    LP_TRY(lp_wire_acquire(pipeline->wire, target, bytes, &message));
    struct lp_iovec iovec;
    iovec.count = 0;
    if (held) {
        size_t header = sizeof(struct lp_message); /* the wire reads this much */
        memcpy(message, held->message, header);
        lp_iovec_add(&iovec, (char *)message + header, held->message + header, bytes - header);
    } else if (is_leaf(step) && !pipeline->inputs_travel_as_they_are) {
        LP_TRY(lp_reducer_run(&pipeline->reducer, step, at->piece, 0, (struct lp_bytes){NULL, 0},
                              message, &bytes));
    } else {
        bytes = lp_reducer_quote(&pipeline->reducer, step, at->piece, message, &iovec);
    }
    LP_TRY(lp_wire_commit(pipeline->wire, target, message, bytes, &iovec));
    cursor_advance(pipeline, at, step->target_count);
    return LPCOLL_SUCCESS;
}

/* ---- The run ---- */

/* Sending comes first: others may be waiting for it, and it keeps the link busy. */
static lpcoll_result advance(void *context, struct lp_attempt *outcome)
{
    struct pipeline *pipeline = context;
    lpcoll_result result = LPCOLL_PENDING;
    if (!pipeline->sending.done)
        result = send_next(pipeline, outcome);
    if (result == LPCOLL_PENDING && !pipeline->receiving.done)
        result = receive_next(pipeline, outcome);
    if (result > LPCOLL_PENDING)
        return result;
    outcome->progressed = result == LPCOLL_SUCCESS;
    return pipeline->sending.done && pipeline->receiving.done ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

/* Keeps nothing: under a wide window, the old buffer and the new would not fit side by side. */
static lpcoll_result reserve(struct lp_buffer *buffer, size_t bytes)
{
    if (bytes <= buffer->bytes)
        return LPCOLL_SUCCESS;
    free(buffer->start);
    buffer->start = lp_allocate(1, bytes);
    buffer->bytes = buffer->start ? bytes : 0;
    return buffer->start ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

static lpcoll_result plan(struct pipeline *pipeline, const struct lp_call *call,
                          struct lp_pipeline_memory *memory)
{
    const struct lp_schedule *schedule = pipeline->schedule;
    struct lp_layout *layout = &pipeline->layout;
    size_t shard_bytes = (size_t)schedule->shard_count * sizeof(struct lp_shard);
    LP_TRY(reserve(&memory->tables, shard_bytes + (size_t)schedule->step_count * sizeof(int)));
    lp_layout_init(layout, (struct lp_shard *)memory->tables.start, call, schedule);

    int *lane_of = pipeline->lane_of = (int *)(memory->tables.start + shard_bytes);
    int lanes = 0;
    size_t capacity = 0;
    for (int i = 0; i < schedule->step_count; i++) {
        lane_of[i] = schedule->sequential ? 0 : lanes;
        if (is_held(pipeline, &schedule->steps[i])) {
            lanes++;
            capacity = LP_MAX(capacity, lp_layout_capacity(layout, &schedule->steps[i]));
        }
    }
    pipeline->lanes = schedule->sequential ? 1 : (size_t)lanes;
    pipeline->held_bytes = sizeof(struct held) + lp_round_up(capacity, 64);

    /* From nothing but what all ranks share, because it fixes the order of frames on a link. */
    uint64_t batch = memory->window_bytes / ((size_t)schedule->width * layout->message_bytes);
    pipeline->batch = LP_MAX(LP_MIN(batch, layout->most_pieces), 1);
    uint64_t batches = lp_divide_up(layout->most_pieces, pipeline->batch);
    uint64_t stages = (uint64_t)schedule->stage_count;
    pipeline->ticks = schedule->sequential ? batches * stages : batches + stages - 1;

    size_t held_bytes = BANKS * pipeline->batch * pipeline->lanes * pipeline->held_bytes;
    LP_TRY(reserve(&memory->held, held_bytes));
    pipeline->held = memory->held.start;
    return LPCOLL_SUCCESS;
}

/* Two more cursors walk ahead, and tell a GPU which pieces of the input will be needed next. */
struct scouts {
    const struct pipeline *pipeline;
    struct cursor cursors[LP_RUNNER_LANES]; /* ahead of the receiving one, and the sending one */
};

static bool scout_next(void *context, int lane, struct lp_piece *piece)
{
    struct scouts *scouts = context;
    struct cursor *at = &scouts->cursors[lane];
    bool found = false;
    for (; !found && !at->done; cursor_step_on(scouts->pipeline, at)) {
        const struct lp_step *step = &scouts->pipeline->schedule->steps[at->step];
        found = step->adds_input && is_leaf(step) == lane && cursor_has_piece(scouts->pipeline, at);
        *piece = (struct lp_piece){step, at->piece};
    }
    return found;
}

static lpcoll_result drive_with_gpu(struct pipeline *pipeline)
{
    struct scouts scouts = {.pipeline = pipeline};
    struct lp_cuda_runner runner = {.stream = pipeline->layout.call->device_op->stream,
                                    .layout = &pipeline->layout,
                                    .schedule = pipeline->schedule,
                                    .team = pipeline->reducer.team,
                                    .scratch = &pipeline->reducer.workspace->scratch,
                                    .foresight = {scout_next, &scouts}};
    LP_TRY(lp_runner_start(&runner));
    pipeline->reducer.gpu = &runner;
    lpcoll_result result = lp_wire_drive(pipeline->wire, advance, pipeline);
    pipeline->reducer.gpu = NULL;
    return result == LPCOLL_SUCCESS ? lp_runner_finish(&runner) : result;
}

lpcoll_result lp_pipeline_run(const struct lp_call *call, const struct lp_schedule *schedule,
                              struct lp_wire *wire, struct lp_pipeline_memory *memory,
                              double *relative_error)
{
    struct pipeline pipeline = {.schedule = schedule, .wire = wire};
    pipeline.reducer = (struct lp_reducer){.layout = &pipeline.layout,
                                           .schedule = schedule,
                                           .workspace = memory->workspace,
                                           .team = memory->team};
    pipeline.inputs_travel_as_they_are = needs_no_arithmetic_to_send(call);
    LP_TRY(plan(&pipeline, call, memory));
    cursor_find_work(&pipeline, &pipeline.receiving);
    cursor_find_work(&pipeline, &pipeline.sending);
    LP_TRY(call->device_op ? drive_with_gpu(&pipeline) : lp_wire_drive(wire, advance, &pipeline));
    *relative_error =
        lp_relative_error(pipeline.reducer.squared_error, pipeline.reducer.squared_norm);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_pipeline_memory_init(struct lp_pipeline_memory *memory, int threads)
{
    memory->window_bytes = LP_NARROWEST_WINDOW;
    memory->workspace = lp_allocate(1, sizeof *memory->workspace);
    LP_TRY(reserve(&memory->held, (size_t)BANKS * LP_NARROWEST_WINDOW));
    return memory->workspace ? lp_thread_pool_create(threads, &memory->team) : LPCOLL_ERROR_SYSTEM;
}

void lp_pipeline_memory_free(struct lp_pipeline_memory *memory)
{
    lp_thread_pool_destroy(memory->team);
    free(memory->workspace);
    free(memory->tables.start);
    free(memory->held.start);
    *memory = (struct lp_pipeline_memory){0};
}
