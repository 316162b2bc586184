/* The executor for arrays on a GPU. Tasks run on the kernels where those serve, and are staged
 * through the host where they do not. Submitting only queues work on a stream. */
#ifndef LP_CUDA_EXECUTOR_H
#define LP_CUDA_EXECUTOR_H

#include "reduce/cpu_executor.h"

/* It serves any GPU, one call at a time. `cpu` must outlive it. */
lpcoll_result lp_cuda_executor_create(const struct lp_cpu *cpu, struct lp_executor **executor);

#endif
