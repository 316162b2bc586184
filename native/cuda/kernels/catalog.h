/* The CUDA kernels as the host sees them: their machine code, and which codecs they serve. */
#ifndef LP_CUDA_KERNELS_CATALOG_H
#define LP_CUDA_KERNELS_CATALOG_H

#include "base/dtype.h"
#include "codec/codec.h"
#include "cuda/kernels/job.h"

/* What every GPU from sm_80 on grants a block, once the function's limit is raised to it. */
enum { LP_CUDA_MAX_SHARED_BYTES = 99 * 1024 };

struct lp_cuda_image {
    const void *fatbin;
    const char *ptx; /* for a driver of an earlier release, which cannot read the fatbin */
    int release;     /* the major one of CUDA that built them */
    const char *architectures; /* of the fatbin's machine code */
};

/* NULL if the library was built without nvcc. */
const struct lp_cuda_image *lp_cuda_image(void);

/* Whether jobs can have `codec`, which may be `exact`, on values of the real type `value`. */
bool lp_cuda_serves(const struct lp_codec *codec, lpcoll_dtype value);

/* For a codec that is served. Returns the bytes of dynamic shared memory that its jobs need. */
uint32_t lp_cuda_describe_codec(const struct lp_codec *codec, struct lp_job_codec *described);

/* `value` is served, or is the lp_plain_bits() of two or four bytes. */
static inline enum lp_job_form lp_job_form_of(lpcoll_dtype value)
{
    return value == LPCOLL_FLOAT16     ? LP_FORM_FLOAT16
           : value == LPCOLL_BFLOAT16  ? LP_FORM_BFLOAT16
           : value == lp_plain_bits(2) ? LP_FORM_BITS16
                                       : LP_FORM_FLOAT32;
}

#endif
