"""The codec and the residual of each gradient, from step to step. DDP and FSDP2 share this."""

import zlib
from typing import Any

import torch
from _lpcoll import lib

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._feedback import ErrorFeedback
from lpcoll.torch._policy import EXACT
from lpcoll.torch._tally import Tally

KEY_SEPARATOR = "+"


class Gradients:
    """A key names what is reduced as one array: a parameter, or for FSDP2 several."""

    def __init__(
        self,
        codec: Codec,
        pinned: dict[str, Codec],
        warmup_steps: int,
        error_feedback: bool,
        grad_scaler: Any,
    ) -> None:
        self.codec = codec
        self.pinned = pinned
        self.error_feedback = error_feedback
        self.steps = 0
        self.loss_scale = 1.0  # the units of the residuals
        self.residuals: dict[str, ErrorFeedback] = {}
        self.residual_sizes: dict[str, int] = {}  # for each parameter that a key may name
        self.tally = Tally()
        self._warmup_steps = warmup_steps
        self._grad_scaler = grad_scaler

    @property
    def warming_up(self) -> bool:
        """Whether this step is still exact."""
        return self.steps < self._warmup_steps

    def codec_for(self, parameter: str) -> Codec:
        """Return a parameter's codec in this step."""
        return EXACT if self.warming_up else self.pinned.get(parameter, self.codec)

    def feedback_for(self, key: str, codec: Codec) -> ErrorFeedback | None:
        """Return the residual to pass along with `codec`, if any."""
        if codec == EXACT or not self.error_feedback:
            return self.residuals.pop(key, None)  # an exact call pays out what is left
        if key not in self.residuals:
            self.residuals[key] = ErrorFeedback()
        return self.residuals[key]

    def seed_next_call(self, comm: Communicator, key: str) -> None:
        """Tie random rounding to the step and the key: a resumed run has other call numbers."""
        lib.lp_comm_set_draw(comm._handle.comm, (self.steps + 1) << 32 | zlib.crc32(key.encode()))

    def check_residual(self, key: str, size: int) -> None:
        """Refuse a saved residual that does not fit this model."""
        names = [key] if key in self.residual_sizes else key.split(KEY_SEPARATOR)
        needed = sum(self.residual_sizes.get(name, 0) for name in names)
        if size != needed:
            raise ValueError(
                f"the state is another model's: it has a residual of {size} values for {key}, "
                f"and this model has {needed}"
            )

    def begin_step(self) -> None:
        """Bring the residuals to the units of this step's gradients."""
        scale = float(self._grad_scaler.get_scale()) if self._grad_scaler else self.loss_scale
        if scale > 0 and scale != self.loss_scale:
            for feedback in self.residuals.values():
                feedback.scale(scale / self.loss_scale)
            self.loss_scale = scale

    def end_step(self, overflowed: bool) -> None:
        """A step that overflowed is skipped, so its rounding errors must not reach the next."""
        if overflowed:
            self.residuals.clear()
        self.tally.end_step()
        self.steps += 1


def in_backward() -> bool:
    """Tell whether this thread is running a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def overflows(gradient: torch.Tensor) -> bool:
    """Tell whether a tensor holds an Inf or NaN, mostly without allocating."""
    return not (gradient.sum().isfinite() or gradient.isfinite().all())
