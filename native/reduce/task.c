#include "reduce/task.h"

#include <string.h>

#include "base/error.h"
#include "codec/arith.h"
#include "codec/kernels/float_bits.h"

static const float largest_float16 = 65504;

/* A task in hand. */
struct tile {
    const struct lp_work *work;
    struct lp_task *task;
    struct lp_scratch *scratch;
    const struct lp_segment *segment;
    size_t count;
    float *residual;
    bool rounds; /* the step applies a lossy codec to it */
    void *sum;   /* where its values accumulate */
};

static bool rounds(const struct lp_work *work, const struct lp_segment *segment)
{
    return !work->step->exact && !segment->codec.exact;
}

static struct tile tile_for(const struct lp_work *work, struct lp_task *task,
                            struct lp_scratch *scratch)
{
    const struct lp_segment *segment = task->span.segment;
    struct tile tile = {
        .work = work,
        .task = task,
        .scratch = scratch,
        .segment = segment,
        .count = task->span.count,
        .residual = task->residual,
        .rounds = rounds(work, segment),
        .sum = scratch->values,
    };
    /* Summing in the output is safe in place too, because the input is the first operand. */
    if (work->step->role == LP_RESULT && !tile.rounds && segment->wide == segment->value)
        tile.sum = task->output;
    else if (work->step->source_count > 1)
        tile.sum = work->sums + task->sum_offset;
    return tile;
}

uint64_t lp_task_key(const struct lp_work *work, const struct lp_task *task, uint32_t stream)
{
    uint64_t nonce = work->call->nonce ? work->call->nonce : work->call->signature.call;
    return lp_hash(lp_hash(lp_hash(lp_hash(0, nonce), stream), task->span.segment->salt),
                   task->span.offset);
}

static struct lp_tile codec_tile(const struct tile *tile, uint32_t stream)
{
    /* With a share of t at each of n roundings, the error is at most (1 + t)^n - 1 of the inputs'
     * norms, and this t keeps that below the tolerance. */
    double tolerance = tile->segment->codec.tolerance;
    double share = tolerance / (1 + tolerance) / tile->work->schedule->roundings;
    return (struct lp_tile){
        .count = tile->count,
        .wide = tile->segment->wide,
        .key = lp_task_key(tile->work, tile->task, stream),
        .shift = tile->segment->shift,
        .tolerance = share,
        .scratch = tile->scratch->codec,
    };
}

static void convert(const struct tile *tile, lpcoll_dtype from, const void *in, lpcoll_dtype to,
                    void *out)
{
    if (from != to)
        lp_convert(from, in, to, out, tile->count);
    else if (in != out) /* NOLINTNEXTLINE(*NonNullParamChecker): a partial always has a payload */
        memcpy(out, in, tile->count * lp_dtype_info(to)->size);
}

/* ---- Taking values in ---- */

/* Returns the rank's own contribution as wide values: the input itself, where that will do. */
static const void *load_input(const struct tile *tile)
{
    const struct lp_segment *segment = tile->segment;
    const void *values = tile->task->input;
    if (segment->value != segment->wide) {
        convert(tile, segment->value, values, segment->wide, tile->sum);
        values = tile->sum;
    }
    if (tile->residual) {
        lp_residual_take(segment->wide, values, tile->residual, tile->sum, tile->count);
        values = tile->sum;
    }
    if (segment->headroom != 1) {
        lp_divide(segment->wide, values, segment->headroom, tile->sum, tile->count);
        values = tile->sum;
    }
    return values;
}

/* An exact payload holds wide values or, where that loses nothing, 16-bit ones. Returns them wide,
 * or NULL if the size is neither. */
static const void *widen_payload(const struct tile *tile, struct lp_bytes payload)
{
    const struct lp_segment *segment = tile->segment;
    if (payload.size == tile->count * segment->wide_bytes)
        return payload.data;
    if (payload.size != tile->count * segment->value_bytes)
        return NULL;
    convert(tile, segment->value, payload.data, segment->wide, tile->scratch->term);
    return tile->scratch->term;
}

static void combine(const struct tile *tile, const void *left, const void *right)
{
    const struct lp_segment *segment = tile->segment;
    lpcoll_op op = tile->work->call->spec.op;
    if (!left)
        convert(tile, segment->wide, right, segment->wide, tile->sum);
    else if (op == LPCOLL_PROD && segment->dtype != segment->value)
        lp_combine(segment->dtype, op, left, right, tile->sum, tile->count / 2);
    else
        lp_combine(segment->wide, op, left, right, tile->sum, tile->count);
}

/* tile->sum = left op the payload; `left` may be NULL. False if the payload is malformed. */
static bool add_payload(const struct tile *tile, const void *left)
{
    const struct lp_message *message = tile->work->received;
    struct lp_bytes payload = tile->task->received;
    const struct lp_codec *codec = &tile->segment->codec;
    struct lp_adder *adder = tile->work->adder;
    bool came_exact = codec->exact || message->exact;
    const void *term = came_exact ? widen_payload(tile, payload) : tile->scratch->term;
    if (!term)
        return false;
    if (codec->exact || (came_exact && !adder)) {
        combine(tile, left, term);
        return true;
    }

    struct lp_tile coding = codec_tile(tile, message->stream);
    if (!adder)
        return lp_codec_decode(codec, &coding, payload.data, payload.size, left, tile->sum);
    if (!came_exact &&
        !lp_codec_decode(codec, &coding, payload.data, payload.size, NULL, tile->scratch->term))
        return false;
    adder->add(adder, codec, &coding, tile->task->sum_offset, tile->work->first, left, term,
               tile->sum);
    return true;
}

/* ---- Giving values out ---- */

/* A codec this coarse can double a value at each rounding, and so overflow a float16 that the true
 * sum fills only by half. Its results saturate, unless they are too large for that to explain. */
float lp_saturation_limit(const struct lp_work *work, const struct lp_segment *segment)
{
    const struct lp_codec *codec = &segment->codec;
    if (segment->value != LPCOLL_FLOAT16 || codec->exact ||
        8 * lp_codec_bound(codec, LPCOLL_FLOAT32, LP_TILE_VALUES) >= 5 * (size_t)LP_TILE_VALUES)
        return 0;
    return largest_float16 / 2 * (float)(1 << LP_MIN(work->schedule->roundings, 30));
}

static const void *saturate_if_coarse(const struct tile *tile, const float *values)
{
    float limit = lp_saturation_limit(tile->work, tile->segment);
    if (limit == 0 || lp_max_finite(LPCOLL_FLOAT32, values, tile->count) <= largest_float16)
        return values;
    float *saturated = (float *)tile->scratch->term;
    for (size_t i = 0; i < tile->count; i++)
        saturated[i] = lp_saturate_float16(values[i], limit);
    return saturated;
}

static void store_values(const struct tile *tile, const void *values)
{
    convert(tile, tile->segment->wide, saturate_if_coarse(tile, values), tile->segment->value,
            tile->task->output);
}

static bool store_payload(const struct tile *tile, bool exact, uint32_t stream,
                          struct lp_bytes payload)
{
    const struct lp_segment *segment = tile->segment;
    if (segment->codec.exact || exact) {
        if (payload.size != tile->count * segment->value_bytes)
            return false;
        memcpy(tile->task->output, payload.data, payload.size);
        return true;
    }
    struct lp_tile coding = codec_tile(tile, stream);
    void *wide = segment->wide == segment->value ? tile->task->output : tile->scratch->term;
    if (!lp_codec_decode(&segment->codec, &coding, payload.data, payload.size, NULL, wide))
        return false;
    store_values(tile, wide);
    return true;
}

double lp_residual_factor(const struct lp_work *work, const struct lp_segment *segment)
{
    /* Where several ranks make the same rounding, one of them remembers its error. */
    if (!segment->residual || work->step->role == LP_RELAY || !rounds(work, segment) ||
        work->step->author != work->schedule->rank)
        return 0;
    const struct lp_reduce_spec *spec = &work->call->spec;
    bool averaged = spec->op == LPCOLL_AVG && work->step->role == LP_RESULT;
    return averaged ? spec->size : segment->headroom;
}

static size_t round_values(const struct tile *tile, const void *values)
{
    const struct lp_segment *segment = tile->segment;
    struct lp_tile coding = codec_tile(tile, tile->work->stream);
    void *payload = tile->task->produced;
    size_t bytes =
        lp_codec_encode(&segment->codec, &coding, values, payload, &tile->task->squared_error);

    double factor = lp_residual_factor(tile->work, segment);
    if (factor != 0) {
        void *rounded = tile->scratch->term;
        lp_codec_decode(&segment->codec, &coding, payload, bytes, NULL, rounded);
        lp_residual_keep(segment->wide, values, rounded, factor, tile->residual, tile->count);
    }
    return bytes;
}

/* These two return the size of the payload. */
static size_t finish_partial(const struct tile *tile, const void *values)
{
    const struct lp_segment *segment = tile->segment;
    if (tile->rounds)
        return round_values(tile, values);
    bool only_input = lp_sends_only_input(tile->work, segment);
    convert(tile, segment->wide, values, only_input ? segment->value : segment->wide,
            tile->task->produced);
    return tile->count * (only_input ? segment->value_bytes : segment->wide_bytes);
}

double lp_final_divisor(const struct lp_call *call, const struct lp_segment *segment)
{
    return call->spec.op == LPCOLL_AVG ? call->spec.size / segment->headroom : 1;
}

static size_t finish_result(const struct tile *tile, const void *values)
{
    const struct lp_segment *segment = tile->segment;
    const struct lp_call *call = tile->work->call;
    void *payload = tile->task->produced;
    double divisor = lp_final_divisor(call, segment);
    /* Dividing by 1 makes NaNs canonical, which adding decoded values does not. */
    if (divisor != 1 || (!tile->rounds && !segment->codec.exact)) {
        lp_divide(segment->wide, values, divisor, tile->sum, tile->count);
        values = tile->sum;
    }
    if (call->lossy && lp_dtype_info(segment->wide)->is_float)
        tile->task->squared_norm = lp_sum_squares(segment->wide, values, tile->count);

    if (tile->rounds) {
        size_t bytes = round_values(tile, values);
        store_payload(tile, false, tile->work->stream, (struct lp_bytes){payload, bytes});
        return bytes;
    }
    size_t bytes = tile->count * segment->value_bytes;
    store_values(tile, values);
    if (payload)
        memcpy(payload, tile->task->output, bytes);
    return bytes;
}

/* ---- The task ---- */

void lp_task_run(const struct lp_work *work, struct lp_task *task, struct lp_scratch *scratch)
{
    const struct lp_step *step = work->step;
    struct tile tile = tile_for(work, task, scratch);
    if (step->role == LP_RELAY) {
        task->malformed =
            !store_payload(&tile, work->received->exact, work->received->stream, task->received);
        return;
    }

    const void *values = work->first && step->adds_input ? load_input(&tile) : tile.sum;
    if (step->source_count > 0) {
        task->malformed = !add_payload(&tile, work->first && !step->adds_input ? NULL : values);
        values = tile.sum;
    }
    if (work->last && !task->malformed)
        task->produced_bytes =
            (step->role == LP_RESULT ? finish_result : finish_partial)(&tile, values);
}

size_t lp_task_bound(const struct lp_work *work, const struct lp_task *task)
{
    const struct lp_segment *segment = task->span.segment;
    return rounds(work, segment) ? lp_codec_bound(&segment->codec, segment->wide, task->span.count)
                                 : task->span.count * segment->wide_bytes;
}

lpcoll_result lp_refuse_frame(int peer)
{
    return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent a malformed frame", peer);
}
