#include "cuda/module.h"

#include <stdio.h>

#include "base/log.h"

static lpcoll_result check_capability(int ordinal)
{
    int device = 0, major = 0, minor = 0;
    LP_TRY(lp_cu_check(lp_cu.device_get(&device, ordinal), "find the GPU"));
    LP_TRY(lp_cu_check(
        lp_cu.device_attribute(&major, LP_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
        "tell the GPU's compute capability"));
    if (major >= 8)
        return LPCOLL_SUCCESS;
    lp_cu.device_attribute(&minor, LP_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                   "they need compute capability 8.0 or later, and this GPU has %d.%d", major,
                   minor);
}

static lpcoll_result load_image(const struct lp_cuda_image *image, const lpcoll_options *options,
                                lp_cu_module *handle)
{
    int version = 0;
    LP_TRY(lp_cu_check(lp_cu.version(&version), "tell the driver's version"));
    if (version / 1000 >= image->release)
        return lp_cu_check(lp_cu.module_load(handle, image->fatbin), "load them");

    char action[192];
    snprintf(
        action, sizeof action,
        "assemble the kernels from PTX, as a driver for CUDA %d must with those of CUDA %d (to "
        "avoid that, update the driver, or install lpcoll with an nvcc as old as it)",
        version / 1000, image->release);
    lp_log(options, LPCOLL_LOG_INFO, "it takes some seconds to %s", action);
    return lp_cu_check(lp_cu.module_load(handle, image->ptx), action);
}

static lpcoll_result find_function(lp_cu_module handle, const char *name, lp_cu_function *function)
{
    return lp_cu_check(lp_cu.module_function(function, handle, name), "load them");
}

/* All at once: to load a kernel, the driver may wait for every other that is running, and one of
 * NCCL's may be waiting for a rank that waits for this call. So only the first call runs that risk.
 */
lpcoll_result lp_cuda_module_load(struct lp_cuda_module *module, int ordinal,
                                  const lpcoll_options *options)
{
    if (module->strided_copy)
        return LPCOLL_SUCCESS;
    if (!lp_cuda_image())
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "they were not built; install lpcoll again with nvcc on the PATH");
    LP_TRY(check_capability(ordinal));
    lp_cu_module handle = NULL;
    LP_TRY(load_image(lp_cuda_image(), options, &handle));
    LP_TRY(find_function(handle, LP_JOBS_KERNEL, &module->run_jobs));
    LP_TRY(lp_cu_check(lp_cu.function_set(module->run_jobs,
                                          LP_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                          LP_CUDA_MAX_SHARED_BYTES),
                       "give them enough shared memory"));
    return find_function(handle, LP_STRIDED_COPY_KERNEL, &module->strided_copy);
}
