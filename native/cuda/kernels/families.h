/* The stages of payload.h, for the family of the job's codec. */
#ifndef LP_CUDA_KERNELS_FAMILIES_H
#define LP_CUDA_KERNELS_FAMILIES_H

#include "cuda/kernels/adaptive.h"
#include "cuda/kernels/nvfp4.h"
#include "cuda/kernels/packed.h"

LP_INLINE bool fetch_payload(uint64_t payload, uint32_t bytes)
{
    switch (job_codec()->family) {
    case LP_GPU_INTEGER:
        return integer_fetch(payload, bytes);
    case LP_GPU_MINIFLOAT:
        return minifloat_fetch(payload, bytes);
    case LP_GPU_NVFP4:
        return nvfp4_fetch(payload, bytes);
    case LP_GPU_ADAPTIVE:
        return adaptive_fetch(payload, bytes);
    default:
        return false; /* under `exact`, no tile is coded */
    }
}

LP_INLINE void decode_payload(uint64_t key, enum landing landing)
{
    if (job_codec()->family == LP_GPU_INTEGER)
        integer_decode(key, landing);
    else if (job_codec()->family == LP_GPU_MINIFLOAT)
        minifloat_decode(key, landing);
    else if (job_codec()->family == LP_GPU_NVFP4)
        nvfp4_decode(key, landing);
    else
        adaptive_decode(key, landing);
}

LP_INLINE void encode_payload(void)
{
    if (job_codec()->family == LP_GPU_INTEGER)
        integer_choose_remedy();
    else if (job_codec()->family == LP_GPU_MINIFLOAT)
        minifloat_choose_rounding();
    else if (job_codec()->family == LP_GPU_NVFP4)
        nvfp4_choose_rounding();

    if (job_codec()->family == LP_GPU_INTEGER)
        integer_encode();
    else if (job_codec()->family == LP_GPU_MINIFLOAT)
        minifloat_encode();
    else if (job_codec()->family == LP_GPU_NVFP4)
        nvfp4_encode();
    else
        adaptive_encode();
}

/* Which of the payload's two parts comes first. */
LP_INLINE bool starts_with_codes(void)
{
    return job_codec()->family != LP_GPU_ADAPTIVE;
}

#endif
