/* Start-up, devices, contexts, and the failures that tests ask for. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

struct standin_counters counters;
struct standin_switches standin_switches;

static pthread_mutex_t the_lock = PTHREAD_MUTEX_INITIALIZER;
static bool started;

static struct CUctx_st {
    bool retained;
} contexts[DEVICES];
static _Thread_local CUcontext stack[8];
static _Thread_local unsigned depth;
static _Thread_local CUstreamCaptureMode capture_mode;

static struct {
    char function[64];
    int calls;
    CUresult status;
} planned;

void violation(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("the stand-in GPU was misused: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

int lock(void)
{
    return pthread_mutex_lock(&the_lock);
}

void unlock(const int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&the_lock);
}

void standin_count(struct standin_counters *copy)
{
    LOCKED;
    *copy = counters;
    copy->context_depth = depth;
}

/* ---- Failures ---- */

void standin_fail(const char *function, int calls, CUresult status)
{
    LOCKED;
    snprintf(planned.function, sizeof planned.function, "%s", function ? function : "");
    planned.calls = calls;
    planned.status = status;
}

static bool is_unsafe_in_a_capture(const char *function)
{
    return strstr(function, "Query") || strstr(function, "Alloc") || strstr(function, "Free");
}

CUresult failure_of(const char *function)
{
    if (!function)
        return planned.status;
    if (!started && strcmp(function, "cuInit") != 0)
        violation("%s before cuInit", function);
    if (captures > 0 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
        is_unsafe_in_a_capture(function))
        violation("%s spoils a capture", function);
    bool concerned = !planned.function[0] || strcmp(planned.function, function) == 0;
    if (planned.status == CUDA_SUCCESS || !concerned)
        return CUDA_SUCCESS;
    return planned.calls > 0 && planned.calls-- ? CUDA_SUCCESS : planned.status;
}

static const struct error {
    CUresult status;
    const char *name, *text;
} errors[] = {
    {CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {CUDA_ERROR_NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no device"},
    {CUDA_ERROR_NO_BINARY_FOR_GPU, "CUDA_ERROR_NO_BINARY_FOR_GPU", "no image for the device"},
    {CUDA_ERROR_ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS", "illegal memory access"},
};

static const struct error *find_error(CUresult status)
{
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++) {
        if (errors[i].status == status)
            return &errors[i];
    }
    return NULL;
}

CUresult cuGetErrorName(CUresult status, const char **name)
{
    *name = find_error(status) ? find_error(status)->name : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char **text)
{
    *text = find_error(status) ? find_error(status)->text : NULL;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* ---- Devices ---- */

CUresult cuInit(unsigned flags)
{
    DRIVER_CALL;
    started = flags == 0;
    return started ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    DRIVER_CALL;
    *count = DEVICES;
    return CUDA_SUCCESS;
}

/* Handles differ from ordinals, as the interface allows. */
enum { FIRST_HANDLE = 100 };

static int ordinal_of(CUdevice device)
{
    if (device < FIRST_HANDLE || device >= FIRST_HANDLE + DEVICES)
        violation("%d is not from cuDeviceGet", device);
    return device - FIRST_HANDLE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    DRIVER_CALL;
    *device = FIRST_HANDLE + ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device)
{
    DRIVER_CALL;
    snprintf(name, (size_t)capacity, "Stand-in %d", ordinal_of(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    DRIVER_CALL;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *value = 8 + ordinal_of(device);
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        *value = 0;
    else if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
        *value = !standin_switches.no_pools;
    else
        violation("it does not know the attribute %d", attribute);
    return CUDA_SUCCESS;
}

/* ---- Contexts ---- */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    DRIVER_CALL;
    *context = &contexts[ordinal_of(device)];
    (*context)->retained = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    DRIVER_CALL;
    if (!context || !context->retained || depth == sizeof stack / sizeof *stack)
        violation("a context is pushed that was not retained, or too many are");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    *context = &contexts[current_device()];
    if (--depth == 0 && capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL)
        violation("the thread's capture mode is not restored");
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

int current_device(void)
{
    if (depth == 0)
        violation("no context is current");
    return (int)(stack[depth - 1] - contexts);
}
