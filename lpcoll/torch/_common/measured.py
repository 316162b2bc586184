"""All-reduces on a communicator that a monitor follows, for adapters that have no routes."""

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from lpcoll import _exchange
from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._operands import Feedback
from lpcoll._precision.monitor import Monitor, Tracked, known
from lpcoll._precision.report import Report
from lpcoll._precision.setting import Auto, Setting
from lpcoll._request import Request
from lpcoll._submit import BLOCKING, NONBLOCKING, submit_any
from lpcoll.torch._common.policy import EXACT, EXACT_BELOW
from lpcoll.torch._common.rider import Rider, measured
from lpcoll.torch._common.stats import StepStats


def default_codec(setting: Setting) -> Codec:
    """Return the codec for a communicator's other calls."""
    return setting if isinstance(setting, Codec) else EXACT


class MeasuredSteps:
    """Steps of one or more calls. A setting applies where a communicator's default codec would."""

    def __init__(
        self,
        comm: Communicator,
        setting: Setting,
        op: str,
        error_feedback: bool,
        coded_if_small: Container[str] = (),
    ) -> None:
        self.is_auto = isinstance(setting, Auto)
        self.monitor = Monitor(error_feedback=error_feedback)
        self._comm, self._op, self._coded_if_small = comm, op, coded_if_small
        self._setting = setting if op in ("sum", "avg") else EXACT
        self._rider: Rider | None = None

    def track(self, name: str, like: Tensor) -> tuple[int, Setting]:
        """Describe an array, and return its index in the monitor and its setting."""
        values, bits = like.numel() * (1 + like.is_complex()), 8 * like.dtype.to_real().itemsize
        index = self.monitor.track(Tracked(name, values, bits, self._comm.size))
        is_exact = values < EXACT_BELOW and name not in self._coded_if_small
        return index, EXACT if is_exact else self._setting

    def move_to(self, comm: Communicator, *, restart: bool) -> None:
        """Go on with another communicator. Unless all its ranks share one history, `restart`."""
        if restart or comm.size != self._comm.size:
            self.monitor = self.monitor.restored(None, comm.rank, comm.size)
        self._comm = comm

    def run(self, arrays: Mapping[str, Tensor], feedback: Feedback, nonce: int = 0) -> None:
        """Reduce some arrays in place. A `nonce` stands for the call's number in rounding."""
        self._submit(arrays, feedback, BLOCKING, nonce)

    def start(self, arrays: Mapping[str, Tensor], feedback: Feedback) -> Request:
        """Start that."""
        request: Request = self._submit(arrays, feedback, NONBLOCKING)
        return request

    def _submit(
        self, arrays: Mapping[str, Tensor], feedback: Feedback, blocking: bool, nonce: int = 0
    ) -> Any:
        """The previous step's measures ride in a step's first call."""
        monitor, handle = self.monitor, self._comm._handle
        settings = dict(self.track(name, x) for name, x in arrays.items())
        codecs = [monitor.codec_for(index, setting) for index, setting in settings.items()]
        rider = Rider.of(monitor) if arrays and not self._rider else None
        self._rider = self._rider or rider
        call = _exchange.allreduce([*arrays.values()], op=self._op, codec=codecs, feedback=feedback)
        call, measures = measured(call, len(arrays), rider)
        if arrays:
            monitor.record([*settings], known(measures), self._op)
        if self.is_auto:  # for its dither, since a resumed run has other call numbers
            nonce = (monitor.steps + 1) << 32 | min(settings, default=0)
        try:
            handle.set_nonce(nonce)
            return submit_any(handle, blocking, *call)
        finally:
            handle.set_nonce(0)

    def end_step(self) -> None:
        """End a step whose calls are finished."""
        rider, self._rider = self._rider, None
        if rider:
            self.monitor.receive(rider.sums())
        self.monitor.end_step()

    def abandon_step(self) -> None:
        """Forget a step that did not end, if there is one."""
        self._rider = None
        self.monitor.abandon_step()

    def report(self) -> Report:
        """Return each parameter's bits, error and added variance. This is not collective."""
        return self.monitor.report()

    def stats(self) -> StepStats:
        """Return `Communicator.stats` for the latest call, and the added variance."""
        return StepStats(**vars(self._comm.stats()), added_variance=self.monitor.added_variance())

    def save(self) -> str | None:
        """Return what `auto` needs to go on."""
        return self.monitor.save(self._comm.rank, self._comm.size) if self.is_auto else None

    def restored(self, saved: str | None) -> Monitor:
        """Return the monitor that goes on from what `save` returned."""
        if not self.is_auto:
            return self.monitor
        return self.monitor.restored(saved, self._comm.rank, self._comm.size)

    def agree(self) -> None:
        """Start wide, unless all ranks have restored states of the same step. Collective."""
        if self.is_auto:
            digest = self.monitor.digest()
            if self._comm.allreduce(digest, op="min") != self._comm.allreduce(digest, op="max"):
                self.monitor = self.restored(None)
