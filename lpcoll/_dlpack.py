"""Reads DLPack capsules. NumPy's own reader refuses bfloat16."""

import ctypes
from typing import Any, NamedTuple

from _lpcoll import ffi

_HOST_DEVICES = (1, 3, 11)  # plain, CUDA-pinned and ROCm-pinned host memory
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_READ_ONLY, _COPIED = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    """Where a tensor's elements are. Strides count elements; None means C order."""

    owner: object
    address: int
    dtype_name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    read_only: bool


def read(x: Any) -> Tensor:
    """Describe an object that has `__dlpack__`."""
    if x.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise TypeError("the array is not in host memory; copy it to the CPU first")
    try:
        capsule = x.__dlpack__(max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = x.__dlpack__()

    # The capsule stays unconsumed, so it keeps the memory for as long as it lives.
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = ffi.cast("struct dl_versioned_tensor *", pointer)
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor, flags = ffi.cast("struct dl_tensor *", pointer), 0

    if tensor.type_code == _BOOL:
        dtype_name = "bool"
    elif tensor.type_code in _TYPE_NAMES and tensor.type_lanes == 1:
        dtype_name = f"{_TYPE_NAMES[tensor.type_code]}{tensor.type_bits}"
    else:
        dtype_name = f"DLPack type {tensor.type_code}"
    axes = range(tensor.ndim)
    return Tensor(
        owner=capsule,
        address=int(ffi.cast("uintptr_t", tensor.data)) + tensor.byte_offset,
        dtype_name=dtype_name,
        shape=tuple(tensor.shape[axis] for axis in axes),
        strides=tuple(tensor.strides[axis] for axis in axes) if tensor.strides else None,
        read_only=bool(flags & (_READ_ONLY | _COPIED)),
    )
