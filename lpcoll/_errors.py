"""The exceptions, and how the core's results become them."""

import builtins
import threading
from types import TracebackType

from _lpcoll import ffi, lib


class Error(RuntimeError):
    """A failure that ends the communicator, on every rank.

    Attributes:
        rank: the rank at fault, or None if none is known.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class MismatchError(Error):
    """Ranks disagree on a call. `rank` is one that differs from this rank."""


class PeerError(Error):
    """Rank `rank` died, left, or cannot be reached."""


class TimeoutError(Error, builtins.TimeoutError):
    """Nothing moved for as long as the timeout. `rank` is the one that was awaited."""

    def __reduce__(self) -> tuple[type["TimeoutError"], tuple[str, int | None]]:
        return type(self), (str(self), self.rank)


_BY_RESULT: dict[int, type[Error]] = {
    lib.LPCOLL_ERROR_MISMATCH: MismatchError,
    lib.LPCOLL_ERROR_PEER: PeerError,
    lib.LPCOLL_ERROR_TIMEOUT: TimeoutError,
}


def last_error(result: int) -> Exception:
    """Return the exception for a result that the core just gave this thread."""
    message = ffi.string(lib.lpcoll_last_error()).decode(errors="replace")
    if result == lib.LPCOLL_ERROR_ARGUMENT:
        return ValueError(message)
    rank = lib.lpcoll_last_error_rank()
    return _BY_RESULT.get(result, Error)(message, rank if rank >= 0 else None)


# What a signal handler raised within a callback from the core, where it cannot propagate. Python
# runs signal handlers on the main thread only.
interrupts: list[BaseException] = []


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def keep_interrupt(_: object, error: BaseException, __: TracebackType | None) -> None:
    """Keep a callback's exception for `check` to raise."""
    if _on_main_thread():
        interrupts.append(error)


def is_interrupted() -> bool:
    """Whether this thread has an interrupt to raise."""
    return bool(interrupts) and _on_main_thread()


def check(result: int) -> None:
    """Raise the interrupt that ended a wait, or else the core's error, if there is either."""
    if interrupts and _on_main_thread():
        interrupt = interrupts[0]
        interrupts.clear()
        raise interrupt
    if result != lib.LPCOLL_SUCCESS:
        raise last_error(result)
