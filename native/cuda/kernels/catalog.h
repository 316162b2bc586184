/* The CUDA kernels as the host sees them: their machine code, and which one serves a codec. */
#ifndef LP_CUDA_KERNELS_CATALOG_H
#define LP_CUDA_KERNELS_CATALOG_H

#include "codec/codec.h"
#include "cuda/kernels/job.h"

#define LP_CUDA_ARCHITECTURES "sm_80, sm_90, and PTX for later GPUs"

enum {
    LP_CUDA_MAX_KERNELS = 32,
    /* What every GPU from sm_80 on grants a block, once the function's limit is raised to it. */
    LP_CUDA_MAX_SHARED_BYTES = 99 * 1024,
};

/* It is launched with LP_JOB_THREADS threads a block, and a struct lp_job_list. */
struct lp_cuda_kernel {
    const char *name;
    int index;             /* as for lp_cuda_kernel_name(), and below LP_CUDA_MAX_KERNELS */
    uint32_t shared_bytes; /* of dynamic shared memory */
    struct lp_job_codec codec;
};

/* The fatbin, for cuModuleLoadData, or NULL if the library was built without nvcc. */
const void *lp_cuda_image(void);

/* Of the families' kernels, which may repeat; NULL after the last. */
const char *lp_cuda_kernel_name(size_t index);

/* False if no kernel serves `codec` on values of the real type `value`. */
bool lp_cuda_kernel_for(const struct lp_codec *codec, lpcoll_dtype value,
                        struct lp_cuda_kernel *kernel);

/* `value` is float32, float16 or bfloat16. */
static inline enum lp_job_form lp_job_form_of(lpcoll_dtype value)
{
    return value == LPCOLL_FLOAT16    ? LP_FORM_FLOAT16
           : value == LPCOLL_BFLOAT16 ? LP_FORM_BFLOAT16
                                      : LP_FORM_FLOAT32;
}

#endif
