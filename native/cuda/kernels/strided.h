/* Copies between arrays of one shape and any strides. */
#ifndef LP_CUDA_KERNELS_STRIDED_H
#define LP_CUDA_KERNELS_STRIDED_H

#include "cuda/kernels/job.h"
#include "cuda/kernels/lane.h"

LP_INLINE void copy_item(uint8_t *to, const uint8_t *from, uint32_t bytes)
{
    if (bytes == 16)
        *(struct four_words *)to = *(const struct four_words *)from;
    else if (bytes == 8)
        *(struct two_words *)to = *(const struct two_words *)from;
    else if (bytes == 4)
        *(uint32_t *)to = *(const uint32_t *)from;
    else if (bytes == 2)
        *(uint16_t *)to = *(const uint16_t *)from;
    else
        *to = *from;
}

LP_INLINE void copy_strided(const struct lp_strided_copy *copy)
{
    uint64_t first = (uint64_t)block_index() * LP_JOB_THREADS + thread_index();
    for (uint64_t item = first; item < copy->count;
         item += (uint64_t)block_count() * LP_JOB_THREADS) {
        uint64_t to = copy->to, from = copy->from, rest = item;
        NOT_UNROLLED for (uint32_t axis = copy->dimensions; axis-- > 0;)
        {
            uint64_t index = rest % copy->shape[axis];
            rest /= copy->shape[axis];
            to += index * (uint64_t)copy->to_strides[axis];
            from += index * (uint64_t)copy->from_strides[axis];
        }
        copy_item(global_memory(to), global_memory(from), copy->item_bytes);
    }
}

#endif
