"""The core's communicator: creating it, the callbacks that it makes, and closing it at exit."""

import atexit
import logging
import numbers
import os
import threading
import weakref
from types import TracebackType
from typing import Any

from _lpcoll import ffi, lib

from lpcoll._bootstrap.rendezvous import Meeting
from lpcoll._errors import Error, last_error

logger = logging.getLogger("lpcoll")

_SEVERITIES: dict[int, int] = {
    lib.LPCOLL_LOG_WARNING: logging.WARNING,
    lib.LPCOLL_LOG_INFO: logging.INFO,
    lib.LPCOLL_LOG_DEBUG: logging.DEBUG,
}

# What a signal handler raised within a callback, where it cannot propagate. Python runs signal
# handlers on the main thread only.
interrupts: list[BaseException] = []

_open_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


def check(result: int) -> None:
    """Raise the interrupt that ended a wait, or else the core's error, if there is either."""
    if interrupts and _on_main_thread():
        interrupt = interrupts[0]
        interrupts.clear()
        raise interrupt
    if result != lib.LPCOLL_SUCCESS:
        raise last_error(result)


def c_string(what: str, value: str | None) -> Any:
    """Return an optional string argument as the core takes it."""
    if value is None:
        return ffi.NULL
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    return value.replace("\0", "\\0").encode(errors="backslashreplace")


def checked_timeout(timeout: float) -> float:
    """Return the timeout as a float. The core would take zero for its default."""
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
    return float(timeout)


def _set_up_logging() -> int:
    """Apply LPCOLL_LOG to the logger, and return the most detailed level that it lets through."""
    wanted = os.environ.get("LPCOLL_LOG", "").upper()
    if wanted in map(logging.getLevelName, _SEVERITIES.values()):
        logger.setLevel(wanted)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
    enabled = (level for level, severity in _SEVERITIES.items() if logger.isEnabledFor(severity))
    return max(enabled, default=0)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _keep_interrupt(_: object, error: BaseException, __: TracebackType | None) -> None:
    if _on_main_thread():
        interrupts.append(error)


@ffi.def_extern(error=1, onerror=_keep_interrupt)  # type: ignore[untyped-decorator]
def on_interrupted(context: Any) -> bool:
    """Merely running Python code runs the handlers of pending signals."""
    return bool(interrupts) and _on_main_thread()


@ffi.def_extern(onerror=_keep_interrupt)  # type: ignore[untyped-decorator]
def on_log(context: Any, level: int, message: Any) -> None:
    """Pass the core's message to the `lpcoll` logger."""
    logger.log(_SEVERITIES[level], "lpcoll: %s", ffi.string(message).decode(errors="replace"))


class _Exchange:
    """One use of a meeting by the core, and the exception that it raised, if any."""

    def __init__(self, meeting: Meeting, timeout: float) -> None:
        self.meeting = meeting
        self.timeout = timeout
        self.error: BaseException | None = None


@ffi.def_extern(error=1, onerror=_keep_interrupt)  # type: ignore[untyped-decorator]
def on_allgather(context: Any, mine: Any, everyone: Any, size: int) -> int:
    """Run the meeting's all-gather."""
    exchange = ffi.from_handle(context)
    try:
        gathered = exchange.meeting.allgather(ffi.buffer(mine, size)[:], exchange.timeout)
        if len(gathered) != exchange.meeting.size * size:
            raise Error("the store gave back other bytes than the ranks put in")
        ffi.memmove(everyone, gathered, len(gathered))
    except BaseException as error:
        exchange.error = error
        return 1
    return 0


class Handle:
    """Owns an `lpcoll_comm`. Its memory lasts as long as anyone can reach it, even once closed."""

    def __init__(self, comm: Any) -> None:
        self.comm = ffi.gc(comm, lib.lpcoll_comm_destroy)
        self.address = int(ffi.cast("uintptr_t", comm))
        self.rank: int = lib.lpcoll_comm_rank(comm)
        self.size: int = lib.lpcoll_comm_size(comm)
        _open_handles.add(self)

    @classmethod
    def create(cls, meeting: Meeting, timeout: float, threads: int, **strings: Any) -> "Handle":
        """Connect the ranks of a meeting. `strings` are fields of `lpcoll_options`."""
        fields = {
            name: text if text is ffi.NULL else ffi.new("char[]", text)
            for name, text in strings.items()
        }
        options = ffi.new("lpcoll_options *", fields)
        options.size = ffi.sizeof("lpcoll_options")
        options.timeout = timeout
        options.threads = threads
        options.interrupted = lib.on_interrupted
        options.log = lib.on_log
        options.log_level = _set_up_logging()

        exchange = _Exchange(meeting, timeout)
        created = ffi.new("lpcoll_comm **")
        result = lib.lpcoll_comm_create(
            meeting.rank, meeting.size, lib.on_allgather, ffi.new_handle(exchange), options, created
        )
        if exchange.error:
            raise exchange.error
        handle = cls.adopt(result, created[0])
        assert handle is not None
        return handle

    @classmethod
    def adopt(cls, result: int, comm: Any) -> "Handle | None":
        """Own what a function of the core has made, if anything, and raise if it failed."""
        handle = cls(comm) if comm else None
        check(result)
        return handle

    def close(self) -> None:
        """Abort pending calls and leave the group."""
        lib.lp_comm_close(self.comm)
        _open_handles.discard(self)


@atexit.register
def _close_all() -> None:
    # No thread of the core may call back, or use an array, once the interpreter is going down.
    for handle in list(_open_handles):
        handle.close()
