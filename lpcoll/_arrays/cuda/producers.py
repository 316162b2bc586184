"""Describes other libraries' GPU arrays, each with the stream on which it is being made."""

import operator
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from _lpcoll import ffi, lib

from lpcoll._arrays import dlpack
from lpcoll._arrays.cuda.array import DeviceArray, dense_strides
from lpcoll._arrays.dtypes import dtype_code, storage_dtype
from lpcoll._errors import check

# The driver's handle for it, and its number in both protocols.
_LEGACY_DEFAULT_STREAM = 1
_DLPACK_DEVICES = (lib.DL_CUDA, lib.DL_CUDA_MANAGED)


def is_cupy_array(x: object) -> bool:
    """Tell without importing CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(x, cupy.ndarray)


def new_cupy_like(x: Any, outer: tuple[int, ...] = ()) -> Any:
    """Return an uninitialized CuPy array in C order, on the device of `x`."""
    with x.device:
        return sys.modules["cupy"].empty((*outer, *x.shape), x.dtype)


def describe(x: Any) -> DeviceArray | None:
    """Describe anything but a torch tensor, or return None if it is not on a GPU."""
    if is_cupy_array(x):
        return _from_cupy(x)
    interface = getattr(x, "__cuda_array_interface__", None)
    has_dlpack = hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in _DLPACK_DEVICES
    if interface is None:
        return _from_dlpack(x) if has_dlpack else None
    # DLPack is better where the interface names no stream, or no type.
    if has_dlpack and (interface.get("version", 0) < 3 or _is_untyped(interface)):
        return _from_dlpack(x)
    return _from_interface(x, interface)


def _is_untyped(interface: Any) -> bool:
    """ml_dtypes describes bfloat16 and float8 as plain bytes, but float8_e5m2 as "f1"."""
    typestr = interface.get("typestr", "")
    return bool("V" in typestr or typestr.endswith("f1"))


def from_torch(x: Any) -> DeviceArray:
    """Describe a CUDA tensor. Its own protocols refuse gradients, and other devices than the
    current one; and its interface has no stream."""
    torch = sys.modules["torch"]
    if torch.version.hip:
        raise TypeError("the tensor is on an AMD GPU, and lpcoll needs CUDA; pass tensor.cpu()")
    device = x.device.index
    array = _from_tensor(
        dlpack.read_torch(x), device, torch.cuda.current_stream(device).cuda_stream
    )
    return replace(array, new_like=lambda: from_torch(x.new_empty(x.shape)))


def _from_cupy(x: Any) -> DeviceArray:
    # Its interface would name the stream of the current device, which need not be the array's.
    cuda = sys.modules["cupy"].cuda
    if cuda.runtime.is_hip:
        raise TypeError("the array is on an AMD GPU, and lpcoll needs CUDA; pass array.get()")
    _check_byte_order(x.dtype)
    return DeviceArray(
        owner=x,
        device=x.device.id,
        address=x.data.ptr,
        dtype=dtype_code(x.dtype.name),
        shape=x.shape,
        strides=x.strides,
        stream=cuda.get_current_stream(x.device.id).ptr,
        new_like=lambda: _from_cupy(new_cupy_like(x)),
    )


def _check_byte_order(dtype: np.dtype[Any]) -> None:
    if not dtype.isnative:
        raise TypeError(f"a GPU array must have the native byte order, not {dtype.str}")


def _from_interface(x: Any, interface: Any) -> DeviceArray:
    try:
        address, read_only = interface["data"]
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
        # From version 3 on, no stream means that there is nothing to wait for.
        stream = interface.get("stream") if interface["version"] >= 3 else _LEGACY_DEFAULT_STREAM
        if len(strides) != len(shape) or (stream is not None and operator.index(stream) < 0):
            raise ValueError("its strides or its stream cannot be")
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(f"the array's __cuda_array_interface__ is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise TypeError("a mask cannot be reduced; pass the array's data")
    _check_byte_order(dtype)
    code = dtype_code(dtype.name)
    device = _device_of(address, shape)
    return DeviceArray(x, device, address, code, shape, strides, read_only, stream)


def _device_of(address: int, shape: tuple[int, ...]) -> int:
    device = ffi.new("int *")
    if 0 not in shape:  # or else the address may be null
        check(lib.lp_cuda_device_of(address, device))
    return int(device[0])


def _from_dlpack(x: Any) -> DeviceArray:
    # The producer makes the stream that is named wait for the array. lpcoll's own must never.
    tensor = dlpack.export(x, stream=_LEGACY_DEFAULT_STREAM)
    kind, device = x.__dlpack_device__()
    if kind == lib.DL_CUDA_MANAGED:  # DLPack puts all of it on device 0
        device = _device_of(tensor.address, tensor.shape)
    return _from_tensor(tensor, device, _LEGACY_DEFAULT_STREAM)


def _from_tensor(tensor: dlpack.Tensor, device: int, stream: int) -> DeviceArray:
    dtype = dtype_code(tensor.dtype_name)
    itemsize = storage_dtype(dtype).itemsize
    if tensor.strides is None:
        strides = dense_strides(tensor.shape, itemsize)
    else:
        strides = tuple(stride * itemsize for stride in tensor.strides)
    return DeviceArray(
        tensor.owner, device, tensor.address, dtype, tensor.shape, strides, tensor.read_only, stream
    )
