"""What a call does on a GPU, besides the collective: streams to follow, and copies around it."""

import math
from typing import Any

from _lpcoll import ffi, lib
from numpy.typing import NDArray

from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._callbacks import new_options
from lpcoll._errors import check

_LARGEST_ITEM = 16
_TIMEOUT = 1800.0  # as a communicator's


class DeviceOp:
    """Collects a call's needs on one GPU, and keeps their memory alive.

    Nothing runs, or waits, until the call does.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self._streams: set[int] = set()
        self._before: list[dict[str, Any]] = []
        self._after: list[dict[str, Any]] = []
        self._alive: list[object] = []

    @property
    def has_moves(self) -> bool:
        """Whether anything is to be copied or cleared."""
        return bool(self._before or self._after)

    def follow(self, array: DeviceArray) -> None:
        """Have the call wait for the work that makes `array`."""
        if array.device != self.device:
            raise ValueError(
                f"the arrays are on GPUs {self.device} and {array.device}; those of one call must "
                "be on one GPU, so make a call for each"
            )
        if array.stream is not None:
            self._streams.add(array.stream)
        self._alive.append(array)

    def gather(self, source: DeviceArray, dense: DeviceArray | None = None) -> DeviceArray:
        """Return `dense`, or a new array, to be filled from `source` before the call."""
        dense = dense or source.empty_like()
        self._add_strided(self._before, lib.LP_CUDA_GATHER, dense, source)
        return dense

    def scatter(self, target: DeviceArray, dense: DeviceArray) -> None:
        """Copy a dense array into `target` after the call."""
        self._add_strided(self._after, lib.LP_CUDA_SCATTER, dense, target)

    def clear(self, dense: DeviceArray) -> None:
        """Fill an array with zeros before the call."""
        self._add(self._before, lib.LP_CUDA_CLEAR, dense)

    def upload(self, dense: DeviceArray, source: NDArray[Any]) -> None:
        """Fill an array from a contiguous one of the same size before the call."""
        self._add(self._before, lib.LP_CUDA_UPLOAD, dense, other=ffi.from_buffer(source))

    def download(self, target: NDArray[Any], dense: DeviceArray) -> None:
        """The reverse, after the call."""
        self._add(self._after, lib.LP_CUDA_DOWNLOAD, dense, other=ffi.from_buffer(target))

    def seal(self) -> Any:
        """Mark how far the streams have to come, and return the core's `lp_device_op`."""
        streams, moves = list(self._streams), self._before + self._after
        made = ffi.new("struct lp_device_op **")
        check(
            lib.lp_device_op_create(
                self.device, streams, len(streams), moves, len(self._before), len(moves), made
            )
        )
        device_op = ffi.gc(made[0], lib.lp_device_op_free)
        self._alive.append(device_op)
        return device_op

    def run(self) -> None:
        """Make the copies now, with no call between them."""
        check(lib.lp_device_op_run(self.seal(), lone_options()))

    def _add(
        self, moves: list[dict[str, Any]], motion: int, dense: DeviceArray, **fields: Any
    ) -> None:
        self.follow(dense)
        if size := dense.size * dense.itemsize:
            moves.append({"motion": motion, "dense": dense.pointer(), "bytes": size, **fields})

    def _add_strided(
        self, moves: list[dict[str, Any]], motion: int, dense: DeviceArray, other: DeviceArray
    ) -> None:
        self.follow(other)
        item, axes = _simplest_axes(other, dense.address)
        shape, strides = zip(*axes, strict=True)
        layout = {"item_bytes": item, "axes": len(axes), "shape": shape, "strides": strides}
        self._add(moves, motion, dense, other=other.pointer(), **layout)


def lone_options() -> Any:
    """Return the core's options for work on a GPU outside any communicator."""
    return new_options(timeout=_TIMEOUT)


def _simplest_axes(array: DeviceArray, other_address: int) -> tuple[int, list[tuple[int, int]]]:
    """Return the array as the widest aligned items, on the fewest axes of (length, stride)."""
    axes: list[tuple[int, int]] = []  # from the innermost, outside a run of adjacent bytes
    run = array.itemsize
    for length, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        if not axes and stride == run:
            run *= length
        elif axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        elif length > 1:
            axes.append((length, stride))
    item = math.gcd(_LARGEST_ITEM, run, array.address, other_address, *(s for _, s in axes))
    if run > item or not axes:
        axes.insert(0, (run // item, item))
    return item, axes[::-1]
