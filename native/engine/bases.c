#include "engine/bases.h"

#include "codec/fingerprint.h"

struct scan {
    size_t offset;
    uint64_t fingerprint;
};

static void add_chunk(void *context, const void *chunk, size_t bytes)
{
    struct scan *scan = context;
    scan->fingerprint += lp_fingerprint_part(chunk, bytes, scan->offset);
    scan->offset += bytes;
}

lpcoll_result lp_bases_claim(const struct lp_call *call, int rank, struct lp_executor *executor,
                             struct lp_base_claim *claims)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (!segment->base)
            continue;
        struct scan scan = {0};
        LP_TRY(executor->ops->scan(executor, segment->base, segment->count * segment->value_bytes,
                                   add_chunk, &scan));
        claims[i] = (struct lp_base_claim){scan.fingerprint, ~scan.fingerprint,
                                           rank == call->root ? scan.fingerprint : 0};
    }
    return LPCOLL_SUCCESS;
}

void lp_bases_settle(struct lp_call *call, const struct lp_base_claim *own,
                     const struct lp_base_claim *agreed, struct lp_engine_log *log)
{
    size_t wrong = 0;
    for (size_t i = 0; i < call->segment_count; i++) {
        if (agreed[i].fingerprint != ~agreed[i].complement)
            call->segments[i].base = NULL;
        wrong += own[i].fingerprint != agreed[i].roots;
    }
    if (wrong > 0)
        lp_log_wrong_base(log, &call->signature, wrong);
}
