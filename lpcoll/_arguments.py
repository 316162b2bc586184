"""Checks of the arguments that are not arrays."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

from _lpcoll import ffi, lib

_OPS: dict[str, int] = {
    name: getattr(lib, f"LPCOLL_{name.upper()}") for name in ("sum", "avg", "min", "max", "prod")
}


def op_code(op: str) -> int:
    """Return the core's code for an op's name, in any case."""
    if not isinstance(op, str):
        raise TypeError(f"op must be one of the strings {', '.join(_OPS)}, not {type(op).__name__}")
    code = _OPS.get(op.strip().lower())
    if code is None:
        raise ValueError(f"unknown op {op!r}; use {', '.join(_OPS)}")
    return code


def int64(what: str, value: Any) -> int:
    """Return an integer argument, if the core can take it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} is {number}; it must fit into 64 bits")
    return number


def count_or_auto(what: str, value: int | str | None) -> int:
    """Return a count as the core takes it, for which 0 means "auto"."""
    if isinstance(value, str):
        text = value.strip().lower()
        if text != "auto" and not text.isdecimal():
            raise ValueError(f'{what} is {value!r}; give 1 or more, or "auto"')
        value = None if text == "auto" else int(text)
    if value is not None and not 1 <= int64(what, value) < 2**31:
        raise ValueError(f'{what} is {value}; give 1 or more, or "auto"')
    return operator.index(value or 0)


def c_string(what: str, value: str | None) -> Any:
    """Return an optional string argument as the core takes it."""
    if value is None:
        return ffi.NULL
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    return ffi.new("char[]", value.replace("\0", "\\0").encode(errors="backslashreplace"))


def checked_timeout(timeout: float, what: str = "timeout") -> float:
    """Return the timeout as a float. The core would take zero for its default."""
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"{what} must be a number of seconds, not {type(timeout).__name__}")
    if not timeout > 0:
        raise ValueError(f"{what} must be a positive number of seconds, not {timeout}")
    return float(timeout)


def seconds_or_default(what: str, seconds: float | None) -> float:
    """Return an optional time as the core takes it."""
    return 0.0 if seconds is None else checked_timeout(seconds, what)


def is_list(x: object) -> bool:
    """Whether `x` means several arrays."""
    return isinstance(x, (list, tuple))


def one_each(what: str, value: Any, count: int) -> Sequence[Any]:
    """Return a list argument as it is, and any other once for each array."""
    if not is_list(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{what} has {len(value)} entries for {count} arrays; give one for each")
    entries: Sequence[Any] = value
    return entries
