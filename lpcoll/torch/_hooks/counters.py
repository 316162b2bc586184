"""Adds up the statistics of a model's calls."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lpcoll._measures import Measures, new_measures
from lpcoll._precision.monitor import Later, Monitor
from lpcoll.torch._hooks.calls import CallStats, Outcome
from lpcoll.torch._hooks.step_clock import StepClock


@dataclass(frozen=True)
class HookStats:
    """What this rank has sent since its `HookState` was made, and how long its steps waited.

    Attributes:
        steps: backward passes that reduced gradients, including those before a checkpoint.
        bytes_sent: payload, and frame headers or padding.
        bytes_saved: how many more bytes an exact, bandwidth-optimal exchange would have sent.
        relative_error: the latest step's estimated gradient error: the RMS over its calls,
            weighted by size.
        added_variance: the total of `report()`, which is the same on all ranks.
        step_seconds: the mean time of the latest 10 steps, each from the end of the one before. It
            is 0 until the second has ended, and so are the next two.
        wait_seconds: the part of that in which computing waited for communication, or for its
            codec. What ran beside the computing does not count.
        wait_share: `wait_seconds / step_seconds`.
    """

    steps: int
    bytes_sent: int
    bytes_saved: int
    relative_error: float
    added_variance: float = field(default=0.0, compare=False)  # a resumed run may start it anew
    step_seconds: float = field(default=0.0, compare=False)
    wait_seconds: float = field(default=0.0, compare=False)
    wait_share: float = field(default=0.0, compare=False)


class Baseline(NamedTuple):
    """What a call is measured against: the bytes that it would have sent without a codec."""

    exact_bytes: int
    is_coded: bool
    is_gradient: bool


class _Calls(NamedTuple):
    """Calls that are yet to be counted, and where their measures then go."""

    outcome: Outcome
    baselines: Sequence[Baseline]
    measures: list[Measures]


class Counters:
    """Totals of bytes, and the error of one step at a time. Only `stats` waits for a GPU."""

    def __init__(self, monitor: Monitor | None = None) -> None:
        self.steps = 0
        self.monitor = monitor or Monitor()
        self.clock = StepClock()
        self._sent = 0
        self._saved = 0
        self._latest_error = 0.0
        self._squared_error = 0.0
        self._weight = 0
        self._unread: deque[_Calls | None] = deque()  # None ends a step
        self._lock = threading.RLock()  # for a thread that reports while another trains

    def add(self, outcome: Outcome, baselines: Sequence[Baseline]) -> Later:
        """Count some calls, once they are done. Return their measures, a row for each array."""
        measures: list[Measures] = []
        self._unread.append(_Calls(outcome, baselines, measures))
        self._read(wait=False)

        def read() -> Measures:
            self._read(wait=True, until=measures)
            return np.concatenate(measures) if measures else new_measures(1) + np.nan  # they failed

        def is_done() -> bool:
            self._read(wait=False)
            return bool(measures)

        return Later(read, is_done)

    def end_step(self) -> None:
        """Make the error of the calls so far the latest."""
        self.steps += 1
        self.clock.end_step()
        self._unread.append(None)
        self._read(wait=False)

    def stats(self, steps: int, wait: bool = True) -> HookStats:
        """Return the figures as users see them; without `wait`, of the calls that are done."""
        self._read(wait)
        added_variance = self.monitor.added_variance(wait)
        times = self.clock.recent()
        return HookStats(
            steps, self._sent, self._saved, self._latest_error, added_variance, *times, times.share
        )

    def _read(self, wait: bool, until: Sequence[Measures] = ()) -> None:
        if not self._lock.acquire(blocking=wait):
            return
        try:
            while self._unread and not until:
                if not wait and self._unread[0] and not self._unread[0].outcome.is_done():
                    break
                if calls := self._unread.popleft():
                    stats = calls.outcome.stats()
                    for call, baseline in zip(stats, calls.baselines, strict=True):
                        self._count(call, baseline)
                    calls.measures.extend([call.measures for call in stats])
                else:
                    self._latest_error = math.sqrt(self._squared_error / max(self._weight, 1))
                    self._squared_error, self._weight = 0.0, 0
        finally:
            self._lock.release()

    def _count(self, call: CallStats, baseline: Baseline) -> None:
        self._sent += call.bytes_sent
        if baseline.is_coded:
            self._saved += baseline.exact_bytes - call.bytes_sent
        if baseline.is_gradient:
            weight = baseline.exact_bytes or 1  # a rank that is alone rounds too
            self._squared_error += weight * call.relative_error**2
            self._weight += weight
