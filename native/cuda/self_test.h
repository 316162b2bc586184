/* Runs each kind of task on both the CPU and the kernels, with awkward values, and compares. */
#ifndef LP_CUDA_SELF_TEST_H
#define LP_CUDA_SELF_TEST_H

#include "cuda/stream.h"

/* Both give LPCOLL_ERROR_SYSTEM if a byte differs. The kernels are loaded. */
lpcoll_result lp_cuda_test_codec(struct lp_stream_context *stream, const struct lp_codec *codec,
                                 lpcoll_dtype value);
lpcoll_result lp_cuda_test_copy(struct lp_stream_context *stream, lp_cu_function kernel);

#endif
