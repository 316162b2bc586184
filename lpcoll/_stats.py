"""The statistics of a call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from _lpcoll import ffi

from lpcoll._errors import check


@dataclass(frozen=True)
class Stats:
    """One finished call, as this rank saw it.

    Attributes:
        algorithm: the one that ran, such as "direct"; never "auto".
        transport: those that carried frames, such as "tcp" or "shm+tcp"; "none" for a lone rank.
        bytes_sent: this rank's payload and frame headers.
        bits_per_value: payload bits, scales included, per value sent; between hosts, if any went
            there. For a rank that only receives, per value received; 0 for a lone rank.
        relative_error: an estimate of what the codec cost, ‖result - exact‖₂ / ‖exact‖₂; NaN if
            the result is not finite.
        calls: the collectives finished on the communicator, up to and including this one.
        total_bytes_sent: the bytes sent by those collectives.
    """

    algorithm: str
    transport: str
    bytes_sent: int
    bits_per_value: float
    relative_error: float
    calls: int
    total_bytes_sent: int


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
