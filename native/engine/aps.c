#include "engine/aps.h"

#include "base/error.h"
#include "codec/arith.h"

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

static double largest_input(const struct lp_segment *segment, void *scratch)
{
    if (segment->value == segment->wide)
        return lp_max_finite(segment->wide, segment->input, segment->count);
    double largest = 0;
    for (uint64_t done = 0; done < segment->count; done += LP_TILE_VALUES) {
        size_t count = LP_MIN(segment->count - done, LP_TILE_VALUES);
        lp_convert(segment->value, segment->input + done * segment->value_bytes, segment->wide,
                   scratch, count);
        double in_tile = lp_max_finite(segment->wide, scratch, count);
        largest = LP_MAX(largest, in_tile);
    }
    return largest;
}

void lp_aps_propose(const struct lp_call *call, struct lp_reducer_memory *workspace,
                    int32_t *exponents)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (!segment->codec.aps || !segment->input)
            continue;
        double largest = largest_input(segment, workspace->scratch.values);
        if (segment->residual)
            largest += lp_max_finite(LPCOLL_FLOAT32, segment->residual, segment->count);
        /* With headroom, neither a partial sum nor the mean exceeds the largest input. */
        bool grows = call->treatment.reduces && segment->headroom == 1;
        int32_t exponent = lp_aps_exponent(largest, grows ? call->treatment.size : 1);
        int32_t *agreed = &exponents[array_of(call, i)];
        *agreed = LP_MAX(*agreed, exponent);
    }
}

void lp_aps_apply(struct lp_call *call, const int32_t *exponents)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        struct lp_segment *segment = &call->segments[i];
        if (segment->codec.aps)
            segment->shift = lp_aps_shift(&segment->codec, exponents[array_of(call, i)]);
    }
}
