#include "reduce/reducer.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "cuda/executor.h"

/* Only a piece of many tiny arrays has more tiles than this. */
enum { MOST_TASKS = 32 };

/* ---- Messages ---- */

static bool take_bytes(struct lp_bytes *rest, void *out, size_t bytes)
{
    if (rest->size < bytes)
        return false;
    memcpy(out, rest->data, bytes);
    *rest = (struct lp_bytes){(const char *)rest->data + bytes, rest->size - bytes};
    return true;
}

static bool take_payload(struct lp_bytes *rest, struct lp_bytes *payload)
{
    struct lp_tile_prefix prefix;
    if (!take_bytes(rest, &prefix, sizeof prefix) || prefix.payload_bytes > rest->size)
        return false;
    size_t padded = lp_tile_record_bytes(prefix.payload_bytes) - sizeof prefix;
    if (padded > rest->size)
        return false;
    *payload = (struct lp_bytes){rest->data, prefix.payload_bytes};
    *rest = (struct lp_bytes){(const char *)rest->data + padded, rest->size - padded};
    return true;
}

struct writer {
    char *start; /* NULL if the message is not wanted */
    size_t size;
    struct lp_message header;
};

static void *next_payload(const struct writer *writer)
{
    return writer->start ? writer->start + writer->size + sizeof(struct lp_tile_prefix) : NULL;
}

static void close_payload(struct writer *writer, size_t values, size_t bytes)
{
    struct lp_tile_prefix prefix = {.payload_bytes = bytes};
    size_t record = lp_tile_record_bytes(bytes);
    memset((char *)next_payload(writer) + bytes, 0, record - sizeof prefix - bytes);
    memcpy(writer->start + writer->size, &prefix, sizeof prefix);
    writer->size += record;
    writer->header.values += (uint32_t)values;
    writer->header.payload_bytes += (uint32_t)bytes;
}

static size_t close_message(const struct writer *writer)
{
    if (writer->start)
        memcpy(writer->start, &writer->header, sizeof writer->header);
    return writer->size;
}

/* ---- Steps ---- */

static void count_result(struct lp_reducer *reducer, const struct lp_message *message)
{
    reducer->squared_error += message->squared_error;
    reducer->squared_norm += message->squared_norm;
}

/* Tasks that run at once each need room for their largest payload. Returns how many there are,
 * with the first that has no payload in `rest` marked as malformed. */
static size_t deal_tasks(const struct lp_reducer *reducer, const struct lp_work *work,
                         uint64_t piece, size_t first, struct lp_bytes *rest, char *made,
                         struct lp_task *tasks, size_t most)
{
    size_t count = 0;
    struct lp_span span;
    while (count < most &&
           lp_layout_tile(reducer->layout, work->step->shard, piece, first + count, &span)) {
        struct lp_task *task = &tasks[count];
        if (made && count > 0)
            made += lp_tile_record_bytes(lp_task_bound(work, task - 1));
        *task = lp_task_for(span, (first + count) * reducer->layout->tile_sum_bytes);
        task->produced = made;
        count++;
        task->malformed = work->step->source_count > 0 && !take_payload(rest, &task->received);
        if (task->malformed)
            break;
    }
    return count;
}

/* In the tiles' order, so that not even the error estimate depends on who ran them. */
static bool collect_tasks(const struct lp_task *tasks, size_t count, struct writer *made)
{
    for (const struct lp_task *task = tasks; task < tasks + count; task++) {
        if (task->malformed)
            return false;
        made->header.squared_error += task->squared_error;
        made->header.squared_norm += task->squared_norm;
        if (!task->produced)
            continue;
        if (task->produced != next_payload(made))
            memmove(next_payload(made), task->produced, task->produced_bytes);
        close_payload(made, task->span.count, task->produced_bytes);
    }
    return true;
}

static char *first_payload(const struct lp_work *work, const struct writer *made)
{
    return work->last && work->step->role != LP_RELAY ? next_payload(made) : NULL;
}

/* False if the source's message is malformed. */
static bool run_tasks(struct lp_reducer *reducer, const struct lp_work *work, uint64_t piece,
                      struct lp_bytes rest, struct writer *made)
{
    struct lp_task tasks[MOST_TASKS];
    for (size_t done = 0, count = 0;; done += count) {
        count = deal_tasks(reducer, work, piece, done, &rest, first_payload(work, made), tasks,
                           reducer->team ? MOST_TASKS : 1);
        if (count == 0)
            return rest.size == 0;
        if (tasks[count - 1].malformed)
            return false;
        if (count == 1)
            lp_task_run(work, tasks, &reducer->workspace->scratch);
        else
            lp_thread_pool_run(reducer->team, work, tasks, count, &reducer->workspace->scratch);
        if (!collect_tasks(tasks, count, made))
            return false;
    }
}

static lpcoll_result run_tasks_on_gpu(struct lp_reducer *reducer, const struct lp_work *work,
                                      uint64_t piece, int peer, struct lp_bytes rest,
                                      struct writer *made)
{
    struct lp_task *tasks = reducer->gpu->stream->tasks;
    size_t count = deal_tasks(reducer, work, piece, 0, &rest, first_payload(work, made), tasks,
                              LP_CUDA_MOST_TILES);
    if (rest.size > 0 || (count > 0 && tasks[count - 1].malformed))
        return lp_refuse_frame(peer);
    LP_TRY(lp_runner_run(reducer->gpu, work, piece, peer, tasks, count));
    return collect_tasks(tasks, count, made) ? LPCOLL_SUCCESS : lp_refuse_frame(peer);
}

static void pass_errors_on(struct lp_reducer *reducer, const struct lp_work *work, uint64_t piece,
                           struct lp_message *made)
{
    double inherited = work->received->squared_error + (work->first ? 0 : reducer->carried_error);
    if (!work->last) {
        reducer->carried_error = inherited;
    } else if (work->step->role == LP_PARTIAL) {
        made->squared_error += inherited;
    } else {
        struct lp_span span;
        bool has_tiles = lp_layout_tile(reducer->layout, work->step->shard, piece, 0, &span);
        double divisor = has_tiles ? lp_final_divisor(work->call, span.segment) : 1;
        made->squared_error += inherited / (divisor * divisor);
        count_result(reducer, made);
    }
}

static struct writer begin_message(const struct lp_reducer *reducer, const struct lp_step *step,
                                   void *made)
{
    const struct lp_shard *shard = &reducer->layout->shards[step->shard];
    struct lp_message header = {
        .stream = lp_step_stream(step),
        .exact = step->exact,
        .shard_values = shard->end - shard->begin,
    };
    return (struct writer){made, sizeof header, header};
}

static int sender_of(const struct lp_reducer *reducer, const struct lp_step *step, int source)
{
    return step->source_count > 0 ? lp_step_source(reducer->schedule, step, source) : LP_NO_RANK;
}

static lpcoll_result refuse_message(const struct lp_reducer *reducer, int peer,
                                    const struct lp_message *received, uint64_t expected_values)
{
    const struct lp_call *call = reducer->layout->call;
    if (!call->uneven || received->shard_values == expected_values)
        return lp_refuse_frame(peer);
    return lp_fail(LPCOLL_ERROR_MISMATCH, peer,
                   "ranks disagree on the count in call %" PRIu64 ", an alltoall: rank %d sends "
                   "%" PRIu64 " values to rank %d, which expects %" PRIu64,
                   call->signature.call, peer, received->shard_values, reducer->schedule->rank,
                   expected_values);
}

lpcoll_result lp_reducer_run(struct lp_reducer *reducer, const struct lp_step *step, uint64_t piece,
                             int source, struct lp_bytes message, void *made,
                             size_t *produced_bytes)
{
    struct writer writer = begin_message(reducer, step, made);
    struct lp_message received = {.shard_values = writer.header.shard_values};
    struct lp_work work = lp_work_for(reducer->layout->call, reducer->schedule, step, source);
    work.received = &received;
    work.sums = reducer->workspace->sums;
    work.adder = reducer->adder;
    struct lp_bytes tiles = message;
    bool forwards = step->role == LP_RELAY && made && message.data;
    if ((step->source_count > 0 && !take_bytes(&tiles, &received, sizeof received)) ||
        received.shard_values != writer.header.shard_values ||
        (forwards && message.size > lp_layout_capacity(reducer->layout, step)) ||
        (!reducer->gpu && !run_tasks(reducer, &work, piece, tiles, &writer)))
        return refuse_message(reducer, sender_of(reducer, step, source), &received,
                              writer.header.shard_values);
    if (reducer->gpu)
        LP_TRY(run_tasks_on_gpu(reducer, &work, piece, sender_of(reducer, step, source), tiles,
                                &writer));

    if (step->role == LP_RELAY) {
        count_result(reducer, &received);
        if (forwards)
            memcpy(made, message.data, message.size);
        *produced_bytes = message.size;
    } else {
        pass_errors_on(reducer, &work, piece, &writer.header);
        *produced_bytes = close_message(&writer);
    }
    return LPCOLL_SUCCESS;
}

size_t lp_reducer_quote(const struct lp_reducer *reducer, const struct lp_step *step,
                        uint64_t piece, void *made, struct lp_iovec *iovec)
{
    struct writer writer = begin_message(reducer, step, made);
    struct lp_span span;
    for (size_t i = 0; lp_layout_tile(reducer->layout, step->shard, piece, i, &span); i++) {
        size_t value_bytes = span.segment->value_bytes;
        const char *values = step->role == LP_PARTIAL ? span.segment->input : span.segment->output;
        lp_iovec_add(iovec, next_payload(&writer), values + span.offset * value_bytes,
                     span.count * value_bytes);
        close_payload(&writer, span.count, span.count * value_bytes);
    }
    return close_message(&writer);
}

double lp_relative_error(double squared_error, double squared_norm)
{
    if (!isfinite(squared_norm))
        return NAN;
    return squared_error == 0 ? 0 : sqrt(squared_error / squared_norm);
}
