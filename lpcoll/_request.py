"""Non-blocking calls. A signal handler may raise, or call lpcoll, at any point of this module."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from _lpcoll import ffi, lib

from lpcoll._atomic import Step, run_all, run_until_error
from lpcoll._calls import Kind
from lpcoll._errors import check
from lpcoll._handle import Handle
from lpcoll._stats import Stats, read_stats

# Each request, with the memory that the core uses for it, whether or not the caller holds either.
# It leaves only once it has ended. So the core never has to wait in order to free one.
unfinished: "OrderedDict[Request, object]" = OrderedDict()


class Request:
    """A call in progress, from a method such as `Communicator.iallreduce`.

    Leave its arrays alone until `test` or `wait` says that it is done. It keeps them alive until
    then, even if the request itself is dropped.
    """

    _result: Callable[[], Any]
    _deliveries: Iterator[Step] | None = None

    def __init__(self, handle: Handle, kind: Kind) -> None:
        self._handle, self._kind = handle, kind
        self._slot = ffi.gc(ffi.new("lpcoll_request **"), lib.lp_free_request_slot)

    def _start(self, steps: Iterable[Step], memory: object, result: Callable[[], Any]) -> int:
        """Run the steps that submit the call into `_slot`, and return their error code."""
        self._result = result
        return run_until_error((*steps, partial(unfinished.__setitem__, self, memory)))

    def _deliver_by(self, deliveries: Iterable[Step]) -> None:
        self._delivering = threading.RLock()
        self._deliveries = iter(deliveries)

    def _settle(self, result: int) -> None:
        """If the call has ended, deliver its result and let go of its memory."""
        if result != lib.LPCOLL_SUCCESS:
            if result == lib.LPCOLL_PENDING or result != lib.lpcoll_request_test(self._slot[0]):
                return  # it goes on; any error was that of a wait that the core refused
            self._result, self._deliveries = lambda: None, None
        elif self._deliveries:
            # Each delivery runs once. The lock makes other threads wait until the last has.
            lock = self._delivering
            run_all(chain([partial(lock.acquire)], self._deliveries, [partial(lock.release)]))
        unfinished.pop(self, None)

    def test(self) -> bool:
        """Return whether the call has finished, without waiting. Raise if it has failed."""
        if lib.lpcoll_request_test(self._slot[0]) == lib.LPCOLL_PENDING:
            return False
        self.wait()
        return True

    def wait(self) -> Any:
        """Wait for the call, and return what its blocking form returns. Raise if it has failed."""
        result = lib.lpcoll_request_wait(self._slot[0])
        try:
            check(result)
        finally:
            self._settle(result)
        return self._result()

    def stats(self) -> Stats:
        """Wait for the call, and return its statistics."""
        self.wait()
        return read_stats(partial(lib.lpcoll_request_stats, self._slot[0]))


def pending_requests(handle: Handle) -> list[Request]:
    """Return a communicator's requests that have not ended."""
    return [
        request
        for request in tuple(chain(unfinished))  # as in release_finished()
        if request._handle is handle
        and lib.lpcoll_request_test(request._slot[0]) == lib.LPCOLL_PENDING
    ]


def release_finished() -> None:
    """Settle requests that have ended with nobody asking. A few at a time keep up with the new."""
    if not unfinished:
        return
    # With chain(), the iteration begins and ends within tuple(), where nothing can come between.
    for request in tuple(islice(chain(unfinished), 2)):
        request._settle(lib.lpcoll_request_test(request._slot[0]))
        with suppress(KeyError):
            unfinished.move_to_end(request)
