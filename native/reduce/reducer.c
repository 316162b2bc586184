#include "reduce/reducer.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/error.h"

static size_t span_bytes(struct lp_span span)
{
    return span.count * span.segment->value_bytes;
}

/* ---- Reading a message ---- */

/* False if `rest` does not start with a whole record. */
static bool take_record(struct lp_bytes *rest, struct lp_bytes *payload,
                        enum lp_tile_format *format)
{
    struct lp_tile_prefix prefix;
    if (rest->size < sizeof prefix)
        return false;
    memcpy(&prefix, rest->data, sizeof prefix);
    if ((prefix.format & ~(uint64_t)LP_TILE_COMPRESSED) >= LP_TILE_FORMATS ||
        prefix.payload_bytes > rest->size ||
        lp_tile_record_bytes(prefix.payload_bytes) > rest->size)
        return false;
    *payload = (struct lp_bytes){lp_bytes_after(*rest, sizeof prefix).data, prefix.payload_bytes};
    *format = (enum lp_tile_format)prefix.format;
    *rest = lp_bytes_after(*rest, lp_tile_record_bytes(prefix.payload_bytes));
    return true;
}

static bool has_records(struct lp_bytes rest, size_t count)
{
    struct lp_bytes payload;
    enum lp_tile_format format;
    while (count > 0 && take_record(&rest, &payload, &format))
        count--;
    return count == 0 && rest.size == 0;
}

static int sender_of(const struct lp_reduction *reduction)
{
    const struct lp_work *work = &reduction->work;
    if (work->step->source_count == 0)
        return LP_NO_RANK;
    return lp_step_source(work->schedule, work->step, reduction->piece.source);
}

static lpcoll_result refuse_count(const struct lp_reduction *reduction)
{
    const struct lp_work *work = &reduction->work;
    int peer = sender_of(reduction);
    if (!work->call->uneven)
        return lp_refuse_frame(peer);
    return lp_fail(LPCOLL_ERROR_MISMATCH, peer,
                   "ranks disagree on the count in call %" PRIu64 ", an alltoall: rank %d sends "
                   "%" PRIu64 " values to rank %d, which expects %" PRIu64,
                   work->call->signature.call, peer, reduction->received.shard_values,
                   work->schedule->rank, reduction->produced.shard_values);
}

/* From the end of what is unread. False if there is no room for one that is said to be there. */
static bool take_sketch(struct lp_reduction *reduction)
{
    struct lp_bytes *unread = &reduction->unread;
    reduction->sketched.has_sources = reduction->received.has_sketch;
    if (!reduction->received.has_sketch)
        return true;
    if (reduction->sketched_task == SIZE_MAX || unread->size < sizeof(struct lp_sketch))
        return false;
    unread->size -= sizeof(struct lp_sketch);
    memcpy(&reduction->sketched.exact, (const char *)unread->data + unread->size,
           sizeof(struct lp_sketch));
    return true;
}

static lpcoll_result read_received(struct lp_reduction *reduction)
{
    struct lp_bytes message = reduction->piece.received;
    if (message.size < sizeof reduction->received)
        return lp_refuse_frame(sender_of(reduction));
    memcpy(&reduction->received, message.data, sizeof reduction->received);
    if (reduction->received.shard_values != reduction->produced.shard_values)
        return refuse_count(reduction);
    reduction->work.received_stream = reduction->received.stream;
    reduction->unread = lp_bytes_after(message, sizeof reduction->received);
    if (reduction->received.bytes != message.size || !take_sketch(reduction) ||
        !has_records(reduction->unread, reduction->task_count))
        return lp_refuse_frame(sender_of(reduction));
    return LPCOLL_SUCCESS;
}

/* ---- Writing a message ---- */

static struct lp_message empty_message(const struct lp_reducer *reducer, const struct lp_step *step)
{
    const struct lp_shard *shard = &reducer->layout->shards[step->shard];
    return (struct lp_message){.stream = lp_step_stream(step),
                               .bytes = sizeof(struct lp_message),
                               .shard_values = shard->end - shard->begin};
}

static char *payload_at(void *message, size_t record_offset)
{
    return (char *)message + record_offset + sizeof(struct lp_tile_prefix);
}

static void count_record(struct lp_message *header, size_t values, size_t payload_bytes)
{
    header->bytes += (uint32_t)lp_tile_record_bytes(payload_bytes);
    header->values += (uint32_t)values;
    header->payload_bytes += (uint32_t)payload_bytes;
}

/* For the payload that lies at the end of the message so far. */
static void append_record(void *message, struct lp_message *header, size_t values,
                          struct lp_tile_prefix prefix)
{
    size_t record = lp_tile_record_bytes(prefix.payload_bytes);
    memset(payload_at(message, header->bytes) + prefix.payload_bytes, 0,
           record - sizeof prefix - prefix.payload_bytes);
    memcpy((char *)message + header->bytes, &prefix, sizeof prefix);
    count_record(header, values, prefix.payload_bytes);
}

/* A relay passes on the very bytes that it got. */
static bool forwards(const struct lp_piece *piece)
{
    return piece->step->role == LP_RELAY && piece->produced;
}

void lp_reduction_forward(const struct lp_reduction *reduction)
{
    const struct lp_piece *piece = &reduction->piece;
    if (forwards(piece))
        memcpy(piece->produced, piece->received.data, piece->received.size);
}

/* ---- Measures ---- */

/* A shard's edge may cut a tile in two, so each shard moves the later ones on by one. */
static struct lp_measures *measures_of(const struct lp_reducer *reducer, int shard, uint64_t tile)
{
    return &reducer->measures[reducer->layout->shards[shard].first_tile + (uint64_t)shard + tile];
}

size_t lp_reducer_measure_count(const struct lp_reducer *reducer)
{
    const struct lp_call *call = reducer->layout->call;
    if (!call->measures || !call->lossy)
        return 0;
    const struct lp_segment *last = &call->segments[call->segment_count - 1];
    uint64_t tiles = last->first_tile + lp_divide_up(last->count, LP_TILE_VALUES);
    return tiles + (uint64_t)reducer->schedule->shard_count;
}

void lp_reducer_report_measures(const struct lp_reducer *reducer)
{
    const struct lp_layout *layout = reducer->layout;
    for (int shard = 0; reducer->measures && shard < reducer->schedule->shard_count; shard++) {
        for (uint64_t tile = 0; tile < layout->shards[shard].tiles; tile++) {
            size_t array = lp_layout_tile(layout, shard, 0, tile).segment->array;
            lp_measures_add(&layout->call->measures[array], *measures_of(reducer, shard, tile));
        }
    }
}

void lp_reduction_measure(const struct lp_reduction *reduction, size_t index,
                          const struct lp_task *task)
{
    const struct lp_reducer *reducer = reduction->reducer;
    const struct lp_work *work = &reduction->work;
    if (!reducer->measures || work->step->role == LP_RELAY ||
        !lp_is_measured(work->call, task->span.segment))
        return;
    uint64_t tile = reduction->piece.index * reducer->layout->tiles_per_piece + index;
    lp_measures_add(measures_of(reducer, work->step->shard, tile), lp_task_measures(work, task));
}

/* ---- Sketches ---- */

/* The first of the piece's longest lossy tiles. */
static size_t choose_sketched_task(const struct lp_reduction *reduction)
{
    const struct lp_piece *piece = &reduction->piece;
    if (!lp_is_sketched(reduction->work.call) || piece->step->role == LP_RELAY)
        return SIZE_MAX;
    size_t chosen = SIZE_MAX, most = 0;
    for (size_t i = 0; i < reduction->task_count && most < LP_TILE_VALUES; i++) {
        struct lp_span span =
            lp_layout_tile(reduction->reducer->layout, piece->step->shard, piece->index, i);
        if (span.count > most && !span.segment->codec.lossless) {
            chosen = i;
            most = span.count;
        }
    }
    return chosen;
}

/* Joins the earlier sources' sketches. Returns whether the step's is now complete. */
static bool gather_sketch(struct lp_reduction *reduction)
{
    struct lp_sketched_tile *own = &reduction->sketched,
                            *carried = &reduction->reducer->carried_sketch;
    if (reduction->sketched_task == SIZE_MAX || !own->has_run)
        return false;
    if (!reduction->work.first) {
        lp_sketch_join(&own->exact, &carried->exact);
        own->has_sources &= carried->has_sources;
    }
    if (!reduction->work.last)
        *carried = *own;
    return reduction->work.last && own->has_sources;
}

static void append_sketch(struct lp_reduction *reduction)
{
    struct lp_sketch *sketch = &reduction->sketched.exact;
    struct lp_message *header = &reduction->produced;
    sketch->squared_error += reduction->sketched.rounding_error;
    memcpy((char *)reduction->piece.produced + header->bytes, sketch, sizeof *sketch);
    header->bytes += sizeof *sketch;
    header->has_sketch = 1;
}

/* ---- A reduction ---- */

void lp_reduction_describe(struct lp_reduction *reduction, struct lp_reducer *reducer,
                           const struct lp_piece *piece)
{
    const struct lp_step *step = piece->step;
    reduction->work = (struct lp_work){.call = reducer->layout->call,
                                       .schedule = reducer->schedule,
                                       .step = step,
                                       .first = piece->source == 0,
                                       .last = piece->source + 1 >= step->source_count,
                                       .stream = lp_step_stream(step),
                                       .adder = reducer->adder};

    reduction->piece = *piece;
    reduction->task_count = lp_layout_tile_count(reducer->layout, step->shard, piece->index);
}

lpcoll_result lp_reduction_open(struct lp_reduction *reduction, struct lp_reducer *reducer,
                                const struct lp_piece *piece, char *sums)
{
    const struct lp_step *step = piece->step;
    lp_reduction_describe(reduction, reducer, piece);
    reduction->work.sums = sums;
    reduction->reducer = reducer;
    reduction->received = (struct lp_message){0};
    reduction->produced = empty_message(reducer, step);
    reduction->tasks_made = reduction->tasks_collected = 0;
    reduction->parts_scattered = 0;
    reduction->reserved = reduction->produced.bytes;
    reduction->inherited_error = 0;
    reduction->sketched_task = choose_sketched_task(reduction);
    if (reduction->sketched_task != SIZE_MAX)
        reduction->sketched = (struct lp_sketched_tile){.has_sources = true};
    if (step->source_count == 0)
        return LPCOLL_SUCCESS;
    LP_TRY(read_received(reduction));
    reduction->inherited_error = reducer->carried_error =
        reduction->received.squared_error + (reduction->work.first ? 0 : reducer->carried_error);
    if (forwards(piece) && piece->received.size > lp_layout_capacity(reducer->layout, step))
        return lp_refuse_frame(sender_of(reduction));
    return LPCOLL_SUCCESS;
}

static bool writes_message(const struct lp_reduction *reduction)
{
    const struct lp_work *work = &reduction->work;
    return reduction->piece.produced && work->last && work->step->role != LP_RELAY;
}

struct lp_task lp_reduction_next_task(struct lp_reduction *reduction)
{
    const struct lp_layout *layout = reduction->reducer->layout;
    const struct lp_piece *piece = &reduction->piece;
    size_t index = reduction->tasks_made++;
    struct lp_task task =
        lp_task_for(lp_layout_tile(layout, piece->step->shard, piece->index, index),
                    index * layout->tile_sum_bytes);
    task.sketched = index == reduction->sketched_task ? &reduction->sketched : NULL;
    if (piece->step->source_count > 0)
        take_record(&reduction->unread, &task.received, &task.received_format);
    if (piece->is_scattered &&
        lp_is_worth_a_part(span_bytes(task.span), reduction->parts_scattered)) {
        task.received.data = lp_task_output(&task);
        reduction->parts_scattered++;
    }
    if (writes_message(reduction)) {
        task.produced = payload_at(piece->produced, reduction->reserved);
        reduction->reserved += lp_tile_record_bytes(lp_task_bound(&reduction->work, &task));
    }
    return task;
}

lpcoll_result lp_reduction_collect(struct lp_reduction *reduction, const struct lp_task *task)
{
    if (task->malformed)
        return lp_refuse_frame(sender_of(reduction));
    struct lp_message *header = &reduction->produced;
    header->squared_error += task->squared_error;
    if (task->span.segment != reduction->work.call->rider)
        header->squared_norm += task->squared_norm;
    if (task->produced) {
        char *place = payload_at(reduction->piece.produced, header->bytes);
        if (place != task->produced)
            memmove(place, task->produced, task->produced_bytes);
        append_record(reduction->piece.produced, header, task->span.count,
                      (struct lp_tile_prefix){task->produced_bytes, task->produced_format});
    }
    if (++reduction->tasks_collected == reduction->tasks_made) /* the next needs no moving */
        reduction->reserved = header->bytes;
    return LPCOLL_SUCCESS;
}

static void count_result(const struct lp_reduction *reduction, const struct lp_message *message)
{
    struct lp_shard *shard = &reduction->reducer->layout->shards[reduction->piece.step->shard];
    shard->squared_error += message->squared_error;
    shard->squared_norm += message->squared_norm;
}

static double final_divisor(const struct lp_reduction *reduction, size_t task)
{
    if (reduction->task_count == 0)
        return 1;
    const struct lp_piece *piece = &reduction->piece;
    struct lp_span span =
        lp_layout_tile(reduction->reducer->layout, piece->step->shard, piece->index, task);
    return lp_final_divisor(reduction->work.call, span.segment);
}

static void write_header(struct lp_reduction *reduction, bool has_sketch)
{
    double inherited = reduction->inherited_error;
    bool is_result = reduction->work.step->role == LP_RESULT;
    double divisor = is_result && inherited != 0 ? final_divisor(reduction, 0) : 1;
    reduction->produced.squared_error += inherited / (divisor * divisor);
    if (has_sketch && is_result)
        lp_sketch_correct(&reduction->sketched, final_divisor(reduction, reduction->sketched_task),
                          &reduction->produced);
    else if (has_sketch && reduction->piece.produced)
        append_sketch(reduction);
    if (is_result)
        count_result(reduction, &reduction->produced);
    if (reduction->piece.produced)
        memcpy(reduction->piece.produced, &reduction->produced, sizeof reduction->produced);
}

void lp_reduction_publish(struct lp_reduction *reduction)
{
    if (reduction->piece.published)
        *reduction->piece.published = reduction->piece.produced;
    reduction->piece.published = NULL;
}

void lp_reduction_close(struct lp_reduction *reduction)
{
    bool has_sketch = gather_sketch(reduction);
    if (reduction->work.step->role == LP_RELAY)
        count_result(reduction, &reduction->received);
    else if (reduction->work.last)
        write_header(reduction, has_sketch);
    lp_reduction_publish(reduction);
}

lpcoll_result lp_reducer_run(struct lp_reducer *reducer, const struct lp_piece *piece,
                             struct lp_reducer_memory *memory)
{
    struct lp_reduction reduction;
    LP_TRY(lp_reduction_open(&reduction, reducer, piece, memory->sums));
    lp_reduction_forward(&reduction);
    for (size_t i = 0; i < reduction.task_count; i++) {
        struct lp_task task = lp_reduction_next_task(&reduction);
        lp_task_run(&reduction.work, &task, &memory->scratch);
        LP_TRY(lp_reduction_collect(&reduction, &task));
        lp_reduction_measure(&reduction, i, &task);
    }
    lp_reduction_close(&reduction);
    return LPCOLL_SUCCESS;
}

void lp_reducer_gather(const struct lp_reducer *reducer, const struct lp_piece *piece,
                       struct lp_iovec *iovec)
{
    const struct lp_step *step = piece->step;
    struct lp_message header = empty_message(reducer, step);
    size_t tiles = lp_layout_tile_count(reducer->layout, step->shard, piece->index);
    for (size_t i = 0; i < tiles; i++) {
        struct lp_span span = lp_layout_tile(reducer->layout, step->shard, piece->index, i);
        size_t value_bytes = span.segment->value_bytes;
        const char *values = lp_step_sends_input(reducer->layout->call, step)
                                 ? span.segment->input
                                 : span.segment->output;
        lp_iovec_add(iovec, payload_at(piece->produced, header.bytes),
                     values + span.offset * value_bytes, span.count * value_bytes);
        append_record(piece->produced, &header, span.count,
                      (struct lp_tile_prefix){span.count * value_bytes, LP_TILE_NATIVE});
    }
    memcpy(piece->produced, &header, sizeof header);
}

struct lp_message lp_reducer_plain_header(const struct lp_reducer *reducer,
                                          const struct lp_piece *piece)
{
    int shard = piece->step->shard;
    struct lp_message header = empty_message(reducer, piece->step);
    for (size_t i = 0; i < lp_layout_tile_count(reducer->layout, shard, piece->index); i++) {
        struct lp_span span = lp_layout_tile(reducer->layout, shard, piece->index, i);
        count_record(&header, span.count, span_bytes(span));
    }
    return header;
}

size_t lp_reducer_scatter(const struct lp_reducer *reducer, const struct lp_piece *piece,
                          size_t offset, struct lp_scatter *scatter)
{
    int shard = piece->step->shard;
    size_t tiles = lp_layout_tile_count(reducer->layout, shard, piece->index);
    size_t bytes = sizeof(struct lp_message);
    scatter->count = 0;
    scatter->ahead = 0;
    scatter->streams = false;
    for (size_t i = 0; i < tiles; i++) {
        struct lp_span span = lp_layout_tile(reducer->layout, shard, piece->index, i);
        struct lp_task task = lp_task_for(span, 0);
        if (lp_is_worth_a_part(span_bytes(span), scatter->count))
            scatter->at[scatter->count++] =
                (struct lp_scatter_part){offset + bytes + sizeof(struct lp_tile_prefix),
                                         span_bytes(span), lp_task_output(&task)};
        bytes += lp_tile_record_bytes(span_bytes(span));
    }
    return bytes;
}

double lp_relative_error(double squared_error, double squared_norm)
{
    if (!isfinite(squared_norm))
        return NAN;
    return squared_error == 0 ? 0 : sqrt(squared_error / squared_norm);
}

double lp_reducer_relative_error(const struct lp_reducer *reducer)
{
    double squared_error = 0;
    double squared_norm = 0;
    for (int i = 0; i < reducer->schedule->shard_count; i++) {
        squared_error += reducer->layout->shards[i].squared_error;
        squared_norm += reducer->layout->shards[i].squared_norm;
    }
    return lp_relative_error(squared_error, squared_norm);
}
