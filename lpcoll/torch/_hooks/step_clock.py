"""Times a model's steps, and the part of each in which its computing waited for communication.

On a GPU the CPU's clock says nothing about that. So a moment is an event on the stream that
computes, and is read only once the GPU has passed it.
"""

import threading
import time
from collections import deque
from typing import Any, NamedTuple

import torch

RECENT_STEPS = 10


class Times(NamedTuple):
    """The seconds of some steps, and how many of those were spent waiting."""

    seconds: float = 0.0
    waited: float = 0.0

    @property
    def share(self) -> float:
        """From 0 to 1."""
        return min(self.waited / self.seconds, 1.0) if self.seconds else 0.0


class _Moment:
    """On the CPU, with the methods of a CUDA event."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Moment") -> float:
        return 1e3 * (end._seconds - self._seconds)


class _Interval(NamedTuple):
    start: Any
    end: Any
    is_step: bool  # or else a wait within the step that follows it in the queue


class StepClock:
    """A context for each wait, which may be nested. A step lasts from one `end_step` to the next.

    So the first step, with its set-up, is not timed, and a clock without steps does nothing.

    Attributes:
        device: on which the model computes.
    """

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._stream: Any = None
        self._step_start: Any = None
        self._wait_start: Any = None
        self._wait_end: Any = None
        self._depth = 0
        self._unread: deque[_Interval] = deque()
        self._lock = threading.RLock()  # for a thread that reports while another trains
        self._waited = 0.0
        self._recent: deque[Times] = deque(maxlen=RECENT_STEPS)
        self._total = Times()

    @property
    def is_on_gpu(self) -> bool:
        """Whether a stream may wait where the CPU does not."""
        return bool(self.device.type == "cuda")

    def __enter__(self) -> None:
        if not self._depth:
            self._wait_start = self._step_start and self._now()
        self._depth += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._depth -= 1
        if not self._depth and not kind:  # a GPU that has failed takes no events
            self._end_wait(self._wait_start)

    def extend_wait(self) -> None:
        """Count all the time since this step's latest wait as waiting too."""
        self._end_wait(self._wait_end)

    def end_step(self) -> None:
        """On a GPU, the current stream is taken for the one that computes the next step."""
        if self.is_on_gpu:
            self._stream = torch.cuda.current_stream(self.device)
        start, self._step_start, self._wait_end = self._step_start, self._now(), None
        if start and self._step_start:
            self._add(_Interval(start, self._step_start, is_step=True))

    def recent(self) -> Times:
        """Return the mean of the latest steps that are done."""
        with self._lock:
            self._read()
            steps = [*self._recent]
        return Times(*(sum(column) / len(steps) for column in zip(*steps, strict=True)))

    def total(self) -> Times:
        """Return the sum of all steps that are done."""
        with self._lock:
            self._read()
            return self._total

    def _now(self) -> Any:
        """Return None while a CUDA graph is captured, whose events have no time."""
        if not self.is_on_gpu:
            return _Moment()
        if torch.cuda.is_current_stream_capturing():
            return None
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def _end_wait(self, start: Any) -> None:
        if start and (end := self._now()):
            self._wait_end = end
            self._add(_Interval(start, end, is_step=False))

    def _add(self, interval: _Interval) -> None:
        with self._lock:
            self._unread.append(interval)
            self._read()

    def _read(self) -> None:
        while self._unread and self._unread[0].end.query() and self._unread[0].start.query():
            start, end, is_step = self._unread.popleft()
            seconds = max(start.elapsed_time(end) / 1e3, 0.0)
            if is_step:
                self._recent.append(Times(seconds, self._waited))
                self._total = Times(
                    self._total.seconds + seconds, self._total.waited + self._waited
                )
            self._waited = 0.0 if is_step else self._waited + seconds
