"""Finds the parameters within flat buffers of shards, so that each can have its own codec.

A buffer has one row for each rank, and a row holds that rank's shard of each parameter in turn.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lpcoll._codec import Codec


@dataclass
class Part:
    """The parameters of one of FSDP's buffers that share a codec, and so a call."""

    names: list[str] = field(default_factory=list)
    columns: list[slice] = field(default_factory=list)

    @property
    def width(self) -> int:
        """Its values in each row."""
        return sum(columns.stop - columns.start for columns in self.columns)

    def pack(self, rows: Tensor) -> Tensor:
        """Return its columns side by side."""
        if self.width == rows.shape[1]:
            return rows
        return torch.cat([rows[:, columns] for columns in self.columns], dim=1)

    def room_for(self, rows: Tensor) -> Tensor:
        """Like `pack`, without the values."""
        return rows if self.width == rows.shape[1] else rows.new_empty(len(rows), self.width)


def unpack(parts: Sequence[Part], packed: Sequence[Tensor], rows: Tensor) -> None:
    """Put the columns of all parts back, in one copy."""
    if any(values is rows for values in packed):
        return
    pieces: dict[int, Tensor] = {}
    for part, values in zip(parts, packed, strict=True):
        split = values.split([columns.stop - columns.start for columns in part.columns], dim=1)
        pieces |= {
            c.start: piece for c, piece in zip(part.columns, split, strict=True) if piece.numel()
        }
    torch.cat([pieces[start] for start in sorted(pieces)], dim=1, out=rows)


def split_row(widths: Mapping[str, int], pinned: Mapping[str, Codec]) -> list[Part]:
    """Group by pinned codec, not by present one, so that residuals outlast a change of codec."""
    parts: dict[Codec | None, Part] = {}
    start = 0
    for name, width in widths.items():
        part = parts.setdefault(pinned.get(name), Part())
        part.names.append(name)
        adjoins = part.columns and part.columns[-1].stop == start
        part.columns.append(slice(part.columns.pop().start if adjoins else start, start + width))
        start += width
    return list(parts.values())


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
