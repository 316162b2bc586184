"""Finds the parameters within flat buffers of shards, so that each can have its own codec.

A buffer has one row for each rank, and a row holds that rank's shard of each parameter in turn.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lpcoll._codec import Codec


@dataclass
class Part:
    """The parameters of one of FSDP2's buffers that share a codec, and so a call."""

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

    def unpack(self, packed: Tensor, rows: Tensor) -> None:
        """Put its columns back."""
        if packed is not rows:
            views = [rows[:, columns] for columns in self.columns]
            pieces = packed.split([view.shape[1] for view in views], dim=1)
            for view, piece in zip(views, pieces, strict=True):
                view.copy_(piece)


def split_row(widths: Mapping[str, int], pinned: Mapping[str, Codec]) -> list[Part]:
    """Group by pinned codec, not by present one, so that residuals outlast a change of codec."""
    parts: dict[Codec | None, Part] = {}
    start = 0
    for name, width in widths.items():
        part = parts.setdefault(pinned.get(name), Part())
        part.names.append(name)
        part.columns.append(slice(start, start + width))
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
        rows = tensors[first].new_zeros(self._height, sum(self._widths.values()), dtype=wide)
        for values, place in self._pairs(tensors, rows):
            place.copy_(values)
        return rows

    def unpack(self, rows: Tensor, tensors: Sequence[Tensor]) -> None:
        """Copy a buffer's values into the tensors."""
        for values, place in self._pairs(tensors, rows):
            values.copy_(place)

    def _pairs(self, tensors: Sequence[Tensor], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield views of equal shapes: of the rows that a tensor fills, and of what is left."""
        for index, columns in self.cells(rows).items():
            values, width = tensors[index], columns.shape[1]
            if width:
                full, rest = divmod(len(values), width)
                yield values[: full * width].view(full, width), columns[:full]
                if rest:
                    yield values[full * width :], columns[full, :rest]
