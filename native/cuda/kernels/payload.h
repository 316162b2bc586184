/* What the families of codecs have in common. Each has three stages, which work on the tile and on
 * a payload in shared memory:
 *
 *   bool fetch(payload, bytes)    reads one from global memory; false if it is malformed
 *   void decode(key, landing)
 *   void encode(void)             leaves the tile as it is; calls set_payload_bytes(), and ends
 *                                 with finish_encoding() */
#ifndef LP_CUDA_KERNELS_PAYLOAD_H
#define LP_CUDA_KERNELS_PAYLOAD_H

#include "cuda/kernels/tile.h"

LP_INLINE const struct lp_job_codec *job_codec(void)
{
    return &block_memory()->job.codec;
}

LP_INLINE enum lp_rounding job_rounding(void)
{
    return (enum lp_rounding)job_codec()->rounding;
}

LP_INLINE uint8_t *shared_codes(void)
{
    return shared_memory() + sizeof(struct lp_block_memory);
}

LP_INLINE uint8_t *after_codes(void)
{
    return shared_codes() + job_codec()->code_capacity;
}

LP_INLINE void set_payload_bytes(size_t code_bytes, size_t other_bytes)
{
    if (thread_index() == 0) {
        block_memory()->code_bytes = (uint32_t)code_bytes;
        block_memory()->other_bytes = (uint32_t)other_bytes;
    }
}

/* `squared_error` is this thread's share. It has a barrier. */
LP_INLINE void finish_encoding(double squared_error)
{
    squared_error = block_sum_doubles(squared_error);
    if (thread_index() == 0)
        block_memory()->rounding_error = squared_error;
}

/* The key of the random numbers for a run that starts at position `start`. */
LP_INLINE uint64_t run_noise(uint64_t key, uint32_t start)
{
    return key_from(lp_pass_noise(job_codec()->seed, key, 0), start);
}

#endif
