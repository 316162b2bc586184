/* Memory, and copies. */
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "standin.h"

/* A device's address is the host's with the device's number above it, where nothing is mapped. */
enum { TAG_SHIFT = 52, POISON = 0xff };

struct region {
    LIST_ENTRY(region) link;
    CUdeviceptr address;
    char *memory;
    size_t bytes;
    int device;
    bool adopted, usable;
};

static LIST_HEAD(, region) regions;
static void *by_address; /* a tree of the same */

static int compare_regions(const void *left, const void *right)
{
    const struct region *a = left;
    const struct region *b = right;
    if (a->address != b->address)
        return a->address < b->address ? -1 : 1;
    return (a > b) - (a < b);
}

/* 0 if the region holds the wanted bytes. */
static int locate(const void *wanted, const void *region)
{
    const struct region *a = wanted;
    const struct region *b = region;
    if (a->address < b->address)
        return -1;
    return a->address + a->bytes > b->address + b->bytes;
}

/* 0 if the region was adopted at the wanted address. */
static int locate_adopted(const void *wanted, const void *region)
{
    const struct region *a = wanted;
    const struct region *b = region;
    if (a->address < b->address)
        return -1;
    return a->address > b->address || !b->adopted;
}

/* The tree can miss only where adopted regions overlap. */
static struct region *search(CUdeviceptr address, size_t bytes,
                             int (*match)(const void *, const void *))
{
    const struct region wanted = {.address = address, .bytes = bytes};
    struct region *const *node = tfind(&wanted, &by_address, match);
    if (node)
        return *node;
    struct region *region = NULL;
    LIST_FOREACH (region, &regions, link) {
        if (match(&wanted, region) == 0)
            break;
    }
    return region;
}

static struct region *add_region(void *memory, size_t bytes, int device)
{
    struct region *region = calloc(1, sizeof *region);
    if (!region || !memory)
        violation("the host has no memory left");
    *region = (struct region){.address = (uintptr_t)memory | (CUdeviceptr)(device + 1) << TAG_SHIFT,
                              .memory = memory,
                              .bytes = bytes,
                              .device = device,
                              .usable = true};
    LIST_INSERT_HEAD(&regions, region, link);
    if (!tsearch(region, &by_address, compare_regions))
        violation("the host has no memory left");
    return region;
}

static void remove_region(struct region *region)
{
    LIST_REMOVE(region, link);
    tdelete(region, &by_address, compare_regions);
    free(region);
}

static struct region *find_region(CUdeviceptr address, size_t bytes)
{
    return search(address, bytes, locate);
}

bool is_on_host(CUdeviceptr address)
{
    return address >> TAG_SHIFT == 0;
}

void *reach(CUdeviceptr address, size_t bytes, int device)
{
    const struct region *region = find_region(address, bytes);
    if (!region || !region->usable)
        violation("%zu bytes at %#llx are not %s", bytes, address,
                  is_on_host(address) ? "pinned" : "within an allocation");
    if (region->device != PINNED && region->device != device)
        violation("GPU %d uses the memory of GPU %d", device, region->device);
    return region->memory + (address - region->address);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    DRIVER_CALL;
    const struct region *region = find_region(address, 1);
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL || !region)
        return CUDA_ERROR_INVALID_VALUE;
    *(int *)value = region->device == PINNED ? 0 : region->device;
    return CUDA_SUCCESS;
}

/* ---- Allocation ---- */

static struct region *allocate(size_t bytes, int device)
{
    if (bytes == 0)
        violation("an allocation has no bytes");
    struct region *region =
        add_region(aligned_alloc(256, (bytes + 255) / 256 * 256), bytes, device);
    memset(region->memory, POISON, bytes);
    *(device == PINNED ? &counters.pinned_bytes : &counters.device_bytes) += bytes;
    return region;
}

static void release(const void *arguments, int device)
{
    CUdeviceptr address = *(const CUdeviceptr *)arguments;
    struct region *region = find_region(address, 0);
    if (!region || region->address != address || region->adopted || region->device != device)
        violation("%#llx is freed, but is no allocation of GPU %d", address, device);
    counters.device_bytes -= region->bytes;
    free(region->memory);
    remove_region(region);
}

static void make_usable(const void *arguments, int device)
{
    (void)device;
    (*(struct region *const *)arguments)->usable = true;
}

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    DRIVER_CALL;
    current_device();
    if (!(flags & CU_MEMHOSTALLOC_DEVICEMAP))
        violation("kernels could not reach this pinned memory");
    *memory = allocate(bytes, PINNED)->memory;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    DRIVER_CALL;
    *address = allocate(bytes, current_device())->address;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address)
{
    DRIVER_CALL;
    if (!standin_switches.no_pools)
        violation("cuMemFree would wait for every stream");
    release(&address, current_device());
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream)
{
    DRIVER_CALL;
    if (standin_switches.no_pools)
        return CUDA_ERROR_NOT_SUPPORTED;
    struct region *region = allocate(bytes, current_device());
    region->usable = false;
    *address = region->address;
    enqueue(stream, make_usable, &region, sizeof(struct region *));
    return CUDA_SUCCESS;
}

/* The stream is idle, and a GPU might reuse the memory at once. */
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
    DRIVER_CALL;
    if (standin_switches.no_pools || !stream)
        return CUDA_ERROR_NOT_SUPPORTED;
    release(&address, current_device());
    return CUDA_SUCCESS;
}

CUdeviceptr standin_adopt(void *memory, size_t bytes, int device)
{
    LOCKED;
    struct region *region = add_region(memory, bytes, device);
    region->adopted = true;
    return region->address;
}

void standin_disown(CUdeviceptr address)
{
    LOCKED;
    struct region *region = search(address, 0, locate_adopted);
    if (!region)
        violation("%#llx was not adopted", address);
    remove_region(region);
}

/* ---- Copies ---- */

struct copy {
    CUdeviceptr to, from;
    size_t bytes, rows, to_pitch, from_pitch;
};

static void run_copy(const void *arguments, int device)
{
    const struct copy *copy = arguments;
    for (size_t row = 0; row < copy->rows; row++) {
        CUdeviceptr to = copy->to + row * copy->to_pitch;
        CUdeviceptr from = copy->from + row * copy->from_pitch;
        if (to < from + copy->bytes && from < to + copy->bytes)
            violation("a copy overlaps itself");
        memcpy(reach(to, copy->bytes, device), reach(from, copy->bytes, device), copy->bytes);
    }
    counters.copies++;
    counters.bytes_to_host += is_on_host(copy->to) ? copy->rows * copy->bytes : 0;
    counters.bytes_to_device += is_on_host(copy->from) ? copy->rows * copy->bytes : 0;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    DRIVER_CALL;
    enqueue(stream, run_copy, &(struct copy){to, from, bytes, .rows = 1}, sizeof(struct copy));
    if (standin_switches.eager_uploads && is_on_host(from))
        run_queued(stream);
    return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *wish, CUstream stream)
{
    DRIVER_CALL;
    if (wish->srcMemoryType != CU_MEMORYTYPE_UNIFIED ||
        wish->dstMemoryType != wish->srcMemoryType || wish->srcXInBytes || wish->srcY ||
        wish->dstXInBytes || wish->dstY)
        violation("it knows only copies between unified addresses, with no offsets");
    if (wish->srcPitch < wish->WidthInBytes || wish->dstPitch < wish->WidthInBytes ||
        wish->srcPitch > INT32_MAX || wish->dstPitch > INT32_MAX)
        return CUDA_ERROR_INVALID_VALUE;
    struct copy copy = {wish->dstDevice, wish->srcDevice, wish->WidthInBytes,
                        wish->Height,    wish->dstPitch,  wish->srcPitch};
    enqueue(stream, run_copy, &copy, sizeof copy);
    return CUDA_SUCCESS;
}

struct fill {
    CUdeviceptr to;
    size_t bytes;
    unsigned char byte;
};

static void run_fill(const void *arguments, int device)
{
    const struct fill *fill = arguments;
    memset(reach(fill->to, fill->bytes, device), fill->byte, fill->bytes);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream)
{
    DRIVER_CALL;
    enqueue(stream, run_fill, &(struct fill){to, bytes, byte}, sizeof(struct fill));
    return CUDA_SUCCESS;
}
