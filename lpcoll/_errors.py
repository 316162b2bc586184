"""The exceptions, and how the core's results become them."""

import builtins

from _lpcoll import ffi, lib


class Error(RuntimeError):
    """A failure that ends the communicator. `rank` is the rank at fault, if one is known."""

    __module__ = "lpcoll"

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class MismatchError(Error):
    """Ranks disagree on a call. `rank` is one that differs from this rank."""

    __module__ = "lpcoll"


class PeerError(Error):
    """Rank `rank` died, left, or cannot be reached."""

    __module__ = "lpcoll"


class TimeoutError(Error, builtins.TimeoutError):
    """Nothing moved for as long as the timeout. `rank` is the one that was awaited."""

    __module__ = "lpcoll"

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


def check(result: int) -> None:
    """Raise unless the core reported success."""
    if result != lib.LPCOLL_SUCCESS:
        raise last_error(result)
