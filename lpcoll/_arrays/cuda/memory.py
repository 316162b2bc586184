"""The GPUs of this host, and copies to and from them that wait until they are done."""

from typing import Any

import numpy as np
from _lpcoll import ffi, lib
from numpy.typing import NDArray

from lpcoll._arrays.cuda.array import DeviceArray, empty
from lpcoll._arrays.cuda.device_op import DeviceOp
from lpcoll._arrays.dtypes import storage_dtype
from lpcoll._errors import check

__all__ = ["device_count", "device_name", "download", "empty", "upload"]


def device_count() -> int:
    """Return the number of GPUs, or raise `lpcoll.Error` with the reason why there is none."""
    count = ffi.new("int *")
    check(lib.lp_cuda_device_count(count))
    return int(count[0])


def device_name(device: int) -> str:
    """Return the name of a GPU's model."""
    name = ffi.new("char[128]")
    check(lib.lp_cuda_device_name(device, name, len(name)))
    return str(ffi.string(name).decode(errors="replace"))


def download(source: DeviceArray) -> NDArray[Any]:
    """Return a copy on the host, as the array's `storage_dtype`."""
    values = np.empty(source.shape, storage_dtype(source.dtype))
    if values.size:
        device_op = DeviceOp(source.device)
        device_op.download(values, source if source.is_dense else device_op.gather(source))
        device_op.run()
    return values


def upload(target: DeviceArray, source: NDArray[Any]) -> None:
    """Copy the bytes of as many elements, in C order."""
    if (source.size, source.itemsize) != (target.size, target.itemsize):
        raise ValueError(f"{source.size} {source.dtype} do not fill {target}")
    if source.size:
        device_op = DeviceOp(target.device)
        dense = target if target.is_dense else target.empty_like()
        device_op.upload(dense, np.ascontiguousarray(source).view(storage_dtype(target.dtype)))
        if dense is not target:
            device_op.scatter(target, dense)
        device_op.run()
