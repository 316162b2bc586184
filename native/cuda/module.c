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
    for (size_t i = 0; lp_cuda_kernel_name(i); i++) {
        LP_TRY(find_function(handle, lp_cuda_kernel_name(i), &module->codec_kernels[i]));
        LP_TRY(lp_cu_check(lp_cu.function_set(module->codec_kernels[i],
                                              LP_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                              LP_CUDA_MAX_SHARED_BYTES),
                           "give them enough shared memory"));
    }
    return find_function(handle, LP_STRIDED_COPY_KERNEL, &module->strided_copy);
}
