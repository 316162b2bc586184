#include "reduce/prepass.h"

#include "base/error.h"
#include "codec/arith.h"
#include "cuda/device_op.h"

int32_t *lp_aps_exponents(const struct lp_call *call)
{
    int32_t *exponents = lp_allocate(call->signature.arrays, sizeof *exponents);
    for (size_t i = 0; exponents && i < call->signature.arrays; i++)
        exponents[i] = INT32_MIN;
    return exponents;
}

static size_t array_of(const struct lp_call *call, size_t segment)
{
    return call->sliced ? 0 : segment;
}

/* The search for an array's largest finite magnitude. */
struct search {
    lpcoll_dtype value, wide;
    void *scratch;
    double largest;
};

static void search_chunk(void *context, const void *chunk, size_t bytes)
{
    struct search *search = context;
    size_t value_bytes = lp_dtype_info(search->value)->size;
    for (size_t done = 0; done < bytes; done += LP_TILE_VALUES * value_bytes) {
        size_t count = LP_MIN((bytes - done) / value_bytes, LP_TILE_VALUES);
        const void *values = (const char *)chunk + done;
        if (search->value != search->wide) {
            lp_convert(search->value, values, search->wide, search->scratch, count);
            values = search->scratch;
        }
        double in_tile = lp_max_finite(search->wide, values, count);
        search->largest = LP_MAX(search->largest, in_tile);
    }
}

static lpcoll_result search_array(const struct lp_call *call, struct search *search,
                                  const void *values, uint64_t count)
{
    size_t bytes = count * lp_dtype_info(search->value)->size;
    if (call->device_op)
        return lp_stream_scan(call->device_op->stream, values, bytes, search_chunk, search);
    search_chunk(search, values, bytes);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_aps_propose(const struct lp_call *call, struct lp_reducer_memory *workspace,
                             int32_t *exponents)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (!segment->codec.aps || !segment->input)
            continue;
        struct search input = {segment->value, segment->wide, workspace->scratch.values, 0};
        struct search residual = {LPCOLL_FLOAT32, LPCOLL_FLOAT32, NULL, 0};
        LP_TRY(search_array(call, &input, segment->input, segment->count));
        if (segment->residual)
            LP_TRY(search_array(call, &residual, segment->residual, segment->count));
        double largest = input.largest + residual.largest;
        /* With headroom, neither a partial sum nor the mean exceeds the largest input. */
        bool grows = call->spec.reduces && segment->headroom == 1;
        int32_t exponent = lp_aps_exponent(largest, grows ? call->spec.size : 1);
        int32_t *agreed = &exponents[array_of(call, i)];
        *agreed = LP_MAX(*agreed, exponent);
    }
    return LPCOLL_SUCCESS;
}

void lp_aps_apply(struct lp_call *call, const int32_t *exponents)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        struct lp_segment *segment = &call->segments[i];
        if (segment->codec.aps)
            segment->shift = lp_aps_shift(&segment->codec, exponents[array_of(call, i)]);
    }
}
