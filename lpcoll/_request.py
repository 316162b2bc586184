"""Non-blocking calls. A signal handler may raise, or call lpcoll, at any point of this module."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from _lpcoll import RequestBase, ffi, lib, unfinished_requests

from lpcoll._atomic import Step, run_all, run_until_error
from lpcoll._calls import Kind
from lpcoll._errors import check
from lpcoll._handle import Handle
from lpcoll._operands import Operands
from lpcoll._stats import Stats, read_stats

_SUCCESS: int = lib.LPCOLL_SUCCESS
_PENDING: int = lib.LPCOLL_PENDING


class Request(RequestBase):  # type: ignore[misc]
    """A call in progress, from a method such as `Communicator.iallreduce`.

    Leave its arrays alone until `test` or `wait` says that it is done. It keeps them alive until
    then, even if the request itself is dropped.
    """

    # binding/shortcut/ has the base, and makes requests that need neither of these.
    _scalar_result: Callable[[], Any] | None = None
    _deliveries: Iterator[Step] | None = None

    def __init__(self, handle: Handle, kind: Kind, returned: Any) -> None:
        self._handle, self._kind, self._returned = handle, kind, returned

    def _start(self, submission: Any, operands: Operands) -> int:
        """Submit the call, and return the error code."""
        self._scalar_result = operands.scalar_result
        if operands.deliveries:
            self._delivering = threading.RLock()
            self._deliveries = iter(operands.deliveries)
        submit = partial(lib.lp_submit, self._handle.comm, submission, self._slot())
        return run_until_error((submit, *operands.adoptions, partial(self._hold, operands)))

    def _slot(self) -> Any:
        return ffi.cast("lpcoll_request **", self._slot_address)

    def _settle(self, result: int) -> None:
        """If the call has ended, deliver its result and let go of its memory."""
        if result != _SUCCESS:
            if result == _PENDING or result != self._test():
                return  # it goes on; any error was that of a wait that the core refused
            self._returned = self._scalar_result = self._deliveries = None
        elif self._deliveries:
            # Each delivery runs once. The lock makes other threads wait until the last has.
            lock = self._delivering
            run_all(chain([partial(lock.acquire)], self._deliveries, [partial(lock.release)]))
        self._release()

    def _conclude(self, result: int) -> Any:
        """End a wait that has more to do than to return."""
        try:
            check(result)
        finally:
            self._settle(result)
        return self._scalar_result() if self._scalar_result else self._returned

    def test(self) -> bool:
        """Return whether the call has finished, without waiting. Raise if it has failed."""
        if self._test() == _PENDING:
            return False
        self.wait()
        return True

    def wait(self) -> Any:
        """Wait for the call, and return what its blocking form returns. Raise if it has failed."""
        return self._wait()

    def stats(self) -> Stats:
        """Wait for the call, and return its statistics."""
        self.wait()
        return read_stats(partial(lib.lpcoll_request_stats, self._slot()[0]))


def pending_requests(handle: Handle) -> list[Request]:
    """Return a communicator's requests that have not ended."""
    return [
        request
        for request in unfinished_requests()
        if request._handle is handle and request._test() == _PENDING
    ]
