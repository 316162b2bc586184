/* lpcoll's own declaration of the CUDA driver's interface, against NVIDIA's header. */
#include <cuda.h>
#include <string.h>

#include "../native/check.h"

#define LP_CU_COPY_2D CUDA_MEMCPY2D
#include "cuda/abi.h"

static void same(const char *what, size_t ours, size_t theirs)
{
    CHECK(ours == theirs, "%s is %zu, but %zu in cuda.h", what, ours, theirs);
}

#define CONSTANT(name) same(#name, LP_##name, name)
#define MEMBER_SIZE(type, member) sizeof(((type *)NULL)->member)
#define MEMBER(ours, theirs)                                                                       \
    (same("the offset of " #ours, offsetof(struct lp_cu_copy_2d, ours),                            \
          offsetof(CUDA_MEMCPY2D, theirs)),                                                        \
     same("the size of " #ours, MEMBER_SIZE(struct lp_cu_copy_2d, ours),                           \
          MEMBER_SIZE(CUDA_MEMCPY2D, theirs)))

static void check_constants(void)
{
    CONSTANT(CUDA_SUCCESS);
    CONSTANT(CUDA_ERROR_INVALID_VALUE);
    CONSTANT(CUDA_ERROR_NOT_INITIALIZED);
    CONSTANT(CUDA_ERROR_NO_DEVICE);
    CONSTANT(CUDA_ERROR_INVALID_HANDLE);
    CONSTANT(CUDA_ERROR_NOT_READY);
    CONSTANT(CUDA_ERROR_ILLEGAL_ADDRESS);
    CONSTANT(CUDA_ERROR_ASSERT);
    CONSTANT(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    CONSTANT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    CONSTANT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    CONSTANT(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
    CONSTANT(CU_EVENT_DISABLE_TIMING);
    CONSTANT(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    CONSTANT(CU_MEMHOSTALLOC_DEVICEMAP);
    CONSTANT(CU_MEMORYTYPE_UNIFIED);
    CONSTANT(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    CONSTANT(CU_STREAM_CAPTURE_MODE_RELAXED);
    CONSTANT(CU_STREAM_CAPTURE_STATUS_NONE);
    CONSTANT(CU_STREAM_NON_BLOCKING);
}

static void check_copy(void)
{
    same("the size of a copy", sizeof(struct lp_cu_copy_2d), sizeof(CUDA_MEMCPY2D));
    MEMBER(from.x, srcXInBytes);
    MEMBER(from.y, srcY);
    MEMBER(from.memory_type, srcMemoryType);
    MEMBER(from.address, srcDevice);
    MEMBER(from.pitch, srcPitch);
    MEMBER(to.x, dstXInBytes);
    MEMBER(to.y, dstY);
    MEMBER(to.memory_type, dstMemoryType);
    MEMBER(to.address, dstDevice);
    MEMBER(to.pitch, dstPitch);
    MEMBER(row_bytes, WidthInBytes);
    MEMBER(rows, Height);
}

/* cuda.h turns a name into that of its latest version, which must then be the one in the table. */
#define EXPANDED(symbol) #symbol
#define FUNCTION(member, symbol, parameters)                                                       \
    CHECK(__builtin_types_compatible_p(__typeof__(symbol), lp_cu_status parameters),               \
          "the prototype of %s differs", #symbol);                                                 \
    CHECK(strcmp(#symbol, EXPANDED(symbol)) == 0, "%s is now %s", #symbol, EXPANDED(symbol));

int main(void)
{
    check_constants();
    check_copy();
    LP_CU_FUNCTIONS(FUNCTION)
    return 0;
}
