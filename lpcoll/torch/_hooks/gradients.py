"""The codec and the residual of each gradient, from step to step. DDP and FSDP2 share this."""

import re
import zlib
from typing import Any, NamedTuple

import torch

from lpcoll._codec import Codec, traits
from lpcoll._communicator import Communicator
from lpcoll._feedback import ErrorFeedback
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._hooks.counters import Counters

KEY_SEPARATOR = "+"


class Share(NamedTuple):
    """The one of equal parts of every gradient that this rank sends, and has residuals for."""

    place: int
    parts: int

    def of(self, count: int) -> int:
        """Return its values, padding included, in an array of `count`."""
        return -(-count // self.parts)

    def mark(self, key: str) -> str:
        """Return the key of its residual."""
        return key if self.parts == 1 else f"{key}@shard{self.place}/{self.parts}"


WHOLE = Share(0, 1)


def _unmark(key: str) -> tuple[str, Share]:
    match = re.fullmatch(r"(.*)@shard(\d+)/([1-9]\d*)", key)
    return (match[1], Share(int(match[2]), int(match[3]))) if match else (key, WHOLE)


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
        self.counters = Counters()
        self._warmup_steps = warmup_steps
        self._grad_scaler = grad_scaler if error_feedback else None  # asking it waits for the GPU
        self._sizes: dict[str, int] = {}
        self._shares: dict[str, Share] = {}

    @property
    def warming_up(self) -> bool:
        """Whether this step is still exact."""
        return self.steps < self._warmup_steps

    def codec_for(self, parameter: str) -> Codec:
        """Return a parameter's codec in this step."""
        return EXACT if self.warming_up else self.pinned.get(parameter, self.codec)

    def feedback_for(self, key: str, codec: Codec) -> ErrorFeedback | None:
        """Return the residual to pass along with `codec`, if any."""
        if traits(codec).lossless or not self.error_feedback:
            return self.residuals.pop(key, None)  # an exact call pays out what is left
        if key not in self.residuals:
            self.residuals[key] = ErrorFeedback()
        return self.residuals[key]

    def seed_next_call(self, comm: Communicator, key: str) -> None:
        """Tie random rounding to the step and the key: a resumed run has other call numbers."""
        comm._handle.set_nonce((self.steps + 1) << 32 | zlib.crc32(key.encode()))

    def expect(self, name: str, size: int, share: Share) -> None:
        """Note a parameter that a key may name, and its values in a whole array."""
        self._sizes[name], self._shares[name] = size, share

    def owns_residual(self, key: str, size: int) -> bool:
        """Tell whether a saved residual is of this rank's share. Refuse another model's."""
        whole, share = _unmark(key)
        names = [whole] if whole in self._sizes else whole.split(KEY_SEPARATOR)
        needed = share.of(sum(self._sizes.get(name, 0) for name in names))
        if size != needed:
            raise ValueError(
                f"the state is another model's: it has a residual of {size} values for {key}, "
                f"and this model has {needed}"
            )
        return all(self._shares.get(name) == share for name in names)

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
        self.counters.end_step()
        self.steps += 1


def in_backward() -> bool:
    """Tell whether this thread is running a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def overflows(gradient: torch.Tensor) -> bool:
    """Tell whether a tensor holds an Inf or NaN, mostly without allocating."""
    return not (gradient.sum().isfinite() or gradient.isfinite().all())
