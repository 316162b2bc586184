"""The key that a job's ranks share."""

from typing import Any

from _lpcoll import ffi


def c_key(key: str | bytes | None) -> Any:
    """Return the key for `lpcoll_options`."""
    if key is None:
        return ffi.NULL
    return ffi.new("char[]", key.encode() if isinstance(key, str) else key)
