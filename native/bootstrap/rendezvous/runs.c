#include "bootstrap/rendezvous/runs.h"

#include <string.h>

enum { LONGEST_RUN = UINT8_MAX, COUNT_BYTES = 2 };

size_t lp_runs_bound(size_t bytes)
{
    return bytes + COUNT_BYTES * (bytes / LONGEST_RUN + 1);
}

/* Fewer zeros would not pay for the counts of a new run. */
static bool starts_run(const uint8_t *at, const uint8_t *end)
{
    return end - at >= COUNT_BYTES && at[0] == 0 && at[1] == 0;
}

size_t lp_runs_pack(struct lp_bytes plain, void *packed)
{
    const uint8_t *in = plain.data;
    const uint8_t *end = in + plain.size;
    uint8_t *out = packed;
    while (in < end) {
        uint8_t *counts = out;
        out += COUNT_BYTES;
        for (counts[0] = 0; counts[0] < LONGEST_RUN && in < end && *in == 0; counts[0]++)
            in++;
        for (counts[1] = 0; counts[1] < LONGEST_RUN && in < end && !starts_run(in, end);
             counts[1]++)
            *out++ = *in++;
    }
    return (size_t)(out - (uint8_t *)packed);
}

bool lp_runs_unpack(struct lp_bytes packed, void *plain, size_t bytes)
{
    uint8_t *out = plain;
    while (packed.size >= COUNT_BYTES) {
        const uint8_t *run = packed.data;
        size_t zeros = run[0];
        size_t others = run[1];
        if (COUNT_BYTES + others > packed.size || zeros + others > bytes)
            return false;
        memset(out, 0, zeros);
        memcpy(out + zeros, run + COUNT_BYTES, others);
        out += zeros + others;
        bytes -= zeros + others;
        packed = lp_bytes_after(packed, COUNT_BYTES + others);
    }
    return packed.size == 0 && bytes == 0;
}
