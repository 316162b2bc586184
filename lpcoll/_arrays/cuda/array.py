"""An array in a GPU's memory, and the allocation of one."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from _lpcoll import ffi, lib
from numpy.typing import NDArray

from lpcoll._arrays.dtypes import storage_dtype
from lpcoll._errors import last_error


class _Footprint(np.ndarray[Any, Any]):
    """Lets NumPy reason about addresses that the host cannot read, as printing would."""

    def __repr__(self) -> str:
        return f"<the addresses of a GPU array of shape {self.shape}>"

    __str__ = __repr__


@dataclass(frozen=True)
class DeviceArray:
    """Memory on GPU `device`, which `owner` keeps alive. Strides count bytes."""

    owner: object = field(repr=False)
    device: int
    address: int
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read_only: bool = False
    stream: int | None = None
    """The stream whose work so far comes before lpcoll's use of the array."""
    new_like: "Callable[[], DeviceArray] | None" = field(default=None, repr=False)
    """Allocates through the array's own library, whose cache may hold all the free memory."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return storage_dtype(self.dtype).itemsize

    @cached_property
    def is_dense(self) -> bool:
        """Whether the core can use the memory as it lies."""
        flags = self.footprint().flags
        return flags.c_contiguous and flags.aligned

    def pointer(self) -> Any:
        """Return the address, for the core."""
        return ffi.cast("void *", self.address)

    def footprint(self) -> NDArray[Any]:
        """Return an array with the same addresses, which must not be read."""
        return self._footprint

    @cached_property
    def _footprint(self) -> NDArray[Any]:
        interface = {
            "version": 3,
            "data": (self.address or self.itemsize, self.read_only),  # NumPy refuses a null one
            "typestr": storage_dtype(self.dtype).str,
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Footprint)

    def empty_like(self) -> "DeviceArray":
        """Return a new dense array of this shape and dtype."""
        return self.new_like() if self.new_like else empty(self.shape, self.dtype, self.device)

    def flat(self, start: int, stop: int) -> "DeviceArray":
        """Return a run of a dense array's elements."""
        address = self.address + start * self.itemsize
        return replace(
            self, address=address, shape=(stop - start,), strides=(self.itemsize,), new_like=None
        )


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return the strides of C order."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def empty(shape: Sequence[int], dtype: int, device: int = 0) -> DeviceArray:
    """Return an uninitialized array that only lpcoll uses, without the help of any library."""
    itemsize = storage_dtype(dtype).itemsize
    owner, address = None, 0
    if size := math.prod(shape):
        try:
            owner = _allocate(device, size * itemsize)
        except MemoryError:
            _release_caches(device)
            owner = _allocate(device, size * itemsize)
        address = int(ffi.cast("uintptr_t", owner))
    return DeviceArray(owner, device, address, dtype, tuple(shape), dense_strides(shape, itemsize))


def _allocate(device: int, size: int) -> Any:
    memory = ffi.new("void **")
    if result := lib.lp_cuda_allocate(device, size, memory):
        error = last_error(result)
        raise MemoryError(error) if "CUDA_ERROR_OUT_OF_MEMORY" in str(error) else error
    return ffi.gc(memory[0], partial(lib.lp_cuda_free, device))


def _release_caches(device: int) -> None:
    """torch and CuPy keep what their arrays have freed, which may be all the memory there is."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        with cupy.cuda.Device(device):
            cupy.get_default_memory_pool().free_all_blocks()
