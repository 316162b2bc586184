/* What the families of codecs have in common. Each has three stages, which work on the tile and on
 * a payload in shared memory:
 *
 *   bool fetch(void)              reads the job's `received`; false if that is malformed
 *   void decode(key, landing)
 *   struct encoded encode(void)   also writes the job's `produced` */
#ifndef LP_CUDA_KERNELS_PAYLOAD_H
#define LP_CUDA_KERNELS_PAYLOAD_H

#include "cuda/kernels/tile.h"

struct encoded {
    double squared_error; /* only in the first warp */
    uint32_t bytes;
};

LP_INLINE const struct lp_job_codec *job_codec(void)
{
    return &block_memory()->codec;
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

/* The key of the random numbers for a run that starts at position `start`. */
LP_INLINE uint64_t run_noise(uint64_t key, uint32_t start)
{
    return key_from(lp_pass_noise(job_codec()->seed, key, 0), start);
}

#endif
