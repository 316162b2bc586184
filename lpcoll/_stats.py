"""The statistics of a call, and of a peer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from _lpcoll import ffi, lib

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
        seconds: from the call's start, after any calls before it, to its end.
        wait_seconds: of those, waiting for peers: for them to come, or for the network. For a send
            or receive, the time for which a caller waited for it.
        codec_seconds: of those, encoding, adding and decoding; 0 with no codec, or under 256
            values. With threads or a GPU, that may overlap the wait.

    The times have no part in `==`.
    """

    algorithm: str
    transport: str
    bytes_sent: int
    bits_per_value: float
    relative_error: float
    calls: int
    total_bytes_sent: int
    seconds: float = field(default=0.0, compare=False)
    wait_seconds: float = field(default=0.0, compare=False)
    codec_seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class PeerStats:
    """This rank's totals for one peer, over all collectives, sends and receives.

    Attributes:
        transport: such as "tcp"; "none" for this rank, and until the pair has connected.
        bytes_sent: to that peer.
        wait_seconds: for that peer, which may itself have been waiting for another.
    """

    transport: str
    bytes_sent: int
    wait_seconds: float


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
        seconds=stats.seconds,
        wait_seconds=stats.wait_seconds,
        codec_seconds=stats.codec_seconds,
    )


def read_peer_stats(comm: Any, peer: int) -> PeerStats:
    """Return what an `lpcoll_comm` has counted for a peer."""
    stats = ffi.new("lpcoll_peer_stats *", {"size": ffi.sizeof("lpcoll_peer_stats")})
    check(lib.lpcoll_comm_peer_stats(comm, peer, stats))
    return PeerStats(ffi.string(stats.transport).decode(), stats.bytes_sent, stats.wait_seconds)
