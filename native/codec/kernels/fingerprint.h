/* The hash of one chunk, for codec/fingerprint.h. */
#ifndef LP_CODEC_KERNELS_FINGERPRINT_H
#define LP_CODEC_KERNELS_FINGERPRINT_H

#include "codec/kernels/lanes.h"

enum { HASH_LANES = 32, HASH_VECTORS = HASH_LANES / LANES, HASH_ROW = 4 * HASH_LANES };

/* Each step can be undone, so no change of one word is lost. The sums keep a trace of a change
 * that a later one cancels. */
LP_INLINE void hash_row(const uint8_t *row, vuint *states, vuint *sums)
{
    UNROLLED for (size_t i = 0; i < HASH_VECTORS; i++)
    {
        vuint words;
        memcpy(&words, row + i * sizeof words, sizeof words);
        vuint product = (states[i] + words) * 0x9e3779b1U;
        states[i] = product ^ product >> 15;
        sums[i] += states[i];
    }
}

static uint64_t fingerprint(const uint8_t *chunk, size_t bytes, uint64_t number)
{
    vuint states[HASH_VECTORS], sums[HASH_VECTORS];
    for (size_t i = 0; i < HASH_VECTORS; i++) {
        states[i] = (vuint)all_ints((int32_t)bytes);
        sums[i] = (vuint)all_ints(0);
    }
    size_t at = 0;
    for (; at + HASH_ROW <= bytes; at += HASH_ROW) {
        prefetch_bytes(chunk, at + 4096);
        prefetch_bytes(chunk, at + 4096 + 64);
        hash_row(chunk + at, states, sums);
    }
    if (at < bytes) {
        uint8_t last[HASH_ROW] = {0};
        hash_row(memcpy(last, chunk + at, bytes - at), states, sums);
    }

    uint32_t low[HASH_LANES], high[HASH_LANES];
    memcpy(low, states, sizeof low);
    memcpy(high, sums, sizeof high);
    uint64_t key = lp_hash(0, number), sum = 0;
    for (uint64_t lane = 0; lane < HASH_LANES; lane++)
        sum += lp_hash(key * (2 * lane + 1), (uint64_t)high[lane] << 32 | low[lane]);
    return sum;
}

#endif
