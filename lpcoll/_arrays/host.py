"""Arrays in host memory: NumPy's, torch's, and those with the buffer protocol or DLPack."""

import sys
from typing import Any, NamedTuple

import numpy as np
from _lpcoll import ffi
from numpy.typing import NDArray

from lpcoll._arrays import dlpack
from lpcoll._arrays.dtypes import DTYPES, STORED_AS, dtype_code, storage_dtype

NUMPY_DTYPES = {np.dtype(name): code for name, code in DTYPES.items() if name not in STORED_AS}


class HostArray(NamedTuple):
    """A caller's memory, which `values` keeps alive, as the `storage_dtype` of `dtype`."""

    values: NDArray[Any]
    dtype: int

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.values.size

    @property
    def is_dense(self) -> bool:
        """Whether the core can use the memory as it lies."""
        flags = self.values.flags
        return flags.c_contiguous and flags.aligned and self.values.dtype.isnative

    def pointer(self) -> Any:
        """Return the address of a dense array, for the core."""
        return ffi.from_buffer(self.values)

    def footprint(self) -> NDArray[Any]:
        """Return an array with the same addresses."""
        return self.values

    def dense(self) -> "HostArray":
        """Return this array if it is dense, or else a dense copy in logical C order."""
        if self.is_dense:
            return self
        copy = self.empty_like()
        copy.values[...] = self.values
        return copy

    def empty_like(self) -> "HostArray":
        """Return a new dense array of this shape and dtype."""
        return HostArray(np.empty(self.values.shape, storage_dtype(self.dtype)), self.dtype)


def is_torch_tensor(x: object) -> bool:
    """Tell without importing torch: if it has not been imported, there are no tensors."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def view(x: Any) -> HostArray:
    """View an array in host memory without copying it."""
    if type(x) is np.ndarray:
        return _from_numpy(x)
    if isinstance(x, np.ndarray):
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("a mask cannot be reduced; pass the array's filled() or its data")
        return _from_numpy(np.asarray(x))
    if is_torch_tensor(x):
        if not x.is_cpu:
            raise TypeError(f"the tensor is on {x.device}, not in host memory; pass tensor.cpu()")
        return _from_tensor(dlpack.read_torch(x))
    try:
        buffer = memoryview(x)
    except (TypeError, ValueError, BufferError):
        if hasattr(x, "__dlpack__"):
            return _from_tensor(dlpack.read(x))
        raise TypeError(
            "expected an array (NumPy, torch, CuPy, or anything with the buffer protocol or "
            f"DLPack), not {type(x).__name__}"
        ) from None
    return _from_numpy(np.asarray(buffer))


def _from_numpy(x: NDArray[Any]) -> HostArray:
    code = NUMPY_DTYPES.get(x.dtype)
    if code is not None:
        return HostArray(x, code)
    code = dtype_code(x.dtype.name)  # one of ml_dtypes', or in the other byte order
    return HostArray(x.view(storage_dtype(code).newbyteorder(x.dtype.byteorder)), code)


class _Foreign:
    """Shows NumPy another library's memory, and keeps its owner alive."""

    def __init__(self, tensor: dlpack.Tensor, dtype: np.dtype[Any]) -> None:
        self.owner = tensor.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, tensor.read_only),
            "typestr": dtype.str,
            "shape": tensor.shape,
            "strides": tensor.strides and tuple(s * dtype.itemsize for s in tensor.strides),
        }


def _from_tensor(tensor: dlpack.Tensor) -> HostArray:
    code = dtype_code(tensor.dtype_name)
    if 0 in tensor.shape:  # its address may be null
        return HostArray(np.empty(tensor.shape, storage_dtype(code)), code)
    return HostArray(np.asarray(_Foreign(tensor, storage_dtype(code))), code)
