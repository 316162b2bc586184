/* The executor for arrays on a GPU. A piece runs on the kernels if they serve all its tiles, and
 * is staged through the host if not. Submitting only queues work on streams. */
#ifndef LP_CUDA_EXECUTOR_H
#define LP_CUDA_EXECUTOR_H

#include "reduce/cpu_executor.h"

/* It serves any GPU, one call at a time. `cpu` must outlive it. */
lpcoll_result lp_cuda_executor_create(const struct lp_cpu *cpu, struct lp_executor **executor);

#endif
