#include "reduce/task.h"

#include <string.h>

#include "base/error.h"
#include "codec/arith.h"
#include "codec/family.h"
#include "codec/kernels/float_bits.h"
#include "reduce/step_codec.h"

static const float largest_float16 = 65504;

/* A task that is running. */
struct tile {
    const struct lp_work *work;
    struct lp_task *task;
    struct lp_scratch *scratch;
    const struct lp_segment *segment;
    size_t count;
    bool encodes;     /* the step rounds it with a codec */
    bool is_dense;    /* its values lie in the arrays in one stretch, and as wide ones */
    bool lends_input; /* it is dealt, and the codec reads the input where it lies */
    void *sum;        /* where its values accumulate */
};

static bool encodes(const struct lp_work *work, const struct lp_segment *segment)
{
    return !work->step->exact && !segment->codec.lossless;
}

static bool compresses(const struct lp_work *work, const struct lp_segment *segment)
{
    return !work->step->exact && lp_is_compressed(segment) && work->step->target_count > 0;
}

static bool takes_runs(const struct lp_task *task)
{
    const struct lp_segment *segment = task->span.segment;
    return lp_codec_takes_runs(&segment->codec, task->dealing, task->span.count, segment->value);
}

/* Only where the input is used as it stands, by nothing but one encoding or decoding. */
static bool lends_input(const struct lp_work *work, const struct lp_task *task)
{
    const struct lp_segment *segment = task->span.segment;
    if (!work->first || !work->step->adds_input || !takes_runs(task) || task->residual ||
        segment->headroom != 1)
        return false;
    if (work->step->source_count > 0)
        return task->received_format == LP_TILE_CODED && !work->adder;
    return work->step->role == LP_PARTIAL && encodes(work, segment) &&
           !lp_may_exceed_plain(segment);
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
        .encodes = encodes(work, segment),
        .is_dense = !task->dealing.runs && segment->wide == segment->value,
        .lends_input = lends_input(work, task),
        .sum = scratch->values,
    };
    /* Summing in the output is safe in place too: the input is the first operand, or an earlier
     * step has read it, which the pipeline's may_write_output() waits for. */
    if (work->step->role == LP_RESULT && !tile.encodes && tile.is_dense)
        tile.sum = lp_task_output(task);
    else if (work->step->source_count > 1)
        tile.sum = work->sums + task->sum_offset;
    return tile;
}

uint64_t lp_task_key(const struct lp_work *work, const struct lp_task *task, uint32_t stream)
{
    uint64_t nonce = work->call->nonce ? work->call->nonce : work->call->signature.call;
    /* Unless random rounding was asked for, equal calls give equal bits. */
    if (task->span.segment->codec.rounding == LP_NEAREST)
        nonce = 0;
    return lp_hash(lp_hash(lp_hash(lp_hash(0, nonce), stream), task->span.segment->salt),
                   task->span.offset);
}

static struct lp_tile codec_tile(const struct tile *tile, uint32_t stream)
{
    const struct lp_work *work = tile->work;
    const struct lp_segment *segment = tile->segment;
    bool stays_widened = work->call->spec.reduces && work->step->role == LP_PARTIAL &&
                         segment->value != segment->wide;
    return (struct lp_tile){
        .count = tile->count,
        .wide = tile->segment->wide,
        .key = lp_task_key(tile->work, tile->task, stream),
        .shift = tile->segment->shift,
        .tolerance = lp_step_tolerance(work, segment),
        .dtype = stays_widened ? segment->wide : segment->dtype,
        .scratch = tile->scratch->codec,
    };
}

static void point_at(const struct tile *tile, const void *array, bool is_lent,
                     struct lp_tile *coding)
{
    lp_tile_point_at(coding, tile->task->dealing, array, tile->segment->value_bytes, is_lent,
                     &tile->scratch->runs);
}

static void convert(const struct tile *tile, lpcoll_dtype from, const void *in, lpcoll_dtype to,
                    void *out)
{
    if (from != to)
        lp_convert(from, in, to, out, tile->count);
    else if (in != out) /* NOLINTNEXTLINE(*NonNullParamChecker): a partial always has a payload */
        memcpy(out, in, tile->count * lp_dtype_info(to)->size);
}

static size_t plain_bytes(const struct tile *tile, enum lp_tile_format format)
{
    const struct lp_segment *segment = tile->segment;
    return tile->count * (format == LP_TILE_WIDE ? segment->wide_bytes : segment->value_bytes);
}

/* `values` are the run's, and wide. */
static void sketch_run(const struct tile *tile, struct lp_dealt_values run, const void *values,
                       float *sums)
{
    if (tile->segment->wide == LPCOLL_FLOAT64) {
        lp_convert(LPCOLL_FLOAT64, values, LPCOLL_FLOAT32, tile->scratch->codec, run.count);
        values = tile->scratch->codec;
    }
    lp_sketch_add(values, run.count, lp_hash(tile->task->span.offset, run.in_tile), sums);
}

/* ---- Lossless codecs, which stand between `exact`'s arithmetic and the wire ---- */

static struct lp_tile lossless_tile(const struct tile *tile, enum lp_tile_format format)
{
    const struct lp_segment *segment = tile->segment;
    const struct lp_task *task = tile->task;
    bool is_widened = format == LP_TILE_WIDE && segment->wide != segment->value;
    return (struct lp_tile){
        .count = tile->count,
        .wide = is_widened ? segment->wide : segment->value,
        .dtype = is_widened ? segment->wide : segment->dtype,
        .scratch = tile->scratch->codec,
        .base = task->base ? task->base + task->dealing.first * segment->value_bytes : NULL,
    };
}

/* Makes the received payload a plain one, which lies in the output if it is only to be stored.
 * False if it is malformed. */
static bool decompress(const struct tile *tile)
{
    struct lp_task *task = tile->task;
    enum lp_tile_format format = task->received_format & ~LP_TILE_COMPRESSED;
    bool is_stored =
        format == LP_TILE_NATIVE && lp_step_only_stores(tile->work->call, tile->work->step);
    void *plain = is_stored ? lp_task_output(task) : tile->scratch->plain;
    struct lp_tile coding = lossless_tile(tile, format);
    if (!lp_is_compressed(tile->segment) ||
        !lp_codec_decode(&tile->segment->codec, &coding, task->received.data, task->received.size,
                         NULL, plain))
        return false;
    task->received_format = format;
    task->received = (struct lp_bytes){plain, plain_bytes(tile, format)};
    return true;
}

/* In place of the plain payload whose format and size the task has. False if that is no larger. */
static bool compress(const struct tile *tile, lpcoll_dtype type, const void *values)
{
    struct lp_task *task = tile->task;
    struct lp_tile coding = lossless_tile(tile, task->produced_format);
    if (type != coding.wide) {
        convert(tile, type, values, coding.wide, tile->scratch->plain);
        values = tile->scratch->plain;
    }
    size_t bytes =
        lp_codec_encode(&tile->segment->codec, &coding, values, task->produced, &(double){0});
    if (bytes >= task->produced_bytes)
        return false;
    task->produced_format |= LP_TILE_COMPRESSED;
    task->produced_bytes = bytes;
    return true;
}

/* ---- Taking values in ---- */

/* Returns the run as wide values, which are at `sum` unless the input's own will do. */
static const void *load_run(const struct tile *tile, struct lp_dealt_values run, void *sum)
{
    const struct lp_segment *segment = tile->segment;
    struct lp_task *task = tile->task;
    const void *values = task->input + run.in_array * segment->value_bytes;
    if (segment->value != segment->wide) {
        lp_convert(segment->value, values, segment->wide, sum, run.count);
        values = sum;
    }
    if (lp_is_measured(tile->work->call, segment))
        task->squared_input += lp_sum_squares(segment->wide, values, run.count);
    if (task->residual) {
        lp_residual_take(segment->wide, values, task->residual + run.in_array, sum, run.count);
        values = sum;
    }
    if (segment->headroom != 1) {
        lp_divide(segment->wide, values, segment->headroom, sum, run.count);
        values = sum;
    }
    if (task->sketched)
        sketch_run(tile, run, values, task->sketched->exact.sums);
    return values;
}

/* Returns the rank's own contribution as wide values: the input itself, where that will do. */
static const void *load_input(const struct tile *tile)
{
    const struct lp_segment *segment = tile->segment;
    struct lp_task *task = tile->task;
    task->squared_input = 0;
    if (!task->dealing.runs)
        return load_run(tile, lp_dealing_run(task->dealing, tile->count, 0), tile->sum);
    if (tile->lends_input && !task->sketched && !lp_is_measured(tile->work->call, segment))
        return task->input;
    for (size_t i = 0; i < lp_dealing_run_count(task->dealing, tile->count); i++) {
        struct lp_dealt_values run = lp_dealing_run(task->dealing, tile->count, i);
        void *sum = (char *)tile->sum + run.in_tile * segment->wide_bytes;
        const void *values = load_run(tile, run, sum);
        if (!tile->lends_input)
            lp_convert(segment->wide, values, segment->wide, sum, run.count);
    }
    return tile->lends_input ? task->input : tile->sum;
}

/* Returns the received plain values as wide ones, or NULL if there are too few or too many. */
static const void *widen_payload(const struct tile *tile)
{
    const struct lp_segment *segment = tile->segment;
    const struct lp_task *task = tile->task;
    if (task->received.size != plain_bytes(tile, task->received_format))
        return NULL;
    if (task->received_format == LP_TILE_WIDE || segment->value == segment->wide)
        return task->received.data;
    convert(tile, segment->value, task->received.data, segment->wide, tile->scratch->term);
    return tile->scratch->term;
}

/* out = addend + the decoded values. False if the payload is malformed. */
static bool decode(const struct tile *tile, struct lp_tile coding, struct lp_bytes payload,
                   const void *addend, void *out)
{
    struct lp_codec codec = tile->segment->codec;
    codec.rounding = lp_schedule_rounding(tile->work, &codec);
    return !codec.lossless &&
           lp_codec_decode(&codec, &coding, payload.data, payload.size, addend, out);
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
    const struct lp_work *work = tile->work;
    const struct lp_task *task = tile->task;
    const struct lp_codec *codec = &tile->segment->codec;
    struct lp_adder *adder = codec->lossless ? NULL : work->adder;
    bool coded = task->received_format == LP_TILE_CODED;
    if (coded && !adder) { /* in one pass */
        struct lp_tile coding = codec_tile(tile, work->received_stream);
        if (work->first && work->step->adds_input && !tile->is_dense)
            point_at(tile, task->input, tile->lends_input, &coding);
        return decode(tile, coding, task->received, left, tile->sum);
    }

    const void *term = coded ? tile->scratch->term : widen_payload(tile);
    if (coded && !decode(tile, codec_tile(tile, work->received_stream), task->received, NULL,
                         tile->scratch->term))
        return false;
    if (!term)
        return false;
    if (adder) {
        struct lp_tile coding = codec_tile(tile, work->received_stream);
        adder->add(adder, codec, &coding, task->sum_offset, work->first, left, term, tile->sum);
    } else {
        combine(tile, left, term);
    }
    return true;
}

/* ---- Giving values out ---- */

static bool is_coarse(const struct lp_call *call, enum lp_role role,
                      const struct lp_segment *segment)
{
    struct lp_codec codec = lp_role_codec(call, role, segment);
    return 8 * lp_codec_bound(&codec, LPCOLL_FLOAT32, LP_TILE_VALUES) < 5 * (size_t)LP_TILE_VALUES;
}

/* A codec this coarse can double a value at each rounding, and so overflow a float16 that the true
 * sum fills only by half. Its results saturate, unless they are too large for that to explain.
 * So do those that only the error which atol= allows may have taken beyond float16's range. */
float lp_saturation_limit(const struct lp_work *work, const struct lp_segment *segment)
{
    if (segment->value == LPCOLL_FLOAT16 && segment->codec.family->bounds_each_value)
        return largest_float16 + (float)LP_MIN(segment->codec.tolerance, 0x1p100);
    if (segment->value != LPCOLL_FLOAT16 || segment->codec.lossless ||
        !(is_coarse(work->call, LP_PARTIAL, segment) || is_coarse(work->call, LP_RESULT, segment)))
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
    lp_dealing_scatter(tile->task->dealing, tile->count, tile->segment->wide,
                       saturate_if_coarse(tile, values), tile->segment->value, tile->task->output);
}

static bool store_coded(const struct tile *tile, uint32_t stream, struct lp_bytes payload)
{
    struct lp_task *task = tile->task;
    struct lp_tile coding = codec_tile(tile, stream);
    if (tile->is_dense)
        return decode(tile, coding, payload, NULL, lp_task_output(task));
    point_at(tile, task->output, takes_runs(task), &coding);
    if (coding.runs)
        return decode(tile, coding, payload, NULL, task->output);
    void *wide = tile->scratch->term;
    if (!decode(tile, coding, payload, NULL, wide))
        return false;
    store_values(tile, wide);
    return true;
}

static bool store_received(const struct tile *tile)
{
    const struct lp_task *task = tile->task;
    if (task->received_format == LP_TILE_CODED)
        return store_coded(tile, tile->work->received_stream, task->received);
    if (task->received.size != plain_bytes(tile, LP_TILE_NATIVE))
        return false;
    lpcoll_dtype type = tile->segment->value;
    lp_dealing_scatter(task->dealing, tile->count, type, task->received.data, type, task->output);
    return true;
}

double lp_residual_factor(const struct lp_work *work, const struct lp_segment *segment)
{
    /* Where several ranks make the same rounding, one of them remembers its error. */
    if (!segment->residual || work->step->role == LP_RELAY || !encodes(work, segment) ||
        work->step->author != work->schedule->rank)
        return 0;
    const struct lp_reduce_spec *spec = &work->call->spec;
    bool averaged = spec->op == LPCOLL_AVG && work->step->role == LP_RESULT;
    return averaged ? spec->size : segment->headroom;
}

static void encode(const struct tile *tile, const void *values)
{
    struct lp_task *task = tile->task;
    struct lp_tile coding = codec_tile(tile, tile->work->stream);
    const struct lp_step *step = tile->work->step;
    if (tile->work->first && step->adds_input)
        point_at(tile, task->input, tile->lends_input && step->source_count == 0, &coding);
    task->produced_format = LP_TILE_CODED;
    struct lp_codec codec = lp_step_codec(tile->work, tile->segment);
    task->produced_bytes =
        lp_codec_encode(&codec, &coding, values, task->produced, &task->squared_error);
}

static void keep_residual(const struct tile *tile, const char *values)
{
    double factor = lp_residual_factor(tile->work, tile->segment);
    if (factor == 0)
        return;
    const struct lp_task *task = tile->task;
    struct lp_bytes payload = {task->produced, task->produced_bytes};
    char *rounded = tile->scratch->term;
    decode(tile, codec_tile(tile, tile->work->stream), payload, NULL, rounded);
    for (size_t i = 0; i < lp_dealing_run_count(task->dealing, tile->count); i++) {
        struct lp_dealt_values run = lp_dealing_run(task->dealing, tile->count, i);
        size_t at = run.in_tile * tile->segment->wide_bytes;
        lp_residual_keep(tile->segment->wide, values + at, rounded + at, factor,
                         task->residual + run.in_array, run.count);
    }
}

static void produce_plain(const struct tile *tile, lpcoll_dtype type, const void *values,
                          struct lp_dealing dealing)
{
    struct lp_task *task = tile->task;
    task->produced_format = lp_plain_format(tile->work, tile->segment);
    task->produced_bytes = plain_bytes(tile, task->produced_format);
    const char *first = (const char *)values + dealing.first * lp_dtype_info(type)->size;
    if (compresses(tile->work, tile->segment) && compress(tile, type, first))
        return;
    bool wide = task->produced_format == LP_TILE_WIDE;
    lp_dealing_gather(dealing, tile->count, type, values,
                      wide ? tile->segment->wide : tile->segment->value, task->produced);
}

bool lp_may_exceed_plain(const struct lp_segment *segment)
{
    return lp_codec_bound(&segment->codec, segment->wide, LP_TILE_VALUES) >
           LP_TILE_VALUES * segment->value_bytes + LP_TILE_ALLOWANCE;
}

/* The payload that was encoded is larger than `exact` would send. */
static bool exceeds_plain(const struct tile *tile)
{
    size_t plain = plain_bytes(tile, lp_plain_format(tile->work, tile->segment));
    return tile->task->produced_bytes > plain + LP_TILE_ALLOWANCE &&
           lp_may_exceed_plain(tile->segment);
}

static void finish_partial(const struct tile *tile, const void *values)
{
    if (tile->encodes) {
        encode(tile, values);
        if (!exceeds_plain(tile)) {
            keep_residual(tile, values);
            return;
        }
        tile->task->squared_error = 0;
    }
    produce_plain(tile, tile->segment->wide, values, (struct lp_dealing){0});
}

static void sketch_result(const struct tile *tile, const char *values)
{
    const struct lp_task *task = tile->task;
    if (tile->is_dense) {
        values = lp_task_output(task);
    } else if (tile->encodes) {
        struct lp_bytes payload = {task->produced, task->produced_bytes};
        decode(tile, codec_tile(tile, tile->work->stream), payload, NULL, tile->scratch->term);
        values = tile->scratch->term;
    }
    for (size_t i = 0; i < lp_dealing_run_count(task->dealing, tile->count); i++) {
        struct lp_dealt_values run = lp_dealing_run(task->dealing, tile->count, i);
        sketch_run(tile, run, values + run.in_tile * tile->segment->wide_bytes,
                   task->sketched->result);
    }
    task->sketched->squared_norm = task->squared_norm;
}

static void finish_result(const struct tile *tile, const void *values)
{
    const struct lp_segment *segment = tile->segment;
    const struct lp_call *call = tile->work->call;
    double divisor = lp_final_divisor(call, segment);
    /* Dividing by 1 makes NaNs canonical, which adding decoded values does not. */
    if (divisor != 1 || (!tile->encodes && !segment->codec.lossless)) {
        lp_divide(segment->wide, values, divisor, tile->sum, tile->count);
        values = tile->sum;
    }
    if (call->lossy && lp_dtype_info(segment->wide)->is_float)
        tile->task->squared_norm = lp_sum_squares(segment->wide, values, tile->count);

    struct lp_task *task = tile->task;
    if (tile->encodes) {
        encode(tile, values);
        keep_residual(tile, values);
        store_coded(tile, tile->work->stream,
                    (struct lp_bytes){task->produced, task->produced_bytes});
    } else {
        store_values(tile, values);
    }
    if (task->sketched)
        sketch_result(tile, values);
    /* The stored values are what others would make of the payload. */
    if (task->produced && (!tile->encodes || exceeds_plain(tile)))
        produce_plain(tile, segment->value, task->output, task->dealing);
}

/* The base may be the output, so the difference comes first. */
static void finish_difference(const struct tile *tile, const void *values)
{
    produce_plain(tile, tile->segment->value, values, (struct lp_dealing){0});
    store_values(tile, values);
}

/* ---- The task ---- */

/* As engine/moves.h would send it, without widening it first. */
static bool compresses_input(const struct tile *tile)
{
    return lp_step_is_leaf(tile->work->step) && lp_is_compressed(tile->segment) &&
           !tile->task->residual && tile->segment->headroom == 1;
}

void lp_task_run(const struct lp_work *work, struct lp_task *task, struct lp_scratch *scratch)
{
    const struct lp_step *step = work->step;
    struct tile tile = tile_for(work, task, scratch);
    task->malformed = task->received_format & LP_TILE_COMPRESSED && !decompress(&tile);
    if (task->malformed)
        return;
    if (step->role == LP_RELAY) {
        task->malformed = !store_received(&tile);
        return;
    }
    if (compresses_input(&tile)) {
        produce_plain(&tile, tile.segment->value, task->input, task->dealing);
        return;
    }

    const void *values = work->first && step->adds_input ? load_input(&tile) : tile.sum;
    if (step->source_count > 0) {
        task->malformed = !add_payload(&tile, work->first && !step->adds_input ? NULL : values);
        values = tile.sum;
    }
    if (task->base)
        finish_difference(&tile, values);
    else if (work->last && !task->malformed)
        (step->role == LP_RESULT ? finish_result : finish_partial)(&tile, values);
    if (task->sketched) {
        task->sketched->rounding_error = task->squared_error;
        task->sketched->has_run = true;
    }
}

size_t lp_task_bound(const struct lp_work *work, const struct lp_task *task)
{
    const struct lp_segment *segment = task->span.segment;
    if (compresses(work, segment))
        return lp_codec_bound(&segment->codec, segment->wide, task->span.count);
    if (!encodes(work, segment))
        return task->span.count * segment->wide_bytes;
    struct lp_codec codec = lp_role_codec(work->call, work->step->role, segment);
    return lp_codec_bound(&codec, segment->wide, task->span.count);
}

struct lp_measures lp_task_measures(const struct lp_work *work, const struct lp_task *task)
{
    struct lp_measures measures = {.input = task->squared_input};
    /* Where several ranks make the same rounding, one of them counts it. */
    if (work->step->author != work->schedule->rank)
        return measures;
    if (work->step->role == LP_RESULT) {
        measures.result_error = task->squared_error;
        measures.result = task->squared_norm;
    } else {
        double divisor = lp_final_divisor(work->call, task->span.segment);
        measures.partial_error = task->squared_error / (divisor * divisor);
    }
    return measures;
}

lpcoll_result lp_refuse_frame(int peer)
{
    return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent a malformed frame", peer);
}
