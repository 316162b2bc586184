"""Adds up the statistics of a model's calls."""

import math
from dataclasses import dataclass

from lpcoll._stats import Stats


@dataclass(frozen=True)
class HookStats:
    """What this rank has sent since its `HookState` was made.

    Attributes:
        steps: backward passes that reduced gradients, including those before a checkpoint.
        bytes_sent: payload and frame headers.
        bytes_saved: how many more bytes an exact, bandwidth-optimal exchange would have sent.
        relative_error: the latest step's estimated gradient error: the RMS over its calls,
            weighted by size.
    """

    steps: int
    bytes_sent: int
    bytes_saved: int
    relative_error: float


class Counters:
    """Totals of bytes, and the error of one step at a time."""

    def __init__(self) -> None:
        self._sent = 0
        self._saved = 0
        self._latest_error = 0.0
        self._squared_error = 0.0
        self._weight = 0

    def add_bytes(self, call: Stats, exact_bytes: int, coded: bool) -> None:
        """Count a call that would have sent `exact_bytes` without a codec."""
        self._sent += call.bytes_sent
        if coded:
            self._saved += exact_bytes - call.bytes_sent

    def add_gradients(self, call: Stats, exact_bytes: int, coded: bool) -> None:
        """Count a call's bytes, and its error too."""
        self.add_bytes(call, exact_bytes, coded)
        weight = exact_bytes or 1  # a rank that is alone rounds too
        self._squared_error += weight * call.relative_error**2
        self._weight += weight

    def end_step(self) -> None:
        """Make the error gathered so far the latest."""
        self._latest_error = math.sqrt(self._squared_error / max(self._weight, 1))
        self._squared_error, self._weight = 0.0, 0

    def stats(self, steps: int) -> HookStats:
        """Return the figures as users see them."""
        return HookStats(steps, self._sent, self._saved, self._latest_error)
