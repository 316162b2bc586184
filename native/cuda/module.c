#include "cuda/module.h"

static lpcoll_result find_function(lp_cu_module handle, const char *name, lp_cu_function *function)
{
    return lp_cu_check(lp_cu.module_function(function, handle, name), "load them");
}

/* All at once: to load a kernel, the driver may wait for every other that is running, and one of
 * NCCL's may be waiting for a rank that waits for this call. So only the first call runs that risk.
 */
lpcoll_result lp_cuda_module_load(struct lp_cuda_module *module)
{
    if (module->strided_copy)
        return LPCOLL_SUCCESS;
    if (!lp_cuda_image())
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "they were not built; install lpcoll again with nvcc on the PATH");
    lp_cu_module handle = NULL;
    LP_TRY(lp_cu_check(lp_cu.module_load(&handle, lp_cuda_image()), "load them"));
    LP_TRY(find_function(handle, LP_JOBS_KERNEL, &module->run_jobs));
    LP_TRY(lp_cu_check(lp_cu.function_set(module->run_jobs,
                                          LP_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                          LP_CUDA_MAX_SHARED_BYTES),
                       "give them enough shared memory"));
    return find_function(handle, LP_STRIDED_COPY_KERNEL, &module->strided_copy);
}
