#include "reduce/host_arrays.h"

#include <string.h>

lpcoll_result lp_host_scan(struct lp_executor *self, const void *values, size_t bytes,
                           lp_chunk_fn *consume, void *context)
{
    (void)self;
    consume(context, values, bytes);
    return LPCOLL_SUCCESS;
}

void lp_host_clear_residuals(const struct lp_call *call)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (segment->residual)
            memset(segment->residual, 0, segment->count * sizeof(float));
    }
}
