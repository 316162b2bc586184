"""Residuals from states in which all of a unit's parameters that shared a codec were one array.

Such a residual is added to the first gradient that comes, as a call would have done.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lpcoll._precision.setting import Setting
from lpcoll.torch._hooks.feedback import Feedback
from lpcoll.torch._hooks.gradients import KEY_SEPARATOR, Gradients
from lpcoll.torch._hooks.routes import Route
from lpcoll.torch._hooks.shards import Layout
from lpcoll.torch._hooks.stages import Stage

_Columns = dict[str, range]


class PackedResidual(NamedTuple):
    """Of the array that some columns of a buffer made, row after row."""

    key: str
    columns: list[range]
    route: Route
    scatters: bool
    """Whether the buffer has a row for each rank, or else only one."""

    def pay_out(self, feedback: Feedback, x: Tensor, op: str) -> None:
        """Add the residual, if a state has brought it, to a flat buffer that `op` will reduce."""
        share = self.route.share
        residual = feedback.take(share.mark(self.key))
        if residual is None:
            return
        places = torch.cat([torch.arange(c.start, c.stop, device=x.device) for c in self.columns])
        if self.scatters:
            rows = torch.tensor(self.route.members, device=x.device)
            places = (rows[:, None] * (len(x) // self.route.size) + places).view(-1)
        else:
            places = places[share.place * len(residual) :][: len(residual)]
        factor = share.parts if op == "avg" else 1  # the local group's mean comes first
        x[places] = (x[places] + factor * residual[: len(places)]).to(x.dtype)


def _by_codec(widths: Mapping[str, int], pinned: Mapping[str, Setting]) -> list[_Columns]:
    parts: dict[Setting | None, _Columns] = {}
    start = 0
    for name, width in widths.items():
        parts.setdefault(pinned.get(name), {})[name] = range(start, start + width)
        start += width
    return [*parts.values()]


def of_fsdp2(
    widths: Mapping[str, int], stage: Stage, pinned: Mapping[str, Setting]
) -> list[PackedResidual]:
    """A key listed the parameters, so one that was alone has kept its residual."""
    return [
        PackedResidual(
            KEY_SEPARATOR.join(name + stage.suffix for name in part),
            [*part.values()],
            stage.route,
            stage.scatters,
        )
        for part in _by_codec(widths, pinned)
        if len(part) > 1
    ]


def of_fsdp1(layout: Layout, stage: Stage, gradients: Gradients) -> list[PackedResidual]:
    """A key had the first parameter's name. `gradients` accepts these from now on."""
    route, height = stage.route, stage.route.size if stage.scatters else 1
    sizes = dict(zip(layout.names, layout.counts(range(height)), strict=True))
    parts = sorted(_by_codec(sizes, gradients.pinned), key=lambda p: sum(map(len, p.values())))
    found = []
    if stage.scatters:  # the largest part took the whole buffer, and the others were all-reduced
        row = range(sum(sizes.values()) // height)
        found.append(PackedResidual(next(iter(parts.pop())) + "@flat", [row], route, True))
    suffix = "@apart" if stage.scatters else "@replicas"
    found += [PackedResidual(next(iter(p)) + suffix, [*p.values()], route, False) for p in parts]
    for each in found:
        size = sum(map(len, each.columns)) * (height if each.scatters else 1)
        gradients.expect(each.key, size, route.share)
    return found
