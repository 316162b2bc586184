"""The codec and the residual of each gradient, from step to step. DDP and FSDP share this."""

import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lpcoll._codec import Codec, traits
from lpcoll._feedback import ErrorFeedback
from lpcoll._precision import widths
from lpcoll._precision.alarm import Alarm
from lpcoll._precision.monitor import Monitor
from lpcoll._precision.setting import Auto, Setting
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._hooks.counters import Counters
from lpcoll.torch._hooks.feedback import Feedback

KEY_SEPARATOR = "+"
_FIX = "use more bits or codec 'auto', or pass overrides={{{name!r}: 'auto'}} for it alone"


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
    """A key names what is reduced as one array: a parameter, or in earlier states several."""

    def __init__(
        self,
        codec: Setting,
        pinned: dict[str, Setting],
        warmup_steps: int,
        error_feedback: bool,
        grad_scaler: Any,
    ) -> None:
        self.codec = codec
        self.pinned = pinned
        self.error_feedback = error_feedback
        self.steps = 0
        self.feedback = Feedback(grad_scaler)
        self.counters = Counters(Monitor(Alarm(_FIX), error_feedback=error_feedback))
        self._warmup_steps = warmup_steps
        self._sizes: dict[str, int] = {}
        self._shares: dict[str, Share] = {}
        self._checks: list[tuple[str, Callable[[Codec], None]]] = []

    @property
    def warming_up(self) -> bool:
        """Whether this step is still exact."""
        return self.steps < self._warmup_steps

    @property
    def monitor(self) -> Monitor:
        """Gives the codec that a setting stands for. Loading a state replaces it."""
        return self.counters.monitor

    @property
    def has_auto(self) -> bool:
        """Whether any parameter may be under `auto`."""
        return any(isinstance(each, Auto) for each in (self.codec, *self.pinned.values()))

    def setting_for(self, parameter: str) -> Setting:
        """Return a parameter's codec in this step, or `auto`."""
        return EXACT if self.warming_up else self.pinned.get(parameter, self.codec)

    def feedback_for(
        self, arrays: Mapping[str, tuple[int, Codec]], like: Tensor
    ) -> dict[str, ErrorFeedback | None]:
        """Return the residual to pass, if any, for each key's count of values and codec."""
        if not self.error_feedback:
            return dict.fromkeys(arrays)
        lossy = {key: count for key, (count, codec) in arrays.items() if not traits(codec).lossless}
        self.feedback.reserve(lossy, like)
        return {k: self.feedback.of(k) if k in lossy else self.feedback.pay_out(k) for k in arrays}

    def nonce(self, key: str) -> int:
        """Tie random rounding to the step and the key: a resumed run has other call numbers."""
        return (self.steps + 1) << 32 | zlib.crc32(key.encode())

    def require(self, parameter: str, check: Callable[[Codec], None]) -> None:
        """Have `check` accept each codec of a parameter, now and whenever the model's changes."""
        self._checks.append((parameter, check))
        check(widths.first_codec(self.pinned.get(parameter, self.codec)))
        if self.warming_up:
            check(EXACT)

    def checked(self, codec: Setting) -> Setting:
        """Return a new codec for the model, unless its routes refuse it."""
        for parameter, check in self._checks:
            check(widths.first_codec(self.pinned.get(parameter, codec)))
        return codec

    def expect(self, name: str, size: int, share: Share) -> None:
        """Note a parameter that a key may name, and its values in a whole array."""
        self._sizes[name], self._shares[name] = size, share

    def owns_residual(self, key: str, size: int) -> bool:
        """Tell whether a saved residual is of this rank's share. Refuse another model's."""
        whole, share = _unmark(key)
        names = [whole] if whole in self._sizes else whole.split(KEY_SEPARATOR)
        if any(self._shares.get(name, share) != share for name in names):
            return False
        needed = share.of(sum(self._sizes.get(name, 0) for name in names))
        if size != needed:
            raise ValueError(
                f"the state is another model's: it has a residual of {size} values for {key}, "
                f"and this model has {needed}"
            )
        return True

    def begin_step(self, like: Tensor) -> None:
        """Begin a step whose gradients are on the device of `like`."""
        self.monitor.abandon_step()
        if self.error_feedback:
            self.feedback.begin_step(like)

    def end_step(self, overflows: Tensor | None, is_whole: bool = True) -> None:
        """End a step. Under error feedback, `overflows` is 0 on all ranks or on none.

        Unless it `is_whole`, a later one finishes its reduction, and is measured for both.
        """
        if overflows is not None:
            self.feedback.end_step(overflows)
        self.counters.end_step()
        self.steps += 1
        if is_whole:
            self.monitor.end_step()  # last, since its warning may be an error


def in_backward() -> bool:
    """Tell whether this thread is running a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)
