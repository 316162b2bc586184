"""Reads DLPack capsules and torch tensors. NumPy's own readers refuse bfloat16 and float8."""

import ctypes
import sys
from typing import Any, NamedTuple

from _lpcoll import ffi, lib

from lpcoll._arrays.dtypes import FLOAT8

_HOST_DEVICES = (lib.DL_CPU, lib.DL_CUDA_HOST, lib.DL_ROCM_HOST)
_TYPE_NAMES = {
    lib.DL_INT: "int",
    lib.DL_UINT: "uint",
    lib.DL_FLOAT: "float",
    lib.DL_BFLOAT: "bfloat",
    lib.DL_COMPLEX: "complex",
}
_FLOAT8_NAMES = {
    getattr(lib, f"DL_{name.upper()}"): name
    for name in FLOAT8
    if name != "float8_e5m3fnu"  # DLPack has no code for it
}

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


def read_torch(x: Any) -> Tensor:
    """Describe a tensor. Not by x.numpy(), which for ever stops its storage from being resized."""
    if x.layout is not sys.modules["torch"].strided or x.is_nested:
        raise TypeError("the tensor is sparse or nested; pass a dense one")
    if x.is_conj() or x.is_neg():
        raise ValueError("the tensor is a lazy view; pass tensor.resolve_conj().resolve_neg()")
    address, shape, strides = x.data_ptr(), tuple(x.shape), x.stride()
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if 0 not in shape and not has_memory(x, address, span):
        raise TypeError(
            f"this {type(x).__name__} has no memory of its own, or its storage has been resized; "
            "pass a plain tensor"
        )
    name = str(x.dtype).removeprefix("torch.")
    owner = (x, x.untyped_storage())  # the storage too, in case the tensor is given another
    return Tensor(owner, address, name, shape, strides, read_only=False)


def has_memory(x: Any, address: int, span: int) -> bool:
    """Whether a tensor's storage holds the `span` elements from its `data_ptr()` on.

    A tensor may only stand for another, and FSDP frees storage under its views. Their address is
    then null, plus their offset.
    """
    itemsize = x.itemsize
    offset = x.storage_offset() * itemsize
    return bool(address > offset and offset + span * itemsize <= x.untyped_storage().nbytes())


def read(x: Any) -> Tensor:
    """Describe an object in host memory that has `__dlpack__`."""
    if x.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise TypeError("the array is not in host memory, nor on a CUDA GPU; copy it to the CPU")
    return export(x)


def export(x: Any, **options: Any) -> Tensor:
    """Describe what `x.__dlpack__` gives with these options, on any device."""
    try:
        capsule = x.__dlpack__(max_version=(lib.DL_MAJOR_VERSION, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = x.__dlpack__(**options)

    tensor, flags = _contents(capsule)
    if tensor.type_code == lib.DL_BOOL:
        dtype_name = "bool"
    elif tensor.type_code in _TYPE_NAMES and tensor.type_lanes == 1:
        dtype_name = f"{_TYPE_NAMES[tensor.type_code]}{tensor.type_bits}"
    elif tensor.type_code in _FLOAT8_NAMES and (tensor.type_bits, tensor.type_lanes) == (8, 1):
        dtype_name = _FLOAT8_NAMES[tensor.type_code]
    else:
        dtype_name = f"DLPack type {tensor.type_code}"
    axes = range(tensor.ndim)
    return Tensor(
        owner=capsule,
        address=int(ffi.cast("uintptr_t", tensor.data)) + tensor.byte_offset,
        dtype_name=dtype_name,
        shape=tuple(tensor.shape[axis] for axis in axes),
        strides=tuple(tensor.strides[axis] for axis in axes) if tensor.strides else None,
        read_only=bool(flags & (lib.DL_READ_ONLY | lib.DL_IS_COPIED)),
    )


def _contents(capsule: object) -> tuple[Any, int]:
    """Return the tensor and its flags. The capsule stays unconsumed, and so keeps the memory."""
    try:
        name = _capsule_name(capsule)
    except ValueError:
        raise TypeError(f"__dlpack__ gave a {type(capsule).__name__}, not a capsule") from None
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return ffi.cast("struct dl_tensor *", pointer), 0
    if name != b"dltensor_versioned":
        raise TypeError(f"__dlpack__ gave a capsule named {name!r}, which holds no unused tensor")
    managed = ffi.cast("struct dl_versioned_tensor *", pointer)
    if managed.major != lib.DL_MAJOR_VERSION:
        raise TypeError(
            f"the array comes in version {managed.major} of DLPack, and lpcoll reads version "
            f"{lib.DL_MAJOR_VERSION}; convert it to NumPy, torch or CuPy"
        )
    return managed.tensor, managed.flags
