/* lpcoll's own declarations of DLPack, against its header. Compiling this is the test. */
#include <ATen/dlpack.h>
#include <assert.h>
#include <stddef.h>

#include "../../binding/dlpack.h"

#define CONSTANT(ours, theirs) static_assert((int)(ours) == (int)(theirs), #ours)
#define MEMBER_SIZE(type, member) sizeof(((type *)NULL)->member)
#define MEMBER(our_type, ours, their_type, theirs)                                                 \
    static_assert(offsetof(our_type, ours) == offsetof(their_type, theirs) &&                      \
                      MEMBER_SIZE(our_type, ours) == MEMBER_SIZE(their_type, theirs),              \
                  #ours)
#define TENSOR(ours, theirs) MEMBER(struct dl_tensor, ours, DLTensor, theirs)
#define VERSIONED(ours, theirs)                                                                    \
    MEMBER(struct dl_versioned_tensor, ours, struct DLManagedTensorVersioned, theirs)

CONSTANT(DL_MAJOR_VERSION, DLPACK_MAJOR_VERSION);
CONSTANT(DL_CPU, kDLCPU);
CONSTANT(DL_CUDA, kDLCUDA);
CONSTANT(DL_CUDA_HOST, kDLCUDAHost);
CONSTANT(DL_ROCM_HOST, kDLROCMHost);
CONSTANT(DL_CUDA_MANAGED, kDLCUDAManaged);
CONSTANT(DL_INT, kDLInt);
CONSTANT(DL_UINT, kDLUInt);
CONSTANT(DL_FLOAT, kDLFloat);
CONSTANT(DL_BFLOAT, kDLBfloat);
CONSTANT(DL_COMPLEX, kDLComplex);
CONSTANT(DL_BOOL, kDLBool);
#if DLPACK_MINOR_VERSION >= 1
CONSTANT(DL_FLOAT8_E3M4, kDLFloat8_e3m4);
CONSTANT(DL_FLOAT8_E4M3, kDLFloat8_e4m3);
CONSTANT(DL_FLOAT8_E4M3B11FNUZ, kDLFloat8_e4m3b11fnuz);
CONSTANT(DL_FLOAT8_E4M3FN, kDLFloat8_e4m3fn);
CONSTANT(DL_FLOAT8_E4M3FNUZ, kDLFloat8_e4m3fnuz);
CONSTANT(DL_FLOAT8_E5M2, kDLFloat8_e5m2);
CONSTANT(DL_FLOAT8_E5M2FNUZ, kDLFloat8_e5m2fnuz);
CONSTANT(DL_FLOAT8_E8M0FNU, kDLFloat8_e8m0fnu);
#endif
CONSTANT(DL_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY);
CONSTANT(DL_IS_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED);

TENSOR(data, data);
TENSOR(device_type, device.device_type);
TENSOR(device_id, device.device_id);
TENSOR(ndim, ndim);
TENSOR(type_code, dtype.code);
TENSOR(type_bits, dtype.bits);
TENSOR(type_lanes, dtype.lanes);
TENSOR(shape, shape);
TENSOR(strides, strides);
TENSOR(byte_offset, byte_offset);

VERSIONED(major, version.major);
VERSIONED(minor, version.minor);
VERSIONED(manager, manager_ctx);
VERSIONED(deleter, deleter);
VERSIONED(flags, flags);
VERSIONED(tensor, dl_tensor);

static_assert(offsetof(DLManagedTensor, dl_tensor) == 0, "a capsule with no version is its tensor");
