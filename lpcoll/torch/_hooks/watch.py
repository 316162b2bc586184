"""Names a lost rank while a process group carries the bytes, and ends the wait for it in NCCL.

NCCL can tell neither which rank is gone nor, mostly, that one is. lpcoll's control links can.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lpcoll._bootstrap.rendezvous import until
from lpcoll._communicator import Communicator
from lpcoll._errors import Error
from lpcoll.torch._common import cuda
from lpcoll.torch._hooks import backends

# For word of a loss to arrive; and for work to end that a rank finished before it vanished.
_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.05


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
        self._watcher = _Watcher(comm, nccl, model)
        if nccl:
            self._watcher.start()
            weakref.finalize(self, self._watcher.stop)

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
            if not cause and isinstance(error, RuntimeError) and not isinstance(error, Error):
                cause = self.comm._handle.wait_for_failure(_GRACE_SECONDS)  # Gloo saw it first
            if not self.comm._handle.wait_for_failure(0):  # or the others would blame this rank
                self.comm.abort()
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
            failure = self.comm._handle.wait_for_failure(0)
            if failure and not _comes_true(has_ended):
                raise failure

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

    def run(self) -> None:
        failure, is_last = self._comm._handle.wait_for_failure(), False
        while failure and not is_last:
            is_last = self._stopping.wait(_POLL_SECONDS)
            if not _comes_true(self._is_idle):
                self._abort(failure)
                return

    def stop(self) -> None:
        """A thread that is inside torch as Python ends would abort the process."""
        self._stopping.set()
        self._comm.close()
        if threading.current_thread() is not self:  # where the collector may run too
            self.join()

    def _is_idle(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return not self.callers and all(passed() for passed in list(self.marks.values()))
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
        """backward() may have returned. Neither a checkpoint nor torch's error is to come next."""

        def report(*_: object) -> None:
            for hook in hooks:
                hook.remove()
            if not self.is_reported:
                self.is_reported = True
                self.check()

        hooks: list[Any] = []
        hooks.append(model.register_forward_pre_hook(report, prepend=True))
        hooks.append(model.register_state_dict_pre_hook(report))


def _comes_true(condition: Callable[[], bool]) -> bool:
    return any(condition() for _ in until(time.monotonic() + _GRACE_SECONDS, _POLL_SECONDS))
