"""Finds the parameters within flat buffers of shards, so that each is an array of its own.

A buffer has one row for each rank, and a row holds that rank's shard of each parameter in turn.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Layout(NamedTuple):
    """The parameters in one of FSDP's buffers.

    Attributes:
        widths: their values in a row: by parameter, or by row and parameter if the rows differ.
    """

    names: list[str]
    widths: NDArray[np.int64]

    @classmethod
    def side_by_side(cls, widths: Mapping[str, int]) -> "Layout":
        """FSDP2's, in which every row has so many values of each."""
        return cls([*widths], np.array([*widths.values()], np.int64))

    @classmethod
    def end_to_end(cls, sizes: Mapping[str, int], height: int) -> "Layout":
        """FSDP1's, in which whole parameters of these sizes fill one row after the other."""
        borders = np.cumsum([0, *sizes.values()])
        width = borders[-1] // height
        within = borders - width * np.arange(height)[:, None]
        return cls([*sizes], np.diff(within.clip(0, width)))

    def row(self, rank: int) -> "Layout":
        """Return the parameters of which one row has values."""
        widths = self.widths if self.widths.ndim == 1 else self.widths[rank]
        return self.side_by_side({n: w for n, w in zip(self.names, widths, strict=True) if w})

    def counts(self, ranks: Sequence[int]) -> list[int]:
        """Return each parameter's values in the rows of some ranks."""
        is_even = self.widths.ndim == 1
        counts = self.widths * len(ranks) if is_even else self.widths[list(ranks)].sum(axis=0)
        return [*map(int, counts)]


class Table:
    """Lays some flat tensors of one dtype out as such a buffer. They are known by their indices."""

    def __init__(self, counts: Mapping[int, int], dtype: torch.dtype, height: int) -> None:
        self.dtype = dtype
        self._height = height
        self._widths = {index: -(-count // height) for index, count in counts.items()}

    @classmethod
    def by_dtype(cls, tensors: Sequence[Tensor], height: int) -> list["Table"]:
        """Return tables that together hold all of `tensors`."""
        counts: dict[torch.dtype, dict[int, int]] = {}
        for index, tensor in enumerate(tensors):
            counts.setdefault(tensor.dtype, {})[index] = tensor.numel()
        return [cls(each, dtype, height) for dtype, each in counts.items()]

    def cells(self, rows: Tensor) -> dict[int, Tensor]:
        """Return each tensor's columns of a buffer, or of one row."""
        return dict(zip(self._widths, rows.split([*self._widths.values()], dim=-1), strict=True))

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return a new buffer, padded with zeros, and wide enough to add up 16-bit values in."""
        first, wide = next(iter(self._widths)), torch.promote_types(self.dtype, torch.float32)
        rows = tensors[first].new_empty(self._height, sum(self._widths.values()), dtype=wide)
        if filled := [tensors[index] for index, width in self._widths.items() if width]:
            torch._chunk_cat(filled, 0, self._height, out=rows)  # FSDP2's own copy, in one kernel
        return rows

    def unpack(self, rows: Tensor, tensors: Sequence[Tensor]) -> None:
        """Copy a buffer's values into the tensors: in one kernel, and one for those it pads."""
        widths = {index: width for index, width in self._widths.items() if width}
        places, targets, padded = [], [], []
        for index, width in widths.items():
            place = tensor = tensors[index]
            if len(tensor) < self._height * width:
                place = rows.new_empty(self._height * width)
                targets.append(tensor)
                padded.append(place[: len(tensor)])
            places.append(place.view(self._height, width))
        if places:
            torch.split_with_sizes_copy(rows, [*widths.values()], dim=1, out=places)
        if targets:
            torch._foreach_copy_(targets, padded)
