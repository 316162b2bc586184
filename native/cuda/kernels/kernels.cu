/* What entries.h asks of a GPU. tests/kernels/ supplies the same on the host. */
#include "codec/kernels/float_bits.h"
#include "cuda/kernels/job.h"

/* Two blocks share a multiprocessor, so that one computes while the other waits for memory. */
#define KERNEL extern "C" __global__ __launch_bounds__(LP_JOB_THREADS, 2)
#define STAGE static __device__ __noinline__

static constexpr unsigned ALL_LANES = ~0U;

LP_INLINE unsigned thread_index(void)
{
    return threadIdx.x;
}

LP_INLINE unsigned block_index(void)
{
    return blockIdx.x;
}

LP_INLINE unsigned block_count(void)
{
    return gridDim.x;
}

LP_INLINE uint8_t *shared_memory(void)
{
    extern __shared__ __align__(128) uint8_t memory[];
    return memory;
}

LP_INLINE uint8_t *global_memory(uint64_t address)
{
    return (uint8_t *)__cvta_global_to_generic(address);
}

LP_INLINE void prefetch_line(uint64_t address)
{
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

LP_INLINE void sync_block(void)
{
    __syncthreads();
}

LP_INLINE int32_t warp_read(int32_t value, unsigned lane)
{
    return __shfl_sync(ALL_LANES, value, lane);
}

LP_INLINE int32_t warp_sum(int32_t value)
{
    return __reduce_add_sync(ALL_LANES, value);
}

LP_INLINE int32_t warp_max(int32_t value)
{
    return __reduce_max_sync(ALL_LANES, value);
}

LP_INLINE int32_t to_nearest(float value)
{
    return __float2int_rn(value);
}

LP_INLINE int32_t to_truncated(float value)
{
    return __float2int_rz(value);
}

LP_INLINE float widen_half(uint16_t half)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

LP_INLINE uint16_t narrow_to_half(float value)
{
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

#include "cuda/kernels/entries.h"
