"""One view of every kind of array that lpcoll takes: NumPy, torch, buffers and DLPack."""

import sys
from typing import Any, NamedTuple

import numpy as np
from _lpcoll import ffi, lib
from numpy.typing import NDArray

from lpcoll import _dlpack

DTYPES: dict[str, int] = {
    name: getattr(lib, f"LPCOLL_{name.upper()}")
    for name in (
        *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
    )
}
DTYPE_NAMES = {code: name for name, code in DTYPES.items()}
_NUMPY_DTYPES = {np.dtype(name): code for name, code in DTYPES.items() if name != "bfloat16"}


class Array(NamedTuple):
    """A caller's memory, which `values` keeps alive. NumPy lacks bfloat16, so that is uint16."""

    values: NDArray[Any]
    dtype: int

    @property
    def is_dense(self) -> bool:
        """Whether the core can use the memory as it lies."""
        flags = self.values.flags
        return flags.c_contiguous and flags.aligned and self.values.dtype.isnative

    def pointer(self) -> Any:
        """Return the address of a dense array, for the core."""
        return ffi.from_buffer(self.values)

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


def storage_dtype(dtype: int) -> np.dtype[Any]:
    """Return the NumPy type that `Array.values` has for one of the core's dtypes."""
    return np.dtype("uint16" if dtype == lib.LPCOLL_BFLOAT16 else DTYPE_NAMES[dtype])


def is_torch_tensor(x: object) -> bool:
    """Tell without importing torch: if it has not been imported, there are no tensors."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def plain_dtype(x: object) -> int | None:
    """Return the dtype of a NumPy array that the core can reduce in place as it is, or None."""
    return _NUMPY_DTYPES.get(x.dtype) if type(x) is np.ndarray and x.flags.carray else None


def view(x: Any) -> Array:
    """View `x` without copying it."""
    if type(x) is np.ndarray:
        return _from_numpy(x)
    if isinstance(x, np.ndarray):
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("a mask cannot be reduced; pass the array's filled() or its data")
        return _from_numpy(np.asarray(x))
    if is_torch_tensor(x):
        return _from_tensor(_describe_torch(x))
    try:
        buffer = memoryview(x)
    except (TypeError, ValueError, BufferError):
        if hasattr(x, "__dlpack__"):
            return _from_tensor(_dlpack.read(x))
        raise TypeError(
            "expected an array (NumPy, torch, or anything with the buffer protocol or DLPack), "
            f"not {type(x).__name__}"
        ) from None
    return _from_numpy(np.asarray(buffer))


def writable_view(x: Any, what: str = "out", advice: str = "pass a writable array") -> Array:
    """View `x` as the place for a result. `what` and `advice` go into the error."""
    array = view(x)
    values = array.values
    if not values.flags.writeable:
        raise ValueError(f"{what} is read-only; {advice}")
    if not values.flags.c_contiguous and _repeats_elements(values):
        raise ValueError(f"{what} has elements that share memory; {advice}")
    return array


def new_like(x: Any) -> Any:
    """Return an uninitialized array like `x`: a tensor for a torch tensor, or else NumPy's."""
    if is_torch_tensor(x):
        return x.new_empty(x.shape)
    if isinstance(x, np.ndarray):
        return np.empty(x.shape, x.dtype)
    array = view(x)
    return np.empty(array.values.shape, numpy_dtype(array.dtype))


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


def _unsupported(dtype_name: str) -> TypeError:
    return TypeError(f"arrays of {dtype_name} are not supported; use one of {', '.join(DTYPES)}")


def _from_numpy(x: NDArray[Any]) -> Array:
    code = _NUMPY_DTYPES.get(x.dtype)
    if code is not None:
        return Array(x, code)
    if x.dtype.name == "bfloat16":
        return Array(x.view(np.uint16), lib.LPCOLL_BFLOAT16)
    if x.dtype.name in DTYPES:  # in the other byte order
        return Array(x, DTYPES[x.dtype.name])
    raise _unsupported(x.dtype.name)


def _describe_torch(x: Any) -> _dlpack.Tensor:
    # Not x.numpy(): it refuses bfloat16, and for ever stops the storage from being resized.
    if not x.is_cpu:
        raise TypeError(f"the tensor is on {x.device}, not in host memory; pass tensor.cpu()")
    if x.layout is not sys.modules["torch"].strided or x.is_nested:
        raise TypeError("the tensor is sparse or nested; pass a dense one")
    if x.is_conj() or x.is_neg():
        raise ValueError("the tensor is a lazy view; pass tensor.resolve_conj().resolve_neg()")
    address = x.data_ptr()
    if not address and x.numel():
        raise TypeError(f"this {type(x).__name__} has no memory of its own; pass a plain tensor")
    name = str(x.dtype).removeprefix("torch.")
    owner = (x, x.untyped_storage())  # the storage too, in case the tensor is given another
    return _dlpack.Tensor(owner, address, name, tuple(x.shape), x.stride(), read_only=False)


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
    code = DTYPES.get(tensor.dtype_name)
    if code is None:
        raise _unsupported(tensor.dtype_name)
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
