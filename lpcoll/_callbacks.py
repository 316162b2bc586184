"""How the core logs, and learns of signals, while Python waits for it."""

import logging
import os
from typing import Any

from _lpcoll import ffi, lib

from lpcoll._errors import is_interrupted, keep_interrupt

_logger = logging.getLogger("lpcoll")

_SEVERITIES: dict[int, int] = {
    lib.LPCOLL_LOG_WARNING: logging.WARNING,
    lib.LPCOLL_LOG_INFO: logging.INFO,
    lib.LPCOLL_LOG_DEBUG: logging.DEBUG,
}


@ffi.def_extern(error=1, onerror=keep_interrupt)  # type: ignore[untyped-decorator]
def on_interrupted(context: Any) -> bool:
    """Merely running Python code runs the handlers of pending signals."""
    return is_interrupted()


@ffi.def_extern(onerror=keep_interrupt)  # type: ignore[untyped-decorator]
def on_log(context: Any, level: int, message: Any) -> None:
    """Pass the core's message to the `lpcoll` logger."""
    _logger.log(_SEVERITIES[level], "lpcoll: %s", ffi.string(message).decode(errors="replace"))


def new_options(**fields: Any) -> Any:
    """Return an `lpcoll_options` with these callbacks. The caller keeps its strings alive."""
    callbacks = {"interrupted": lib.on_interrupted, "log": lib.on_log}
    size = ffi.sizeof("lpcoll_options")
    return ffi.new("lpcoll_options *", {"size": size, **callbacks, **fields})


def set_up_logging() -> int:
    """Apply LPCOLL_LOG to the logger, and return the most detailed level that it lets through."""
    wanted = os.environ.get("LPCOLL_LOG", "").strip().upper()
    if wanted in map(logging.getLevelName, _SEVERITIES.values()):
        _logger.setLevel(wanted)
        if not _logger.hasHandlers():
            _logger.addHandler(logging.StreamHandler())
    enabled = (level for level, severity in _SEVERITIES.items() if _logger.isEnabledFor(severity))
    return max(enabled, default=0)
