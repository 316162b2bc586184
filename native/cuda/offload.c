#include "cuda/offload.h"

#include <string.h>

static struct lp_ring *uploads_of(const struct lp_offload *offload)
{
    return &offload->stream->workspace->uploads;
}

/* ---- Memory ---- */

/* What a tick takes for each piece of its batch. */
struct needs {
    size_t steps, sources, bytes_in, bytes_out;
    size_t most_sources; /* of one step */
};

static size_t join(const struct lp_schedule *schedule, size_t others, size_t step)
{
    return schedule->sequential ? LP_MAX(others, step) : others + step;
}

static struct needs count_needs(const struct lp_schedule *schedule, const struct lp_layout *layout)
{
    struct needs needs = {0};
    for (int i = 0; i < schedule->step_count; i++) {
        const struct lp_step *step = &schedule->steps[i];
        size_t sources = (size_t)step->source_count;
        /* Should a relay get more than this, its launch only comes early. */
        size_t message = step->role == LP_RELAY ? layout->rounded_bytes : layout->message_bytes;
        needs.steps = join(schedule, needs.steps, 1);
        needs.sources = join(schedule, needs.sources, sources);
        needs.bytes_in = join(schedule, needs.bytes_in, sources * message);
        needs.bytes_out = join(schedule, needs.bytes_out, lp_outbox_bytes(layout, step));
        needs.most_sources = LP_MAX(needs.most_sources, sources);
    }
    return needs;
}

static void empty_table(struct lp_offload *offload)
{
    offload->table = lp_job_table_in(offload->table_memory.start, offload->most_jobs);
}

static lpcoll_result reserve_tables(struct lp_offload *offload, const struct needs *needs,
                                    size_t piece_tiles, size_t batch_tiles)
{
    offload->most_jobs = LP_MIN(2 * LP_LAUNCH_TILES + piece_tiles, needs->steps * batch_tiles);
    size_t sources = LP_MIN(offload->most_jobs * needs->most_sources, needs->sources * batch_tiles);
    offload->table_bytes = lp_round_up(lp_job_table_bytes(offload->most_jobs, sources), 16);
    if (offload->table_bytes > LP_UPLOAD_SLOTS / 2 * (size_t)LP_RING_SLOT_BYTES)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "it has too many tiny arrays for so many ranks");
    LP_TRY(lp_buffer_reserve(&offload->table_memory, offload->table_bytes));
    empty_table(offload);
    return lp_buffer_reserve(&offload->sources, (piece_tiles * needs->most_sources + 1) *
                                                    sizeof(struct lp_job_source));
}

lpcoll_result lp_offload_start(struct lp_offload *offload, struct lp_stream_context *stream,
                               const struct lp_reducer *reducer, uint64_t batch)
{
    const struct lp_layout *layout = reducer->layout;
    struct needs needs = count_needs(reducer->schedule, layout);
    size_t batch_tiles = batch * layout->tiles_per_piece;
    LP_TRY(reserve_tables(offload, &needs, layout->tiles_per_piece, batch_tiles));
    offload->message_bytes = LP_MIN(layout->message_bytes, (size_t)LP_RING_SLOT_BYTES);
    offload->piece_bytes = needs.most_sources * offload->message_bytes + offload->table_bytes;

    size_t tables = lp_job_table_bytes(needs.steps * batch_tiles, needs.sources * batch_tiles);
    size_t inbox_bytes = lp_round_up(batch * needs.bytes_in + tables + offload->piece_bytes, 256);
    size_t bank_bytes = lp_round_up(batch * needs.bytes_out, 256);
    LP_TRY(lp_workspace_borrow(stream->device, inbox_bytes + 2 * bank_bytes, &stream->workspace));
    offload->stream = stream;
    offload->next_in = offload->inbox = lp_cu_address_of(stream->workspace->memory);
    offload->banks[0] = offload->inbox + inbox_bytes;
    offload->banks[1] = offload->banks[0] + bank_bytes;
    offload->before_this_tick = offload->before_last_tick = 0;
    lp_outbox_start(&offload->outbox, stream->workspace);
    return LPCOLL_SUCCESS;
}

void lp_offload_free(struct lp_offload *offload)
{
    free(offload->table_memory.start);
    free(offload->sources.start);
}

/* ---- Room ---- */

void lp_offload_begin_tick(struct lp_offload *offload, uint64_t tiles)
{
    offload->tiles_to_come = tiles;
    offload->next_out = offload->banks[offload->ticks++ % LP_LENGTH(offload->banks)];
    offload->before_last_tick = offload->before_this_tick;
    offload->before_this_tick = offload->outbox.added;
}

/* Any message may be the last of a launch. */
static bool can_upload(const struct lp_offload *offload)
{
    return lp_ring_room(uploads_of(offload)) >= offload->message_bytes + offload->table_bytes;
}

/* The tick that had this bank has sent all its frames before any that this tick receives. */
bool lp_offload_has_room(const struct lp_offload *offload)
{
    return offload->outbox.completed >= offload->before_last_tick && can_upload(offload);
}

bool lp_offload_is_busy(const struct lp_offload *offload)
{
    const struct lp_ring *downloads = &offload->stream->workspace->downloads;
    return downloads->ended < downloads->queued || !can_upload(offload);
}

lpcoll_result lp_offload_poll(struct lp_offload *offload)
{
    lpcoll_result result = lp_outbox_poll(&offload->outbox);
    if (result == LPCOLL_PENDING && !can_upload(offload))
        result = lp_ring_test(uploads_of(offload));
    return result;
}

/* ---- Pieces ---- */

static lpcoll_result upload(struct lp_offload *offload, struct lp_bytes bytes)
{
    lp_cu_address place = offload->next_in;
    offload->next_in += bytes.size;
    return lp_ring_upload(uploads_of(offload), place, bytes);
}

static struct lp_job_source *sources_of(const struct lp_offload *offload, size_t tile)
{
    size_t count = (size_t)offload->group.reduction.work.step->source_count;
    return (struct lp_job_source *)offload->sources.start + tile * count;
}

static lpcoll_result take_message(struct lp_offload *offload)
{
    const struct lp_reduction *reduction = &offload->group.reduction;
    const struct lp_work *work = &reduction->work;
    struct lp_bytes message = reduction->piece.received;
    int sender = lp_step_source(work->schedule, work->step, reduction->piece.source);
    if (message.size > offload->message_bytes)
        return lp_refuse_frame(sender);
    for (size_t i = 0; i < reduction->task_count; i++) {
        const struct lp_task *task = &offload->group.tasks[i];
        size_t payload = (size_t)((const char *)task->received.data - (const char *)message.data);
        sources_of(offload, i)[reduction->piece.source] = (struct lp_job_source){
            .record = offload->next_in + payload - sizeof(struct lp_tile_prefix),
            .key = lp_task_key(work, task, work->received_stream),
            .record_bytes = (uint32_t)lp_tile_record_bytes(task->received.size),
            .sender = sender,
        };
    }
    return upload(offload, message);
}

static lpcoll_result add_jobs(struct lp_offload *offload)
{
    struct lp_task_group *group = &offload->group;
    struct lp_work *work = &group->reduction.work;
    work->first = true;
    LP_TRY(lp_outbox_add(&offload->outbox, group, &offload->next_out, offload->places));
    for (size_t i = 0; i < group->reduction.task_count; i++) {
        offload->places[i].sources = sources_of(offload, i);
        offload->places[i].source_count = (size_t)work->step->source_count;
        lp_jobs_add_task(&offload->table, work, &group->tasks[i], &offload->places[i]);
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_offload_submit(struct lp_offload *offload, struct lp_reducer *reducer,
                                const struct lp_piece *piece)
{
    struct lp_reduction *reduction = &offload->group.reduction;
    LP_TRY(lp_task_group_open(&offload->group, reducer, piece, NULL));
    lp_reduction_forward(reduction);
    if (piece->step->source_count > 0)
        LP_TRY(take_message(offload));
    if (piece->step->role == LP_RELAY) /* the next rank need not wait for this one's GPU */
        lp_reduction_publish(reduction);
    return reduction->work.last ? add_jobs(offload) : LPCOLL_SUCCESS;
}

/* ---- Launches ---- */

static lpcoll_result upload_table(struct lp_offload *offload)
{
    struct lp_job_table *table = &offload->table;
    table->sources = memmove(table->jobs + table->job_count, table->sources,
                             table->source_count * sizeof *table->sources);
    size_t bytes = lp_round_up(lp_job_table_used_bytes(table), 16);
    return upload(offload, (struct lp_bytes){table->jobs, bytes});
}

static bool is_inbox_full(const struct lp_offload *offload)
{
    return offload->banks[0] - offload->next_in < offload->piece_bytes;
}

static lpcoll_result launch(struct lp_offload *offload)
{
    const struct lp_stream_context *stream = offload->stream;
    lp_cu_address table = offload->next_in;
    LP_TRY(upload_table(offload));
    LP_TRY(lp_ring_flush(uploads_of(offload), stream->handle));
    LP_TRY(lp_jobs_launch(stream->device, stream->handle, &offload->table, table));
    empty_table(offload);
    return lp_outbox_launched(&offload->outbox, stream->handle);
}

/* The rest of a tick is left large enough for a launch of its own. */
lpcoll_result lp_offload_advance(struct lp_offload *offload, size_t tiles)
{
    offload->tiles_to_come -= tiles;
    size_t jobs = offload->table.job_count;
    bool is_large = jobs >= LP_LAUNCH_TILES && offload->tiles_to_come >= LP_LAUNCH_TILES;
    if (jobs > 0 && (is_large || offload->tiles_to_come == 0 || is_inbox_full(offload)))
        LP_TRY(launch(offload));
    if (offload->next_in == offload->inbox ||
        (offload->tiles_to_come > 0 && !is_inbox_full(offload)))
        return LPCOLL_SUCCESS;
    offload->next_in = offload->inbox;
    return lp_ring_follow(uploads_of(offload), lp_outbox_latest_launch(&offload->outbox));
}
