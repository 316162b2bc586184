/* lpcoll_quantize on a GPU's arrays, by the kernels. */
#ifndef LP_CUDA_QUANTIZE_H
#define LP_CUDA_QUANTIZE_H

#include "cuda/device_op.h"

/* If no kernel serves the codec, or none may be used, *done is false and the output is as it was.
 */
lpcoll_result lp_cuda_quantize(struct lp_device_op *device_op, const lpcoll_options *options,
                               const void *input, void *output, uint64_t count, lpcoll_dtype dtype,
                               const char *codec, bool *done);

#endif
