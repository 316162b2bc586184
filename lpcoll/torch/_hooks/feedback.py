"""A model's residuals. On a GPU they are cleared and scaled there, with no word to the CPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lpcoll._feedback import ErrorFeedback

_ALIGNMENT = 16  # values, so that each residual can be read in whole vectors


class _Residual(NamedTuple):
    values: Tensor
    block: Tensor
    feedback: ErrorFeedback


class Feedback:
    """Residuals by key. Those that are made together share a block, which one kernel covers."""

    def __init__(self, grad_scaler: Any) -> None:
        self._grad_scaler = grad_scaler
        self._loss_scale: float | Tensor = 1.0  # the units of the residuals
        self._residuals: dict[str, _Residual] = {}
        self._loaded: dict[str, Tensor] = {}  # on the CPU, until a step shows where they belong
        self._paid_out: list[_Residual] = []  # another stream may be using them
        self._peaks: list[Tensor] = []  # of this step's results; finite if those are
        self._cleared: Tensor | bool = False

    def save(self) -> tuple[float, dict[str, Tensor]]:
        """Return the loss scale, and copies of the residuals on the CPU. It waits for the GPU."""
        held = {} if self._cleared else {key: r.values for key, r in self._residuals.items()}
        copies = {k: x.cpu() if x.is_cuda else x.clone() for k, x in (self._loaded | held).items()}
        return float(self._loss_scale), copies

    def load(self, loss_scale: float, residuals: Mapping[str, Tensor]) -> None:
        """Take what `save` returned."""
        self._loss_scale, self._loaded, self._residuals = loss_scale, dict(residuals), {}

    def reserve(self, counts: Mapping[str, int], like: Tensor) -> None:
        """Give the keys that have no residual one of so many zeros, on the device of `like`."""
        new = {key: count for key, count in counts.items() if key not in self._residuals}
        if not new:
            return
        widths = [-(-count // _ALIGNMENT) * _ALIGNMENT for count in new.values()]
        block = like.new_zeros(sum(widths), dtype=torch.float32)
        for (key, count), room in zip(new.items(), block.split(widths), strict=True):
            values = room[:count]
            self._residuals[key] = _Residual(values, block, ErrorFeedback._around(values))

    def of(self, key: str) -> ErrorFeedback:
        """Return a residual that was reserved."""
        return self._residuals[key].feedback

    def pay_out(self, key: str) -> ErrorFeedback | None:
        """Give up a residual, if there is one, to an exact call."""
        if key not in self._residuals:
            return None
        self._paid_out.append(self._residuals.pop(key))
        return self._paid_out[-1].feedback

    def take(self, key: str) -> Tensor | None:
        """The same, to a caller that adds it to a gradient itself."""
        return self._paid_out[-1].values if self.pay_out(key) else None

    def begin_step(self, like: Tensor) -> None:
        """Bring the residuals to the device and the units of this step's gradients."""
        self._peaks, self._cleared = [], False
        self.reserve({key: values.numel() for key, values in self._loaded.items()}, like)
        while self._loaded:
            key, values = self._loaded.popitem()
            self._residuals[key].values.copy_(values)
        if self._grad_scaler is not None:
            self._follow_loss_scale()

    def _follow_loss_scale(self) -> None:
        old, new = self._loss_scale, getattr(self._grad_scaler, "_scale", None)
        if new is not None and new.is_cuda:  # get_scale() would wait for it
            old = old if isinstance(old, Tensor) else new.new_full((), old)
            new = new.where(new > 0, old)
        else:
            old, new = float(old), float(self._grad_scaler.get_scale())
            if not new > 0 or new == old:
                return
        self._loss_scale, factor = new, new / old
        for block in self._blocks():
            block.mul_(factor).nan_to_num_(0, 0, 0)

    def note_results(self, results: Sequence[Tensor]) -> None:
        """Look for Inf and NaN in some of this step's reduced gradients."""
        results = [x for x in results if x.numel()]
        if results and results[0].is_cuda:
            self._peaks += torch._foreach_norm(results, math.inf)  # in one go
        else:  # a sum is far quicker there, and mostly finite
            self._peaks += (x.abs().max() for x in results if not x.sum().isfinite())

    def overflows(self, like: Tensor) -> Tensor:
        """Return the number of results that were not finite, on the device of `like`."""
        if not self._peaks:
            return like.new_zeros((), dtype=torch.int64)
        return torch.stack(self._peaks).isfinite().logical_not().sum()

    def end_step(self, overflows: Tensor) -> None:
        """A step that overflowed is skipped, so its rounding errors must not reach the next."""
        if overflows.is_cuda:
            self._cleared = overflows > 0
            for block in self._blocks():
                block.masked_fill_(self._cleared, 0)
        elif overflows:
            self._residuals.clear()
        self._paid_out, self._peaks = [], []

    def _blocks(self) -> list[Tensor]:
        return list({id(r.block): r.block for r in self._residuals.values()}.values())
