/* Which form of the kernels a driver is given, and what is said where none can run. */
#include <string.h>

#include "cuda/module.h"
#include "native/check.h"

enum { INVALID_PTX = 218 };

static const char fatbin[] = "fatbin", ptx[] = "PTX";
static struct machine {
    int driver, major, minor;
    lp_cu_status status;
    const void *loaded;
    char logged[LP_MESSAGE_BYTES];
} machine;

/* The linker puts this in the place of catalog.c's. */
const struct lp_cuda_image *__wrap_lp_cuda_image(void);
const struct lp_cuda_image *__wrap_lp_cuda_image(void)
{
    static const struct lp_cuda_image image = {fatbin, ptx, 13, "sm_80"};
    return &image;
}

static lp_cu_status version(int *value)
{
    *value = machine.driver;
    return LP_CUDA_SUCCESS;
}

static lp_cu_status device_get(int *device, int ordinal)
{
    *device = ordinal;
    return LP_CUDA_SUCCESS;
}

static lp_cu_status device_attribute(int *value, unsigned attribute, int device)
{
    (void)device;
    bool is_major = attribute == LP_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    *value = is_major ? machine.major : machine.minor;
    return LP_CUDA_SUCCESS;
}

static lp_cu_status module_load(lp_cu_module *module, const void *image)
{
    *module = (lp_cu_module)&machine;
    machine.loaded = image;
    return machine.status;
}

static lp_cu_status module_function(lp_cu_function *function, lp_cu_module module, const char *name)
{
    (void)name;
    *function = (lp_cu_function)module;
    return LP_CUDA_SUCCESS;
}

static lp_cu_status function_set(lp_cu_function function, unsigned attribute, int value)
{
    (void)function, (void)attribute, (void)value;
    return LP_CUDA_SUCCESS;
}

static lp_cu_status no_name(lp_cu_status status, const char **name)
{
    *name = NULL;
    return status;
}

static void keep_message(void *context, lpcoll_log_level level, const char *message)
{
    (void)context, (void)level;
    snprintf(machine.logged, sizeof machine.logged, "%s", message);
}

static lpcoll_result load_on(struct machine chosen)
{
    struct lp_cuda_module module = {0};
    lpcoll_options options = {
        .size = sizeof options, .log = keep_message, .log_level = LPCOLL_LOG_INFO};
    machine = chosen;
    return lp_cuda_module_load(&module, 0, &options);
}

static void check_refusal(struct machine chosen, const char *words)
{
    CHECK(load_on(chosen) == LPCOLL_ERROR_SYSTEM, "it should say: %s", words);
    CHECK(strstr(lpcoll_last_error(), words), "it says: %s", lpcoll_last_error());
}

int main(void)
{
    lp_cu = (struct lp_cu_driver){.version = version,
                                  .device_get = device_get,
                                  .device_attribute = device_attribute,
                                  .module_load = module_load,
                                  .module_function = module_function,
                                  .function_set = function_set,
                                  .error_name = no_name};
    CHECK_OK(load_on((struct machine){.driver = 13000, .major = 8}));
    CHECK(machine.loaded == fatbin && !machine.logged[0], "a driver of the same release");
    CHECK_OK(load_on((struct machine){.driver = 14020, .major = 12}));
    CHECK(machine.loaded == fatbin, "a later driver");
    CHECK_OK(load_on((struct machine){.driver = 12090, .major = 9}));
    CHECK(machine.loaded == ptx && strstr(machine.logged, "some seconds"), "an earlier driver");

    check_refusal((struct machine){.driver = 12000, .major = 9, .status = INVALID_PTX},
                  "for CUDA 12 must with those of CUDA 13 (to avoid that, update the driver, or "
                  "install lpcoll with an nvcc as old as it): error 218");
    check_refusal((struct machine){.driver = 13000, .major = 7, .minor = 5},
                  "need compute capability 8.0 or later, and this GPU has 7.5");
    CHECK(!machine.loaded, "a T4 is given the kernels");
    return EXIT_SUCCESS;
}
