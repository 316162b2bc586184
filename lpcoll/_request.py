"""Non-blocking calls, and the statistics of a call."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from _lpcoll import ffi, lib

from lpcoll._calls import Call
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
_unfinished: "OrderedDict[Request, None]" = OrderedDict()


class Request:
    """A collective in progress. Leave its arrays alone until `test` or `wait` says it is done."""

    __module__ = "lpcoll"

    def __init__(self, handle: Handle, call: Call) -> None:
        self._handle = handle
        self._call: Call | None = call  # holds the arrays
        self._result: Any = None
        self._lock = threading.Lock()
        self._slot = ffi.new("lpcoll_request **")
        release_finished()
        _unfinished[self] = None  # first, since an interrupt may come at any moment after
        result = call.start(self._slot)
        if result != lib.LPCOLL_SUCCESS:
            _unfinished.pop(self, None)
        check(result)

    def __del__(self, free: Callable[[Any], None] = lib.lpcoll_request_free) -> None:
        free(self._slot[0])

    def _settle(self, result: int) -> None:
        """Deliver the result of a call that has ended, and let go of its arrays."""
        with self._lock:
            if self._call and result == lib.LPCOLL_SUCCESS:
                self._result = self._call.finish()
            self._call = None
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


def release_finished() -> None:
    """Settle requests that have ended with nobody asking. A few at a time keep up with the new."""
    for _ in range(min(2, len(_unfinished))):
        try:
            request, _ = _unfinished.popitem(last=False)
        except KeyError:  # another thread took it
            return
        _unfinished[request] = None
        if request._slot[0]:
            result = lib.lpcoll_request_test(request._slot[0])
            if result != lib.LPCOLL_PENDING:
                request._settle(result)
