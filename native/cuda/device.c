#include "cuda/device.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/fd.h"
#include "cuda/kernels/catalog.h"
#include "cuda/wait.h"

static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;
static struct lp_cuda_device devices[LP_CUDA_MOST_DEVICES];

/* Entries nest, since a callback may free an array. */
static _Thread_local unsigned entries, callers_capture_mode;

/* While any thread captures a CUDA graph, a query or an allocation by any other would fail and
 * spoil the capture. lpcoll's work is never part of a graph, so it is exempted. */
static lp_cu_status enter(const struct lp_cuda_device *device)
{
    lp_cu_status status = lp_cu.context_push(device->context);
    if (status == LP_CUDA_SUCCESS && entries++ == 0) {
        callers_capture_mode = LP_CU_STREAM_CAPTURE_MODE_RELAXED;
        lp_cu.swap_capture_mode(&callers_capture_mode);
    }
    return status;
}

lpcoll_result lp_cuda_enter(const struct lp_cuda_device *device)
{
    return lp_cu_check(enter(device), "select the GPU");
}

bool lp_cuda_enter_quietly(const struct lp_cuda_device *device)
{
    return device->fork_generation == lp_fork_generation() && enter(device) == LP_CUDA_SUCCESS;
}

void lp_cuda_leave(void)
{
    if (--entries == 0)
        lp_cu.swap_capture_mode(&callers_capture_mode);
    lp_cu_context ours = NULL;
    lp_cu.context_pop(&ours);
}

lpcoll_result lp_cuda_device_count(int *count)
{
    LP_TRY(lp_cu_load());
    return lp_cu_check(lp_cu.device_count(count), "count the GPUs");
}

static lpcoll_result find_handle(int ordinal, int *handle)
{
    int count = 0;
    LP_TRY(lp_cuda_device_count(&count));
    if (ordinal < 0 || ordinal >= count)
        return lp_fail_argument("there is no GPU %d; this process sees %d", ordinal, count);
    return lp_cu_check(lp_cu.device_get(handle, ordinal), "find the GPU");
}

static int attribute_of(int handle, unsigned attribute)
{
    int value = 0;
    return lp_cu.device_attribute(&value, attribute, handle) == LP_CUDA_SUCCESS ? value : 0;
}

static lpcoll_result set_up(struct lp_cuda_device *device, int ordinal)
{
    int handle = 0;
    LP_TRY(find_handle(ordinal, &handle));
    device->ordinal = ordinal;
    device->fork_generation = lp_fork_generation();
    device->has_pools = attribute_of(handle, LP_CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
    pthread_mutex_init(&device->lock, NULL);
    pthread_mutex_init(&device->module_lock, NULL);
    LP_TRY(lp_cu_check(lp_cu.context_retain(&device->context, handle), "open the GPU"));
    LP_TRY(lp_cuda_enter(device));
    lp_cu_stream chores = NULL;
    lp_cu_status status = lp_cu.stream_create(&chores, LP_CU_STREAM_NON_BLOCKING, 0);
    lp_cuda_leave();
    LP_TRY(lp_cu_check(status, "create a stream"));
    device->chores = chores;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_cuda_device_open(int ordinal, struct lp_cuda_device **device)
{
    *device = &devices[(unsigned)ordinal % LP_CUDA_MOST_DEVICES];
    if (ordinal < 0 || ordinal >= LP_CUDA_MOST_DEVICES)
        return lp_fail_argument("there is no GPU %d; lpcoll uses 0 to %d", ordinal,
                                LP_CUDA_MOST_DEVICES - 1);
    pthread_mutex_lock(&devices_lock);
    lpcoll_result result = (*device)->chores ? LPCOLL_SUCCESS : set_up(*device, ordinal);
    pthread_mutex_unlock(&devices_lock);
    return result;
}

lpcoll_result lp_cuda_device_name(int ordinal, char *name, int capacity)
{
    int handle = 0;
    LP_TRY(find_handle(ordinal, &handle));
    return lp_cu_check(lp_cu.device_name(name, capacity, handle), "name the GPU");
}

void lp_cuda_describe(FILE *report)
{
    const struct lp_cuda_image *image = lp_cuda_image();
    if (image)
        fprintf(report,
                "[cuda]\nkernels: %s by CUDA %d, and PTX for later GPUs and older drivers\n",
                image->architectures, image->release);
    else
        fputs("[cuda]\nkernels: not built (they need nvcc), so GPU arrays are staged\n", report);
    int count = 0;
    int version = 0;
    if (lp_cuda_device_count(&count) != LPCOLL_SUCCESS) {
        fprintf(report, "no GPU: %s\n", lpcoll_last_error());
        return;
    }
    if (lp_cu.version(&version) == LP_CUDA_SUCCESS)
        fprintf(report, "driver: for CUDA %d.%d\n", version / 1000, version % 1000 / 10);
    for (int ordinal = 0; ordinal < count; ordinal++) {
        char name[128];
        int handle = 0;
        if (find_handle(ordinal, &handle) != LPCOLL_SUCCESS ||
            lp_cuda_device_name(ordinal, name, sizeof name) != LPCOLL_SUCCESS)
            fprintf(report, "GPU %d: %s\n", ordinal, lpcoll_last_error());
        else
            fprintf(report, "GPU %d: %s, sm_%d%d\n", ordinal, name,
                    attribute_of(handle, LP_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                    attribute_of(handle, LP_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    }
}

/* ---- Memory ---- */

lpcoll_result lp_cuda_device_of(uintptr_t address, int *ordinal)
{
    LP_TRY(lp_cu_load());
    lp_cu_status status =
        lp_cu.pointer_attribute(ordinal, LP_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
    if (status == LP_CUDA_ERROR_INVALID_VALUE)
        return lp_fail_argument("the array claims to be on a GPU, but CUDA does not know its "
                                "address, %#" PRIxPTR,
                                address);
    return lp_cu_check(status, "tell which GPU holds the array");
}

static lpcoll_result allocate(const struct lp_cuda_device *device, size_t bytes,
                              lp_cu_address *address)
{
    char action[96];
    snprintf(action, sizeof action, "allocate %zu bytes on GPU %d", bytes, device->ordinal);
    if (!device->has_pools)
        return lp_cu_check(lp_cu.allocate(address, bytes), action);
    LP_TRY(lp_cu_check(lp_cu.allocate_async(address, bytes, device->chores), action));
    /* Other streams may use the memory only once this one has come so far. */
    if (lp_cuda_drain_stream(device->chores))
        return LPCOLL_SUCCESS;
    lp_cu.free_async(*address, device->chores);
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "CUDA cannot %s: it does not answer", action);
}

lpcoll_result lp_cuda_allocate(int ordinal, size_t bytes, void **memory)
{
    struct lp_cuda_device *device = NULL;
    LP_TRY(lp_cuda_device_open(ordinal, &device));
    LP_TRY(lp_cuda_enter(device));
    lp_cu_address address = 0;
    lpcoll_result result = allocate(device, bytes, &address);
    lp_cuda_leave();
    *memory = (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
    return result;
}

void lp_cuda_free(int ordinal, void *memory)
{
    const struct lp_cuda_device *device = &devices[ordinal];
    if (!lp_cuda_enter_quietly(device))
        return;
    if (device->has_pools)
        lp_cu.free_async(lp_cu_address_of(memory), device->chores);
    else
        lp_cu.free(lp_cu_address_of(memory));
    lp_cuda_leave();
}
