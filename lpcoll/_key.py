"""The key that a job's ranks share."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from _lpcoll import ffi, lib


def _as_text(key: bytes) -> bytes:
    """Text stays as it is, so a file gives one key however it is read. The rest becomes hex."""
    with contextlib.suppress(UnicodeDecodeError):
        if "".join(key.decode().split()).isprintable():
            return key
    # Hex would make a short key long enough. The core refuses it, and tells the other ranks.
    return key.hex().encode() if len(key) >= lib.LP_SHORTEST_KEY else b"?"


def _wipe(text: Any) -> None:
    ffi.memmove(text, bytes(len(text)), len(text))


def has_key(options: Mapping[str, Any]) -> bool:
    """Whether a communicator with these keywords would have a key."""
    return options.get("key") is not None or "LPCOLL_KEY" in os.environ


def refuse_key(options: Mapping[str, Any], where: str, why: str) -> None:
    """Raise if the keywords hold a key, where only the variable is safe."""
    if options.get("key") is not None:
        raise ValueError(f"{where} takes no key, since {why}; set LPCOLL_KEY instead")


def c_key(key: str | bytes | None) -> Any:
    """Return the key for `lpcoll_options`. No error shows any of it."""
    if key is None:
        return ffi.NULL
    if isinstance(key, str):
        if "\0" in key:
            raise ValueError("key has a NUL character; give such a key as bytes")
        text = key.encode(errors="surrogateescape")  # as os.environ has decoded it
    elif isinstance(key, bytes | bytearray):
        text = _as_text(bytes(key))
    else:
        raise TypeError(f"key must be the secret itself, as str or bytes, not {type(key).__name__}")
    return ffi.gc(ffi.new("char[]", text), _wipe)
