/* A kernel is used only once it has given the CPU's bytes on this device. */
#ifndef LP_CUDA_APPROVAL_H
#define LP_CUDA_APPROVAL_H

#include "cuda/stream.h"

/* For a segment that lp_jobs_serve(). A rejection is of all kernels, and is logged once. */
lpcoll_result lp_cuda_approve_codec(struct lp_stream_context *stream, const struct lp_codec *codec,
                                    lpcoll_dtype value, bool *approved);

/* Likewise for the kernel that copies strided arrays; NULL if it is not approved. */
lpcoll_result lp_cuda_approve_copy(struct lp_stream_context *stream, lp_cu_function *kernel);

/* Why the kernels are not used, once one of those two has said that they are not. */
const char *lp_cuda_rejection(const struct lp_cuda_device *device);

#endif
