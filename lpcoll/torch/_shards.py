"""Finds the parameters within FSDP2's flat buffers, so that each can have its own codec.

A buffer has one row for each rank, and a row holds that rank's shard of each parameter in turn.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lpcoll._codec import Codec


@dataclass
class Part:
    """The parameters of a buffer that share a codec, and so a call."""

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
