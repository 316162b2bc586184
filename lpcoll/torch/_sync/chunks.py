"""A tensor as chunks of dense host memory, which is what the codec works on.

A chunk that is not such memory already, because it is strided, on a GPU, or has yet to be rounded,
passes through one small buffer. So no tensor is ever copied whole.
"""

import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from _lpcoll import ffi, lib

from lpcoll._arrays.dtypes import dtype_code
from lpcoll._atomic import Step

CHUNK_BYTES = 1 << 20  # part of the format

_FLOATS = {
    getattr(torch, name): dtype_code(name) for name in ("bfloat16", "float16", "float32", "float64")
}
# Copies go through integers: they keep every bit, and torch can copy them on any device.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Chunk(NamedTuple):
    """Dense host memory."""

    pointer: Any
    length: int  # in values
    dtype: int
    size: int  # in bytes

    def buffer(self) -> Any:
        """Return its bytes, without copying them."""
        return ffi.buffer(self.pointer, self.size)

    def fingerprint(self) -> int:
        """Return the hash by which a payload knows its base."""
        return int(lib.lp_fingerprint(self.pointer, self.size))


def new_staging(*, pinned: bool) -> torch.Tensor:
    """Return host memory for one chunk."""
    return torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether the core can read the tensor's memory."""
    return bool(tensor.is_cpu)


class Chunks:
    """The chunks of one tensor, in C order. With `rounded_to`, they can only be read."""

    def __init__(
        self, tensor: torch.Tensor, staging: torch.Tensor, rounded_to: torch.dtype | None = None
    ) -> None:
        rounds = rounded_to not in (None, tensor.dtype)
        dtype = rounded_to if rounded_to and rounds else tensor.dtype.to_real()
        self._value_bytes: int = dtype.itemsize
        real = _real_view(tensor)
        self.values = real if rounds else real.view(_INTEGERS[self._value_bytes])
        self._dtype = _FLOATS.get(dtype) or dtype_code(f"uint{8 * self._value_bytes}")
        self._staging = staging.view(dtype if rounds else self.values.dtype)
        self._size: int = CHUNK_BYTES // self._value_bytes
        self._total: int = self.values.numel()
        address = self.values.data_ptr()
        is_dense = self.values.is_contiguous() and address % self._value_bytes == 0
        self._is_staged = rounds or not is_dense or not is_on_host(self.values)
        self._address = self._staging.data_ptr() if self._is_staged else address

    def __len__(self) -> int:
        return math.ceil(self._total / self._size)

    def place(self, index: int) -> Chunk:
        """Return where a chunk is after `copy_in`, and until another takes the staging buffer."""
        address = self._address + (0 if self._is_staged else index * CHUNK_BYTES)
        length = min(self._size, self._total - index * self._size)
        return Chunk(ffi.cast("void *", address), length, self._dtype, length * self._value_bytes)

    def read(self, index: int) -> Chunk:
        """Return a chunk's values."""
        for step in self.copy_in(index):
            with torch.inference_mode():  # in which the buffer may have been made
                step()
        return self.place(index)

    def copy_in(self, index: int) -> list[Step]:
        """Return the steps that bring a chunk to its place."""
        return [_copy(*self._views(index))] if self._is_staged else []

    def copy_out(self, index: int) -> list[Step]:
        """Return the steps that bring it back to the tensor."""
        return [_copy(*reversed(self._views(index)))] if self._is_staged else []

    def _views(self, index: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return a chunk's parts in the staging buffer, and in the tensor."""
        start = index * self._size
        parts = list(_flat_slice(self.values, start, min(start + self._size, self._total)))
        if not is_on_host(self.values):  # so that a GPU rounds them itself, and sends half as much
            parts = [part.to(self._staging.dtype) for part in parts]
        staged, at = [], 0
        for part in parts:
            staged.append(self._staging[at : at + part.numel()].view(part.shape))
            at += part.numel()
        return staged, parts


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> Step:
    """Return a step whose result is false, as `run_until_error` needs. `copy_` waits for a GPU."""
    return partial(deque, map(torch.Tensor.copy_, targets, sources), 0)


def _real_view(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    return torch.view_as_real(plain) if plain.is_complex() else plain


def _flat_slice(x: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Yield views of `x` that together hold its elements from `start` to `stop`, in C order."""
    if x.is_contiguous() or x.dim() == 1:
        yield x.flatten()[start:stop]
        return
    row = math.prod(x.shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and stop - start >= row:
            yield x[index : stop // row]
            start = stop // row * row
        else:
            yield from _flat_slice(x[index], within, min(row, stop - index * row))
            start = (index + 1) * row
