"""Runs a group's calls on its communicator, and looks after those that are unfinished."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lpcoll._arguments import checked_timeout
from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._drain import drain_and_close
from lpcoll.torch._backend.operation import Operation
from lpcoll.torch._backend.signatures import ALLREDUCE, Signature
from lpcoll.torch._backend.spans import start_span
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._common.work import Work


class Runner:
    """The state behind a process group.

    Attributes:
        timeout: the group's, in seconds.
        calls: how many have been started.
    """

    def __init__(
        self, comm: Communicator, timeout: float, codec: Codec, lossy: frozenset[str]
    ) -> None:
        self.comm = comm
        self.timeout = timeout
        self.calls = 0
        self._codec, self._lossy = codec, lossy
        self._longer_timeouts: dict[object, float] = {}
        self._unfinished: deque[Work] = deque()
        # `join` hands the Work of a one-element all-reduce to DDP's reducer, which calls it up to
        # a whole step later, but does not keep the Python object alive.
        self._recent_counts: deque[Work] = deque(maxlen=1024)

    def run(self, signature: Signature, operands: Sequence[Any], opts: Any) -> Work:
        """Start a call on plain tensors, and finish it too if its options allow that."""
        is_async = getattr(opts, "asyncOp", True)
        timeout = max(opts.timeout.total_seconds(), 0) if opts else 0
        operation = Operation(self.comm, not (is_async or timeout), signature.family in self._lossy)
        endings = []
        if timeout > self.timeout:
            endings.append(self.extend_timeout(timeout))
        span = None
        if torch.autograd._profiler_enabled():
            codec = self._codec if signature.family in self._lossy else EXACT
            span = start_span(signature.family, operands, opts, codec, self.comm.size)
            endings.append(span.end)
        try:
            outputs = signature.function(operation, *operands, opts)
        except BaseException:
            for end in endings:
                end()
            raise
        self.calls += 1

        work = Work(operation.requests, outputs, operation.afterwards + endings, timeout)
        if span and operation.requests:  # its thread ends the span on time, however late the wait
            work.get_future().add_done_callback(lambda _: span.end())  # also if the call fails
        if timeout and not is_async:
            work.wait()
        if self._unfinished:
            self._deliver_finished()
        if not operation.requests:
            work.wait()
        elif is_async and signature.options:  # collectives end in order, but not sends or receives
            self._unfinished.append(work)
        if is_async and signature is ALLREDUCE and _may_count_ranks(outputs[0]):
            self._recent_counts.append(work)
        return work

    def _deliver_finished(self) -> None:
        """As with Gloo, a result is there after a later blocking call, even if nobody waited."""
        # Other threads and signal handlers come here too. A lock could deadlock the latter.
        try:
            while self._unfinished and (oldest := self._unfinished[0]).is_completed():
                try:  # noqa: SIM105  # suppress() takes as long as a small call
                    self._unfinished.remove(oldest)
                except ValueError:  # one of them has removed it
                    pass
        except IndexError:  # or has removed the last
            pass

    def set_timeout(self, seconds: float) -> None:
        """Change the group's timeout, also for the calls in progress."""
        self.timeout = checked_timeout(seconds)
        self._apply_timeout()

    def extend_timeout(self, seconds: float) -> Callable[[], None]:
        """Have the core wait at least this long, until the function that is returned is called."""
        key = object()
        self._longer_timeouts[key] = seconds
        self._apply_timeout()

        def restore() -> None:
            self._longer_timeouts.pop(key, None)
            self._apply_timeout()

        return restore

    def _apply_timeout(self) -> None:
        self.comm._handle.set_timeout(max([self.timeout, *self._longer_timeouts.values()]))

    def shut_down(self, occasion: str) -> None:
        """Let the pending calls finish first, as Gloo does, since peers may be waiting for them."""
        drain_and_close(self.comm._handle, occasion)
        self._deliver_finished()


def _may_count_ranks(x: torch.Tensor) -> bool:
    """A loss or a view does not, and would keep a graph or a large tensor alive."""
    if x.shape != (1,) or x.requires_grad or x.is_sparse:
        return False
    return bool(x.untyped_storage().nbytes() == x.nbytes)
