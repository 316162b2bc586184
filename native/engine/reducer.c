#include "engine/reducer.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "codec/arith.h"

/* One tile on its way through a step. */
struct task {
    struct lp_reducer *reducer;
    const struct lp_step *step;
    const struct lp_segment *segment;
    size_t sum_offset; /* among the sums of its piece */
    size_t count;
    uint64_t offset; /* within the segment */
    float *residual;
    bool rounds; /* the step applies a lossy codec to it */
    void *sum;   /* where its values accumulate */
};

/* A segment has an input, or an output, only if the schedule uses it. */
static const char *input_of(const struct task *task)
{
    return task->segment->input + task->offset * task->segment->value_bytes;
}

static char *output_of(const struct task *task)
{
    return task->segment->output + task->offset * task->segment->value_bytes;
}

static struct task task_for(struct lp_reducer *reducer, const struct lp_step *step, size_t index,
                            const struct lp_span *span)
{
    const struct lp_segment *segment = span->segment;
    struct task task = {
        .reducer = reducer,
        .step = step,
        .segment = segment,
        .sum_offset = index * reducer->layout->tile_sum_bytes,
        .count = span->count,
        .offset = span->offset,
        .residual = segment->residual ? segment->residual + span->offset : NULL,
        .rounds = !step->exact && !segment->codec.exact,
        .sum = reducer->workspace->values,
    };
    /* Summing in the output is safe in place too, because the input is the first operand. */
    if (step->role == LP_RESULT && !task.rounds && segment->wide == segment->value)
        task.sum = output_of(&task);
    else if (step->source_count > 1)
        task.sum = reducer->workspace->sums + task.sum_offset;
    return task;
}

static struct lp_tile codec_tile(const struct task *task, uint32_t stream)
{
    /* With a share of t at each of n roundings, the error is at most (1 + t)^n - 1 of the inputs'
     * norms, and this t keeps that below the tolerance. */
    double tolerance = task->segment->codec.tolerance;
    double share = tolerance / (1 + tolerance) / task->reducer->schedule->roundings;
    const struct lp_call *call = task->reducer->layout->call;
    uint64_t draw = call->draw ? call->draw : call->signature.call;
    return (struct lp_tile){
        .count = task->count,
        .wide = task->segment->wide,
        .key =
            lp_hash(lp_hash(lp_hash(lp_hash(0, draw), stream), task->segment->salt), task->offset),
        .shift = task->segment->shift,
        .tolerance = share,
        .scratch = task->reducer->workspace->codec,
    };
}

static void convert(const struct task *task, lpcoll_dtype from, const void *in, lpcoll_dtype to,
                    void *out)
{
    if (from != to)
        lp_convert(from, in, to, out, task->count);
    else if (in != out) /* NOLINTNEXTLINE(*NonNullParamChecker): a partial always has a payload */
        memcpy(out, in, task->count * lp_dtype_info(to)->size);
}

/* ---- Taking values in ---- */

/* Returns the rank's own contribution as wide values: the input itself, where that will do. */
static const void *load_input(const struct task *task)
{
    const struct lp_segment *segment = task->segment;
    const void *values = input_of(task);
    if (segment->value != segment->wide) {
        convert(task, segment->value, values, segment->wide, task->sum);
        values = task->sum;
    }
    if (task->residual) {
        lp_residual_take(segment->wide, values, task->residual, task->sum, task->count);
        values = task->sum;
    }
    if (segment->headroom != 1) {
        lp_divide(segment->wide, values, segment->headroom, task->sum, task->count);
        values = task->sum;
    }
    return values;
}

/* An exact payload holds wide values or, where that loses nothing, 16-bit ones. Returns them wide,
 * or NULL if the size is neither. */
static const void *widen_payload(const struct task *task, struct lp_bytes payload)
{
    const struct lp_segment *segment = task->segment;
    if (payload.size == task->count * segment->wide_bytes)
        return payload.data;
    if (payload.size != task->count * segment->value_bytes)
        return NULL;
    convert(task, segment->value, payload.data, segment->wide, task->reducer->workspace->term);
    return task->reducer->workspace->term;
}

static void combine(const struct task *task, const void *left, const void *right)
{
    const struct lp_segment *segment = task->segment;
    lpcoll_op op = task->reducer->layout->call->treatment.op;
    if (!left)
        convert(task, segment->wide, right, segment->wide, task->sum);
    else if (op == LPCOLL_PROD && segment->dtype != segment->value)
        lp_combine(segment->dtype, op, left, right, task->sum, task->count / 2);
    else
        lp_combine(segment->wide, op, left, right, task->sum, task->count);
}

/* task->sum = left op the payload; `left` may be NULL. False if the payload is malformed. */
static bool add_payload(const struct task *task, const struct lp_message *message,
                        struct lp_bytes payload, bool first, const void *left)
{
    const struct lp_codec *codec = &task->segment->codec;
    struct lp_adder *adder = codec->exact ? NULL : task->reducer->adder;
    struct lp_tile tile = codec_tile(task, message->stream);
    const void *term = task->reducer->workspace->term;
    if (codec->exact || message->exact)
        term = widen_payload(task, payload);
    else if (!adder)
        return lp_codec_decode(codec, &tile, payload.data, payload.size, left, task->sum);
    else if (!lp_codec_decode(codec, &tile, payload.data, payload.size, NULL,
                              task->reducer->workspace->term))
        term = NULL;

    if (term && adder)
        adder->add(adder, codec, &tile, task->sum_offset, first, left, term, task->sum);
    else if (term)
        combine(task, left, term);
    return term != NULL;
}

/* ---- Giving values out ---- */

/* A codec this coarse can double a value at each rounding, and so overflow a float16 that the true
 * sum fills only by half. Its results saturate, unless they are too large for that to explain. */
static const void *saturate_if_coarse(const struct task *task, const float *values)
{
    const float largest = 65504;
    const struct lp_codec *codec = &task->segment->codec;
    if (task->segment->value != LPCOLL_FLOAT16 || codec->exact ||
        8 * lp_codec_bound(codec, LPCOLL_FLOAT32, LP_TILE_VALUES) >= 5 * (size_t)LP_TILE_VALUES ||
        lp_max_finite(LPCOLL_FLOAT32, values, task->count) <= largest)
        return values;
    float *saturated = (float *)task->reducer->workspace->term;
    float explicable = largest / 2 * (float)(1 << LP_MIN(task->reducer->schedule->roundings, 30));
    for (size_t i = 0; i < task->count; i++) {
        bool overflows = fabsf(values[i]) > largest && fabsf(values[i]) <= explicable;
        saturated[i] = overflows ? copysignf(largest, values[i]) : values[i];
    }
    return saturated;
}

static void store_values(const struct task *task, const void *values)
{
    convert(task, task->segment->wide, saturate_if_coarse(task, values), task->segment->value,
            output_of(task));
}

static bool store_payload(const struct task *task, const struct lp_message *message,
                          struct lp_bytes payload)
{
    const struct lp_segment *segment = task->segment;
    if (segment->codec.exact || message->exact) {
        if (payload.size != task->count * segment->value_bytes)
            return false;
        memcpy(output_of(task), payload.data, payload.size);
        return true;
    }
    struct lp_tile tile = codec_tile(task, message->stream);
    void *wide = segment->wide == segment->value ? output_of(task) : task->reducer->workspace->term;
    if (!lp_codec_decode(&segment->codec, &tile, payload.data, payload.size, NULL, wide))
        return false;
    store_values(task, wide);
    return true;
}

static size_t round_values(const struct task *task, const void *values, struct lp_message *message,
                           void *payload)
{
    const struct lp_segment *segment = task->segment;
    const struct lp_call *call = task->reducer->layout->call;
    struct lp_tile tile = codec_tile(task, message->stream);
    size_t bytes =
        lp_codec_encode(&segment->codec, &tile, values, payload, &message->squared_error);

    /* Where several ranks make the same rounding, one of them remembers its error. */
    if (task->residual && task->step->author == task->reducer->schedule->rank) {
        bool averaged = call->treatment.op == LPCOLL_AVG && task->step->role == LP_RESULT;
        void *rounded = task->reducer->workspace->term;
        lp_codec_decode(&segment->codec, &tile, payload, bytes, NULL, rounded);
        lp_residual_keep(segment->wide, values, rounded,
                         averaged ? call->treatment.size : segment->headroom, task->residual,
                         task->count);
    }
    return bytes;
}

/* These two return the size of the payload. */
static size_t finish_partial(const struct task *task, const void *values,
                             struct lp_message *message, void *payload)
{
    const struct lp_segment *segment = task->segment;
    if (task->rounds)
        return round_values(task, values, message, payload);
    bool only_input = task->step->source_count == 0 && !task->residual;
    convert(task, segment->wide, values, only_input ? segment->value : segment->wide, payload);
    return task->count * (only_input ? segment->value_bytes : segment->wide_bytes);
}

static double final_divisor(const struct lp_call *call, const struct lp_segment *segment)
{
    return call->treatment.op == LPCOLL_AVG ? call->treatment.size / segment->headroom : 1;
}

static size_t finish_result(const struct task *task, const void *values, struct lp_message *message,
                            void *payload)
{
    const struct lp_segment *segment = task->segment;
    const struct lp_call *call = task->reducer->layout->call;
    double divisor = final_divisor(call, segment);
    /* Dividing by 1 makes NaNs canonical, which adding decoded values does not. */
    if (divisor != 1 || (!task->rounds && !segment->codec.exact)) {
        lp_divide(segment->wide, values, divisor, task->sum, task->count);
        values = task->sum;
    }
    if (call->lossy && lp_dtype_info(segment->wide)->is_float)
        message->squared_norm += lp_sum_squares(segment->wide, values, task->count);

    if (task->rounds) {
        size_t bytes = round_values(task, values, message, payload);
        store_payload(task, message, (struct lp_bytes){payload, bytes});
        return bytes;
    }
    size_t bytes = task->count * segment->value_bytes;
    store_values(task, values);
    if (payload)
        memcpy(payload, output_of(task), bytes);
    return bytes;
}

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
    if (!writer->start)
        return;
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

static bool relay(struct lp_reducer *reducer, const struct lp_step *step, uint64_t piece,
                  const struct lp_message *heard, struct lp_bytes rest)
{
    struct lp_span span;
    for (size_t i = 0; lp_layout_tile(reducer->layout, step->shard, piece, i, &span); i++) {
        struct task task = task_for(reducer, step, i, &span);
        struct lp_bytes payload;
        if (!take_payload(&rest, &payload) || !store_payload(&task, heard, payload))
            return false;
    }
    count_result(reducer, heard);
    return rest.size == 0;
}

static bool reduce(struct lp_reducer *reducer, const struct lp_step *step, uint64_t piece,
                   int source, const struct lp_message *heard, struct lp_bytes rest,
                   struct writer *made)
{
    double inherited_error = heard->squared_error + (source > 0 ? reducer->carried_error : 0);
    bool last = source + 1 >= step->source_count;
    bool has_left = source > 0 || step->adds_input;
    double divisor = 1;

    struct lp_span span;
    for (size_t i = 0; lp_layout_tile(reducer->layout, step->shard, piece, i, &span); i++) {
        struct task task = task_for(reducer, step, i, &span);
        const void *values = task.sum;
        if (source == 0 && step->adds_input)
            values = load_input(&task);
        if (step->source_count > 0) {
            struct lp_bytes payload;
            if (!take_payload(&rest, &payload) ||
                !add_payload(&task, heard, payload, source == 0, has_left ? values : NULL))
                return false;
            values = task.sum;
        }
        if (last) {
            bool final = step->role == LP_RESULT;
            size_t bytes = (final ? finish_result : finish_partial)(&task, values, &made->header,
                                                                    next_payload(made));
            close_payload(made, task.count, bytes);
            divisor = final ? final_divisor(reducer->layout->call, task.segment) : 1;
        }
    }

    if (!last)
        reducer->carried_error = inherited_error;
    made->header.squared_error += inherited_error / (divisor * divisor);
    if (last && step->role == LP_RESULT)
        count_result(reducer, &made->header);
    return rest.size == 0;
}

static struct writer begin_message(const struct lp_reducer *reducer, const struct lp_step *step,
                                   void *made)
{
    const struct lp_shard *shard = &reducer->layout->shards[step->shard];
    struct lp_message header = {
        .stream = (uint32_t)step->stage * LPCOLL_MAX_RANKS + (uint32_t)step->author,
        .exact = step->exact,
        .shard_values = shard->end - shard->begin,
    };
    return (struct writer){made, sizeof header, header};
}

static lpcoll_result refuse_message(const struct lp_reducer *reducer, int peer,
                                    const struct lp_message *heard, uint64_t expected_values)
{
    const struct lp_call *call = reducer->layout->call;
    if (!call->uneven || heard->shard_values == expected_values)
        return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent a malformed frame", peer);
    return lp_fail(LPCOLL_ERROR_MISMATCH, peer,
                   "ranks disagree on the count in call %" PRIu64 ", an alltoall: rank %d sends "
                   "%" PRIu64 " values to rank %d, which expects %" PRIu64,
                   call->signature.call, peer, heard->shard_values, reducer->schedule->rank,
                   expected_values);
}

lpcoll_result lp_reducer_run(struct lp_reducer *reducer, const struct lp_step *step, uint64_t piece,
                             int source, struct lp_bytes message, void *made, size_t *made_bytes)
{
    struct writer writer = begin_message(reducer, step, made);
    struct lp_message heard = {.shard_values = writer.header.shard_values};
    struct lp_bytes tiles = message;
    bool valid = (step->source_count == 0 || take_bytes(&tiles, &heard, sizeof heard)) &&
                 heard.shard_values == writer.header.shard_values;
    if (valid && step->role == LP_RELAY) {
        valid = (!made || message.size <= lp_layout_capacity(reducer->layout, step)) &&
                relay(reducer, step, piece, &heard, tiles);
        if (valid && made && message.data)
            memcpy(made, message.data, message.size);
        *made_bytes = message.size;
    } else if (valid) {
        valid = reduce(reducer, step, piece, source, &heard, tiles, &writer);
        *made_bytes = close_message(&writer);
    }
    return valid ? LPCOLL_SUCCESS
                 : refuse_message(reducer, lp_step_source(reducer->schedule, step, source), &heard,
                                  writer.header.shard_values);
}

size_t lp_reducer_reload(const struct lp_reducer *reducer, const struct lp_step *step,
                         uint64_t piece, void *made)
{
    struct writer writer = begin_message(reducer, step, made);
    struct lp_span span;
    for (size_t i = 0; lp_layout_tile(reducer->layout, step->shard, piece, i, &span); i++) {
        size_t value_bytes = span.segment->value_bytes;
        memcpy(next_payload(&writer), span.segment->output + span.offset * value_bytes,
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
