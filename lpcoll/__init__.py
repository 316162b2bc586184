"""Collective communication with quantized all-reduce."""

from lpcoll._errors import Error, MismatchError, PeerError, TimeoutError

__all__ = ["Error", "MismatchError", "PeerError", "TimeoutError"]
