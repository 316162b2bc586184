/* The part of the CUDA driver's interface that lpcoll uses, so that it builds without cuda.h.
 * tests/cuda/test_abi.c checks it against that header. */
#ifndef LP_CUDA_ABI_H
#define LP_CUDA_ABI_H

#include <stddef.h>

/* The handles have the driver's own tags, which lets the test compare whole prototypes. */
typedef struct CUctx_st *lp_cu_context;
typedef struct CUstream_st *lp_cu_stream;
typedef struct CUevent_st *lp_cu_event;
typedef struct CUmod_st *lp_cu_module;
typedef struct CUfunc_st *lp_cu_function;
typedef unsigned long long lp_cu_address;
typedef unsigned lp_cu_status;

enum {
    LP_CUDA_SUCCESS = 0,
    LP_CUDA_ERROR_INVALID_VALUE = 1,
    LP_CUDA_ERROR_NOT_INITIALIZED = 3,
    LP_CUDA_ERROR_NO_DEVICE = 100,
    LP_CUDA_ERROR_INVALID_HANDLE = 400,
    LP_CUDA_ERROR_NOT_READY = 600,
    LP_CUDA_ERROR_ILLEGAL_ADDRESS = 700,
    LP_CUDA_ERROR_ASSERT = 710,
    LP_CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906,

    LP_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    LP_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    LP_CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115,
    LP_CU_EVENT_DISABLE_TIMING = 2,
    LP_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    LP_CU_MEMHOSTALLOC_DEVICEMAP = 2,
    LP_CU_MEMORYTYPE_UNIFIED = 4,
    LP_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    LP_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    LP_CU_STREAM_CAPTURE_STATUS_NONE = 0,
    LP_CU_STREAM_NON_BLOCKING = 1,
};

struct lp_cu_rows {
    size_t x, y;
    unsigned memory_type;
    const void *host;
    lp_cu_address address;
    void *array;
    size_t pitch;
};

struct lp_cu_copy_2d {
    struct lp_cu_rows from, to;
    size_t row_bytes, rows;
};

#ifndef LP_CU_COPY_2D /* the test puts the driver's struct here */
#define LP_CU_COPY_2D struct lp_cu_copy_2d
#endif

/* X(member, symbol, parameters). All return an lp_cu_status, and all are in drivers from 11.2 on.
 */
/* clang-format off */
#define LP_CU_FUNCTIONS(X)                                                                         \
    X(init, cuInit, (unsigned flags))                                                              \
    X(version, cuDriverGetVersion, (int *version))                                                 \
    X(error_name, cuGetErrorName, (lp_cu_status status, const char **name))                        \
    X(error_text, cuGetErrorString, (lp_cu_status status, const char **text))                      \
    X(device_count, cuDeviceGetCount, (int *count))                                                \
    X(device_get, cuDeviceGet, (int *device, int ordinal))                                         \
    X(device_name, cuDeviceGetName, (char *name, int capacity, int device))                        \
    X(device_attribute, cuDeviceGetAttribute, (int *value, unsigned attribute, int device))        \
    X(context_retain, cuDevicePrimaryCtxRetain, (lp_cu_context *context, int device))              \
    X(context_push, cuCtxPushCurrent_v2, (lp_cu_context context))                                  \
    X(context_pop, cuCtxPopCurrent_v2, (lp_cu_context *context))                                   \
    X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, (unsigned *mode))                      \
    X(stream_create, cuStreamCreateWithPriority,                                                   \
      (lp_cu_stream *stream, unsigned flags, int priority))                                        \
    X(stream_query, cuStreamQuery, (lp_cu_stream stream))                                          \
    X(stream_wait, cuStreamWaitEvent, (lp_cu_stream stream, lp_cu_event event, unsigned flags))    \
    X(stream_is_capturing, cuStreamIsCapturing, (lp_cu_stream stream, unsigned *status))           \
    X(event_create, cuEventCreate, (lp_cu_event *event, unsigned flags))                           \
    X(event_destroy, cuEventDestroy_v2, (lp_cu_event event))                                       \
    X(event_record, cuEventRecord, (lp_cu_event event, lp_cu_stream stream))                       \
    X(event_query, cuEventQuery, (lp_cu_event event))                                              \
    X(pointer_attribute, cuPointerGetAttribute,                                                    \
      (void *value, unsigned attribute, lp_cu_address address))                                    \
    X(allocate, cuMemAlloc_v2, (lp_cu_address *address, size_t bytes))                             \
    X(free, cuMemFree_v2, (lp_cu_address address))                                                 \
    X(allocate_async, cuMemAllocAsync,                                                             \
      (lp_cu_address *address, size_t bytes, lp_cu_stream stream))                                 \
    X(free_async, cuMemFreeAsync, (lp_cu_address address, lp_cu_stream stream))                    \
    X(allocate_pinned, cuMemHostAlloc, (void **memory, size_t bytes, unsigned flags))              \
    X(copy, cuMemcpyAsync,                                                                         \
      (lp_cu_address to, lp_cu_address from, size_t bytes, lp_cu_stream stream))                   \
    X(copy_2d, cuMemcpy2DAsync_v2, (const LP_CU_COPY_2D *copy, lp_cu_stream stream))               \
    X(fill, cuMemsetD8Async,                                                                       \
      (lp_cu_address to, unsigned char byte, size_t bytes, lp_cu_stream stream))                   \
    X(module_load, cuModuleLoadData, (lp_cu_module *module, const void *image))                    \
    X(module_function, cuModuleGetFunction,                                                        \
      (lp_cu_function *function, lp_cu_module module, const char *name))                           \
    X(function_set, cuFuncSetAttribute, (lp_cu_function function, unsigned attribute, int value))  \
    X(launch, cuLaunchKernel,                                                                      \
      (lp_cu_function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,                 \
       unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,                \
       lp_cu_stream stream, void **parameters, void **extra))
/* clang-format on */

#endif
