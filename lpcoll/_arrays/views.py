"""One view of every kind of array that lpcoll takes: NumPy, torch, buffers, DLPack and CUDA."""

import sys
from typing import Any, NamedTuple

import numpy as np
from _lpcoll import ffi, lib
from numpy.typing import NDArray

from lpcoll._arrays import dlpack as _dlpack
from lpcoll._arrays.cuda import memory as _memory
from lpcoll._arrays.cuda import producers as _producers
from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.dtypes import DTYPE_NAMES as DTYPE_NAMES
from lpcoll._arrays.dtypes import DTYPES as DTYPES
from lpcoll._arrays.dtypes import dtype_code
from lpcoll._arrays.dtypes import storage_dtype as storage_dtype

_NUMPY_DTYPES = {np.dtype(name): code for name, code in DTYPES.items() if name != "bfloat16"}


class Array(NamedTuple):
    """A caller's memory, which `values` keeps alive. NumPy lacks bfloat16, so that is uint16."""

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

    def dense(self) -> "Array":
        """Return this array if it is dense, or else a dense copy in logical C order."""
        if self.is_dense:
            return self
        copy = self.empty_like()
        copy.values[...] = self.values
        return copy

    def empty_like(self) -> "Array":
        """Return a new dense array of this shape and dtype."""
        return Array(np.empty(self.values.shape, storage_dtype(self.dtype)), self.dtype)

    def assign(self, source: "Array") -> None:
        """Copy a dense array of as many elements into this one."""
        self.values[...] = source.values.reshape(self.values.shape)


AnyArray = Array | DeviceArray


def is_torch_tensor(x: object) -> bool:
    """Tell without importing torch: if it has not been imported, there are no tensors."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def plain_dtype(x: object) -> int | None:
    """Return the dtype of a NumPy array that the core can reduce in place as it is, or None."""
    return _NUMPY_DTYPES.get(x.dtype) if type(x) is np.ndarray and x.flags.carray else None


def view(x: Any) -> Array:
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
        return _from_tensor(_dlpack.read_torch(x))
    try:
        buffer = memoryview(x)
    except (TypeError, ValueError, BufferError):
        if hasattr(x, "__dlpack__"):
            return _from_tensor(_dlpack.read(x))
        raise TypeError(
            "expected an array (NumPy, torch, CuPy, or anything with the buffer protocol or "
            f"DLPack), not {type(x).__name__}"
        ) from None
    return _from_numpy(np.asarray(buffer))


def anywhere(x: Any) -> AnyArray:
    """View an array on the host or a GPU without copying it. An empty one counts as the host's."""
    if isinstance(x, np.ndarray):
        return view(x)
    if is_torch_tensor(x):
        array = _producers.from_torch(x) if x.is_cuda else None
    else:
        array = x if isinstance(x, DeviceArray) else _producers.describe(x)
    if array is None:
        return view(x)
    return array if array.size else host_like(array)


def on_host(x: Any) -> Array:
    """View an array on the host, or copy one from a GPU."""
    array = anywhere(x)
    return array if isinstance(array, Array) else Array(_memory.download(array), array.dtype)


def host_like(array: AnyArray) -> Array:
    """Return a new dense array of this shape and dtype on the host."""
    return Array(np.empty(array.footprint().shape, storage_dtype(array.dtype)), array.dtype)


def dense_on_host(target: AnyArray) -> Array:
    """Return where the CPU is to write a result: the target itself, if that will do."""
    return target if isinstance(target, Array) and target.is_dense else host_like(target)


def deliver(target: AnyArray, dense: Array) -> None:
    """Copy what `dense_on_host` gave into its target."""
    if isinstance(target, DeviceArray):
        _memory.upload(target, dense.values)
    elif dense is not target:
        target.assign(dense)


def writable_view(x: Any, what: str = "out", advice: str = "pass a writable array") -> AnyArray:
    """View `x` as the place for a result. `what` and `advice` go into the error."""
    array = anywhere(x)
    values = array.footprint()
    if not values.flags.writeable:
        raise ValueError(f"{what} is read-only; {advice}")
    if not values.flags.c_contiguous and _repeats_elements(values):
        raise ValueError(f"{what} has elements that share memory; {advice}")
    return array


def new_like(x: Any) -> Any:
    """Return an uninitialized array like `x`: torch's or CuPy's for theirs, or else NumPy's."""
    if is_torch_tensor(x):
        return x.new_empty(x.shape)
    if isinstance(x, np.ndarray):
        return np.empty(x.shape, x.dtype)
    if _producers.is_cupy_array(x):
        return _producers.new_cupy_like(x)
    array = anywhere(x)
    return np.empty(array.footprint().shape, numpy_dtype(array.dtype))


def numpy_dtype(dtype: int) -> np.dtype[Any]:
    """Return the NumPy type that a user expects for one of the core's dtypes."""
    if dtype != lib.LPCOLL_BFLOAT16:
        return storage_dtype(dtype)
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("a NumPy array of bfloat16 needs the ml_dtypes package") from None
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def _from_numpy(x: NDArray[Any]) -> Array:
    code = _NUMPY_DTYPES.get(x.dtype)
    if code is not None:
        return Array(x, code)
    if x.dtype.name == "bfloat16":
        return Array(x.view(np.uint16), lib.LPCOLL_BFLOAT16)
    return Array(x, dtype_code(x.dtype.name))  # in the other byte order


class _Foreign:
    """Shows NumPy another library's memory, and keeps its owner alive."""

    def __init__(self, tensor: _dlpack.Tensor, dtype: np.dtype[Any]) -> None:
        self.owner = tensor.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, tensor.read_only),
            "typestr": dtype.str,
            "shape": tensor.shape,
            "strides": tensor.strides and tuple(s * dtype.itemsize for s in tensor.strides),
        }


def _from_tensor(tensor: _dlpack.Tensor) -> Array:
    code = dtype_code(tensor.dtype_name)
    if 0 in tensor.shape:  # its address may be null
        return Array(np.empty(tensor.shape, storage_dtype(code)), code)
    return Array(np.asarray(_Foreign(tensor, storage_dtype(code))), code)


def _repeats_elements(values: NDArray[Any]) -> bool:
    """Tell whether two indices reach one element, as in a broadcast or a sliding window."""
    reach = values.itemsize
    for stride, length in sorted(zip(map(abs, values.strides), values.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False
