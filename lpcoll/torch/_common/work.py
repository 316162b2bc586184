"""torch's `Work` and futures, over lpcoll's requests."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

from lpcoll._deadline import until
from lpcoll._errors import TimeoutError
from lpcoll._request import Request
from lpcoll.torch._common.cuda import gpus_of
from lpcoll.torch._common.dynamo import uncompiled_methods

_completers: set[threading.Thread] = set()


@uncompiled_methods
class Work(dist.Work):  # type: ignore[misc]
    """Done once its requests are, and `copies` have put their results into `tensors`.

    On a GPU too, done means complete: the results may then be used on any stream. With a
    `timeout`, it has failed if it is not done so many seconds after its start.
    """

    # Every call makes one, so it sets only the attributes that it needs.
    _is_done = _is_overdue = False
    _future: torch.futures.Future | None = None

    def __init__(
        self,
        requests: Sequence[Request] = (),
        tensors: Sequence[torch.Tensor] = (),
        copies: Sequence[Callable[[], object]] = (),
        timeout: float = 0.0,
    ) -> None:
        super().__init__()
        self._requests = requests
        self._tensors = [*tensors]
        self._copies = copies
        self._timeout = timeout
        if timeout:
            self._started = time.monotonic()
        if copies:
            # A signal handler may ask again in the middle of the copies, which can be repeated.
            self._finishing = threading.RLock()
        elif not requests:
            self._is_done = True

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._is_done:
            return True
        seconds = timeout.total_seconds() if timeout else 0
        if seconds > 0 and not any(
            self.is_completed() for _ in until(seconds, longest_pause=0.002)
        ):
            raise _unfinished_within(seconds)
        if self._timeout:
            self._await_requests(self._seconds_left())
        for request in self._requests:
            request.wait()
        if self._copies:
            with self._finishing:
                if self._copies:
                    self._make_copies()
        self._is_done = True
        return True

    def _seconds_left(self) -> float:
        return self._started + self._timeout - time.monotonic()

    def _await_requests(self, seconds: float) -> None:
        if self._is_overdue or not any(self._test() for _ in until(seconds, longest_pause=0.002)):
            self._is_overdue = True
            raise _unfinished_within(self._timeout)

    def _test(self) -> bool:
        return all(request.test() for request in self._requests)

    def _make_copies(self) -> None:
        for copy in self._copies:
            copy()
        # Whoever asks next may be on another stream, and so may the next user of what is freed.
        for gpu in gpus_of(self._tensors):
            torch.cuda.current_stream(gpu).synchronize()
        self._copies = ()

    def is_completed(self) -> bool:
        if self._is_done:
            return True
        try:
            is_due = self._timeout > 0 and self._seconds_left() <= 0
            return (is_due or self._test()) and self.wait()
        except Exception:
            return True  # wait() and exception() tell

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
        if [request._kind.name for request in self._requests] != ["recv"]:
            raise RuntimeError("only the work of a receive has a source rank")
        return int(self._requests[0].wait())

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            # C++ takes the error of Future.set_exception() for a value, and DDP then crashes.
            # So the result comes from a callback, whose errors are errors there too.
            gpus = gpus_of(self._tensors)
            trigger = torch.futures.Future(devices=gpus)  # which orders its callbacks' streams
            self._future = trigger.then(lambda _: self.result())
            if self.is_completed():
                trigger.set_result(None)
            else:
                _trigger_on_thread(trigger, gpus)
        return self._future

    def get_future_result(self) -> torch.futures.Future:
        """Its value is the number of a `WorkResult`. As with Gloo, a timeout is no special case."""
        return self.get_future().then(
            lambda _: int(WorkResult.SUCCESS if self.is_success() else WorkResult.COMM_ERROR)
        )


def _unfinished_within(seconds: float) -> TimeoutError:
    return TimeoutError(f"the operation has not finished within {seconds:g} s")


def _trigger_on_thread(trigger: torch.futures.Future, gpus: Sequence[torch.device]) -> None:
    """Each future gets a thread, since its callbacks may wait for later ones, as PowerSGD's do."""

    def complete() -> None:
        try:
            if gpus:
                torch.cuda.set_device(gpus[0])  # or callbacks would use the first GPU
            trigger.set_result(None)  # runs the callback that waits, and then the user's
        finally:
            _completers.discard(thread)

    thread = threading.Thread(target=complete, name="lpcoll-future", daemon=True)
    _completers.add(thread)
    thread.start()


def join_completers() -> None:
    """Wait for all futures' threads. One that is inside torch as Python ends aborts the process."""
    for thread in list(_completers):
        thread.join()


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy on any thread: autograd's modes are the caller's thread's only."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source if source.is_sparse else source.reshape(target.shape))
