"""Non-blocking calls, and the statistics of a call."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from _lpcoll import ffi, lib

from lpcoll._handle import Handle, check


@dataclass(frozen=True)
class Stats:
    """One finished call, as this rank saw it."""

    __module__ = "lpcoll"

    algorithm: str
    """The algorithm that ran, never "auto"."""
    transport: str
    """The transports that carried frames, such as "tcp" or "shm+tcp"; "none" for a lone rank."""
    bytes_sent: int
    """Payload and frame headers."""
    bits_per_value: float
    """Payload bits, scales included, per value sent; between hosts, if any went there."""
    relative_error: float
    """An estimate of what the codec cost: ‖result - exact‖₂ / ‖exact‖₂."""
    calls: int
    """Calls finished on the communicator, up to and including this one."""
    total_bytes_sent: int
    """Bytes sent by those calls."""


def read_stats(fill: Callable[[Any], int]) -> Stats:
    """Return what `fill`, a function of the core, writes into an `lpcoll_stats`."""
    stats = ffi.new("lpcoll_stats *", {"size": ffi.sizeof("lpcoll_stats")})
    check(fill(stats))
    return Stats(
        algorithm=ffi.string(stats.algorithm).decode(),
        transport=ffi.string(stats.transport).decode(),
        bytes_sent=stats.bytes_sent,
        bits_per_value=stats.bits_per_value,
        relative_error=stats.relative_error,
        calls=stats.calls,
        total_bytes_sent=stats.total_bytes_sent,
    )


# The core uses these requests' arrays, whether or not the caller still holds either.
_unfinished: dict["Request", None] = {}


class Request:
    """A collective in progress. Leave its arrays alone until `test` or `wait` says it is done."""

    __module__ = "lpcoll"

    def __init__(self, handle: Handle, finish: Callable[[], Any]) -> None:
        self._handle = handle
        self._finish: Callable[[], Any] | None = finish  # holds the arrays
        self._result: Any = None
        self._lock = threading.Lock()
        self._slot = ffi.new("lpcoll_request **")

    def __del__(self, free: Callable[[Any], None] = lib.lpcoll_request_free) -> None:
        free(self._slot[0])

    def _submit(self, start: Callable[[Any], int]) -> "Request":
        """Start the call. `start` is given the place for the core's request."""
        _release_finished()
        _unfinished[self] = None  # first, since an interrupt may come at any moment after
        result = start(self._slot)
        if result != lib.LPCOLL_SUCCESS:
            del _unfinished[self]
        check(result)
        return self

    def _settle(self, result: int) -> None:
        """Deliver the result of a call that has ended, and let go of its arrays."""
        with self._lock:
            if self._finish and result == lib.LPCOLL_SUCCESS:
                self._result = self._finish()
            self._finish = None
        _unfinished.pop(self, None)

    def test(self) -> bool:
        """Return whether the call has finished, without waiting. Raise if it has failed."""
        if lib.lpcoll_request_test(self._slot[0]) == lib.LPCOLL_PENDING:
            return False
        self.wait()
        return True

    def wait(self) -> Any:
        """Wait for the call, and return what its blocking form returns."""
        result = lib.lpcoll_request_wait(self._slot[0])
        try:
            check(result)
        finally:
            self._settle(result)
        return self._result

    def stats(self) -> Stats:
        """Wait for the call, and return its statistics."""
        self.wait()
        return read_stats(lambda stats: lib.lpcoll_request_stats(self._slot[0], stats))


def _release_finished() -> None:
    """Settle the requests that have ended with nobody asking, oldest first."""
    waiting_behind: set[Handle] = set()
    for request in list(_unfinished):
        if request._handle in waiting_behind or not request._slot[0]:
            continue
        result = lib.lpcoll_request_test(request._slot[0])
        if result == lib.LPCOLL_PENDING:
            waiting_behind.add(request._handle)
        else:
            request._settle(result)
