#include "reduce/prepass.h"

#include "base/error.h"
#include "codec/arith.h"

struct measurement {
    const struct lp_prepass *prepass;
    lpcoll_dtype value, wide;
    struct lp_scratch *scratch;
    double result;
};

static double join(lpcoll_op op, double left, double right)
{
    return op == LPCOLL_MAX ? LP_MAX(left, right) : left + right;
}

static void measure_chunk(void *context, const void *chunk, size_t bytes)
{
    struct measurement *measurement = context;
    const struct lp_prepass *prepass = measurement->prepass;
    size_t value_bytes = lp_dtype_info(measurement->value)->size;
    for (size_t done = 0; done < bytes; done += LP_TILE_VALUES * value_bytes) {
        size_t count = LP_MIN((bytes - done) / value_bytes, LP_TILE_VALUES);
        const void *values = (const char *)chunk + done;
        if (measurement->value != measurement->wide) {
            void *wide = measurement->scratch->values;
            lp_convert(measurement->value, values, measurement->wide, wide, count);
            values = wide;
        }
        double of_tile = prepass->measure(measurement->wide, values, count);
        measurement->result = join(prepass->op, measurement->result, of_tile);
    }
}

static bool takes_part(const struct lp_segment *segment, lpcoll_op op)
{
    return segment->codec.prepass && segment->codec.prepass->op == op;
}

lpcoll_result lp_prepass_measure(const struct lp_call *call, lpcoll_op op,
                                 struct lp_executor *executor, struct lp_scratch *scratch,
                                 double *measures)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (!takes_part(segment, op) || !segment->input)
            continue;
        const struct lp_prepass *prepass = segment->codec.prepass;
        struct measurement input = {prepass, segment->value, segment->wide, scratch, 0};
        struct measurement residual = {prepass, LPCOLL_FLOAT32, LPCOLL_FLOAT32, scratch, 0};
        LP_TRY(executor->ops->scan(executor, segment->input, segment->count * segment->value_bytes,
                                   measure_chunk, &input));
        if (segment->residual)
            LP_TRY(executor->ops->scan(executor, segment->residual, segment->count * sizeof(float),
                                       measure_chunk, &residual));
        double *measure = &measures[segment->array];
        *measure = join(op, *measure, input.result + residual.result);
    }
    return LPCOLL_SUCCESS;
}

void lp_prepass_apply(struct lp_call *call, lpcoll_op op, const double *measures)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        struct lp_segment *segment = &call->segments[i];
        if (!takes_part(segment, op))
            continue;
        /* With headroom, neither a partial sum nor the mean exceeds the largest input. */
        bool grows = call->spec.reduces && segment->headroom == 1;
        segment->shift = segment->codec.prepass->decide(&segment->codec, measures[segment->array],
                                                        grows ? call->spec.size : 1);
    }
}
