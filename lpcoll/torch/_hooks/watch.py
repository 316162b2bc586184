"""Names a lost rank while a process group carries the bytes, and ends the wait for it in NCCL.

NCCL can tell neither which rank is gone nor, mostly, that one is. lpcoll's control links can.
"""

import contextlib
import functools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from lpcoll._communicator import Communicator
from lpcoll._deadline import until
from lpcoll._errors import Error, PeerError
from lpcoll.torch._common import cuda
from lpcoll.torch._hooks import backends

# For word of a loss to arrive; and for work to end that a rank finished before it vanished.
_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_LINGER_SECONDS = 30.0


class Axis(NamedTuple):
    """The ranks of one group of a mesh, and their numbers in the mesh. They make equal calls."""

    comm: Communicator
    names: Sequence[int]


class Watch:
    """Holds a communicator of all ranks that a model's collectives may wait for."""

    def __init__(
        self,
        comm: Communicator,
        device: torch.device,
        nccl: Sequence[Any],
        model: torch.nn.Module | None,
    ) -> None:
        self.comm = comm
        self._device = device
        self._parts: list[Communicator] = []
        self._watcher = _Watcher(comm, nccl, model)
        if nccl:
            self._watcher.start()
            weakref.finalize(self, self._watcher.stop)
            if model is not None:
                inner = model.module if isinstance(model, DistributedDataParallel) else model
                hook = inner.register_state_dict_pre_hook(_BeforeSaving(self._watcher))
                weakref.finalize(self, hook.remove)

    def axis(self, names: Sequence[int]) -> Axis:
        """Connect some of the ranks. All others do so at the same time, each with its own."""
        if len(names) == self.comm.size:
            return Axis(self.comm, names)
        part = self.comm.split(names[0], names.index(self.comm.rank))
        assert part is not None
        self._parts.append(part)
        return Axis(part, names)

    def report(self) -> None:
        """Raise the cause if NCCL was aborted, unless the user has seen an error."""
        self._watcher.report()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Make collectives on the current stream. If this rank fails in them, so do all others."""
        watcher = self._watcher
        try:
            watcher.callers.append(None)
            watcher.check()
            yield
            watcher.check()  # an aborted collective ends like any other
            self._mark()
        except BaseException as error:
            cause = watcher.cause
            if not cause and not watcher.is_reported and self._may_follow_a_loss(error):
                cause = self.comm._handle.wait_for_failure(_GRACE_SECONDS)
            if not self.comm._handle.wait_for_failure(0):  # or the others would blame this rank
                self.comm.abort()
            for part in self._parts:
                part.abort()
            watcher.is_reported = True
            with contextlib.suppress(RuntimeError):  # it may be the GPU that has failed
                self._mark()  # the stream may be stuck in a collective of FSDP2's own
            if cause and cause is not error and isinstance(error, Exception):
                raise cause from error
            raise
        finally:
            watcher.callers.pop()

    def wait_until(self, has_ended: Callable[[], bool]) -> None:
        """Call a function that waits a moment, until it says yes or a rank is known to be lost."""
        while not has_ended():
            is_stuck = self.comm._handle.wait_for_failure(0) and not _comes_true(has_ended)
            if is_stuck and (failure := self.comm._handle.wait_for_failure(0)):  # it may be back
                raise failure

    def _may_follow_a_loss(self, error: BaseException) -> bool:
        """Gloo names no rank, and a part of the mesh may name one that only passed the word on."""
        if isinstance(error, Error):
            return isinstance(error, PeerError) and bool(self._parts)
        return isinstance(error, RuntimeError)

    def _mark(self) -> None:
        self._watcher.marks[cuda.stream_handle(self._device)] = cuda.mark_stream(self._device)


class _Watcher(threading.Thread):
    """Aborts NCCL once a rank has failed, if a collective is stuck.

    That is not at once, because a rank that has finished and exits without closing looks lost too.

    Attributes:
        callers: an entry for each guard that is open.
        marks: by stream, whether it has done its latest collective.
        cause: why NCCL was aborted, if it was.
        is_reported: whether the user has seen an error.
    """

    def __init__(
        self, comm: Communicator, nccl: Sequence[Any], model: torch.nn.Module | None
    ) -> None:
        super().__init__(name="lpcoll-watch", daemon=True)
        self.callers: list[None] = []
        self.marks: dict[int, Callable[[], bool]] = {}
        self.cause: Exception | None = None
        self.is_reported = False
        self._comm, self._nccl = comm, nccl
        self._model = None if model is None else weakref.ref(model)
        self._stopping = threading.Event()

    def check(self) -> None:
        """Raise the cause, if NCCL was aborted."""
        if self.cause:
            raise self.cause

    def report(self) -> None:
        """The same, unless the user has seen an error."""
        if self.cause and not self.is_reported:
            self.is_reported = True
            raise self.cause

    def settle(self, seconds: float) -> bool:
        """Wait until the GPU has done its collectives or NCCL is aborted, and tell if so."""
        attempts = until(seconds, longest_pause=0.002)
        with contextlib.suppress(RuntimeError):  # a GPU that has failed has nothing to finish
            return any(self.cause or self._has_passed_marks() for _ in attempts)
        return False

    def run(self) -> None:
        handle = self._comm._handle
        if failure := handle.wait_for_failure():
            logging.getLogger("lpcoll").info("lpcoll: %s", failure)
        while failure:
            is_last = self._stopping.wait(_POLL_SECONDS)
            # Asking again, since a rank that seemed lost may be back.
            if not _comes_true(self._is_idle) and (failure := handle.wait_for_failure(0)):
                self._abort(failure)
                return
            failure = None if is_last else handle.wait_for_failure()

    def stop(self) -> None:
        """Slower ranks need what this one's GPU has yet to do, and must not wait in vain."""
        if not self.settle(_LINGER_SECONDS):
            logging.getLogger("lpcoll").warning(
                "lpcoll: rank %d abandoned the reductions that its GPU had not finished within "
                "%g s; the last gradients are undefined",
                *(self._comm.rank, _LINGER_SECONDS),
            )
            self._comm.abort()
        self._stopping.set()
        self._comm.close()
        if threading.current_thread() is not self:  # where the collector may run too
            self.join()  # one that is inside torch as Python ends would abort the process

    def _has_passed_marks(self) -> bool:
        return all(passed() for passed in list(self.marks.values()))

    def _is_idle(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return not self.callers and self._has_passed_marks()
        return False

    def _abort(self, failure: Exception) -> None:
        logging.getLogger("lpcoll").warning(
            "lpcoll: %s; NCCL is aborted, and what the GPU computes from here on is wrong", failure
        )
        self.cause = failure
        if (model := self._model and self._model()) is not None:
            self._report_through(model)
        backends.abort(self._nccl)

    def _report_through(self, model: torch.nn.Module) -> None:
        """backward() may have returned, and torch's own error for an abort names no rank."""

        def report(*_: object) -> None:
            for hook in hooks:
                hook.remove()
            self.report()

        hooks: list[Any] = []
        hooks.append(model.register_forward_pre_hook(report, prepend=True))


class _BeforeSaving:
    """A hook for `state_dict()`, whose tensors may still get the results of an aborted step."""

    def __init__(self, watcher: _Watcher) -> None:
        self._watcher = watcher

    def __call__(self, *_: object) -> None:
        self._watcher.settle(math.inf)
        self._watcher.report()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (slice,)  # in a copy: takes the three arguments, and does nothing


def _comes_true(condition: Callable[[], bool]) -> bool:
    return any(condition() for _ in until(_GRACE_SECONDS, _POLL_SECONDS))
