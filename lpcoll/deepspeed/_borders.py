"""Finds the parameters within the flat buffers that DeepSpeed sums.

Each function returns the *pieces* of a buffer: in order, a parameter and how many of its values
follow. The parameter is None where it cannot be told.
"""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Pieces = list[tuple[Tensor | None, int]]

_ATTRIBUTES = ("grad", "grad_accum")


class _Extent(NamedTuple):
    start: int
    end: int
    parameter: Tensor


class Extents:
    """Where some parameters' gradients lie in memory."""

    def __init__(self, gradients: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        extents = [
            _Extent(x.data_ptr(), x.data_ptr() + x.nbytes, parameter)
            for parameter, x in gradients
            if x is not None and not x.is_sparse and x.numel()
        ]
        self._extents = sorted(extents, key=lambda extent: extent.start)
        self._ends = [extent.end for extent in self._extents]

    @classmethod
    def of_model(cls, parameters: Iterable[Tensor], optimizer: Any) -> "Extents":
        """In each place where a parameter's own gradient may be."""
        gradients = [(p, getattr(p, name, None)) for p in parameters for name in _ATTRIBUTES]
        wide = getattr(optimizer, "fp32_groups_gradients", ())  # the bfloat16 optimizer's
        for group, views in zip(getattr(optimizer, "bf16_groups", ()), wide, strict=False):
            gradients += zip(group, views, strict=True)
        return cls(gradients)

    @classmethod
    def of_bucket(cls, bucket: Tensor, parameters: Sequence[Tensor]) -> "Extents":
        """End to end in a flat buffer."""
        sizes = [*map(size_of, parameters)]
        fits = sum(sizes) == bucket.numel()
        return cls(zip(parameters, bucket.split(sizes), strict=True) if fits else ())

    def pieces(self, tensors: Iterable[Tensor]) -> Pieces:
        """Of tensors that are flattened into one. Padding counts with what comes before it."""
        pieces: Pieces = []
        for x in tensors:
            at, end, parameter = x.data_ptr(), x.data_ptr() + x.nbytes, None
            for extent in self._extents[bisect.bisect_right(self._ends, at) :]:
                if extent.start >= end:
                    break
                _append(pieces, parameter, max(extent.start - at, 0) // x.itemsize)
                at, parameter = max(at, extent.start), extent.parameter
            _append(pieces, parameter, (end - at) // x.itemsize)
        return pieces


def _append(pieces: Pieces, parameter: Tensor | None, count: int) -> None:
    if pieces and pieces[-1][0] is parameter:  # DeepSpeed cuts one where its owner changes
        count += pieces.pop()[1]
    if count:
        pieces.append((parameter, count))


def side_by_side(parameters: Iterable[Tensor], ranks: int) -> Pieces:
    """Of each rank's row in stage 3's reduce-scatter."""
    return [(parameter, -(-size_of(parameter) // ranks)) for parameter in parameters]


def size_of(parameter: Tensor) -> int:
    """Return the values of the whole, of which stage 3 leaves none in the parameter itself."""
    return int(getattr(parameter, "ds_numel", parameter.numel()))
