"""Measure the path between two hosts, one direction at a time.

Noise only ever adds time, so each figure is the best of several trials.
"""

import math
import time
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np
from _lpcoll import lib

import lpcoll
from lpcoll.bench._flags import UsageError
from lpcoll.bench._job import Job
from lpcoll.bench._model import Link

_Host = TypeVar("_Host", bound=Hashable)

_MOST_STREAMS = 4  # one TCP connection seldom fills 100 Gbit/s
_FEWEST_PINGS, _MOST_PINGS, _PING_SECONDS = 3, 200, 0.05

_FIRST_BYTES = 128 << 10  # above the eager limit, so that all trials have the same handshake
_HANDSHAKE_ROUND_TRIPS = 2  # one for the rendezvous, and one for the last byte and the answer
_MESSAGE_BYTES, _MOST_BYTES = 16 << 20, 1 << 30
_MOST_GROWTH, _MOST_TRIALS, _LONG_TRIALS = 16, 10, 3

# A long trial outlasts a time slice, TCP's ramp, and the burst that a shaper lets through.
_LONG_SECONDS, _LONG_ROUND_TRIPS, _LONG_BYTES = 0.05, 8, 2 << 20
_LONGEST_SECONDS = 0.8

_NO_MORE = -1  # in place of a trial's size


class Probe:
    """Has the first few ranks of a host send side by side to those of another. Collective.

    Args:
        comm: all ranks.
        hosts: the ranks of each host. A host is known by its index in this list.
    """

    def __init__(self, comm: lpcoll.Communicator, hosts: Sequence[Sequence[int]]) -> None:
        self.streams = min(_MOST_STREAMS, *map(len, hosts))
        self._comm, self._hosts = comm, hosts
        (self._host,) = (index for index, ranks in enumerate(hosts) if comm.rank in ranks)
        self._stream = hosts[self._host].index(comm.rank)
        self._local = comm.split(self._host if self._stream < self.streams else None)
        self._buffer = np.ones(_MESSAGE_BYTES if self._local else 0, np.uint8)

    def close(self) -> None:
        """Leave `comm` open."""
        if self._local:
            self._local.close()

    def measure(self, pairs: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Link]:
        """Measure pairs that share no host, all at once. All ranks get each (from, to)'s link."""
        partners = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
        found = np.zeros((len(self._hosts), len(Link._fields)))
        if self._local and self._host in partners:
            peer = self._hosts[partners[self._host]][self._stream]
            if self._host > partners[self._host]:
                self._answer(peer)
            found[self._host] = self._ask(peer)
            if self._host < partners[self._host]:
                self._answer(peer)
        self._comm.allreduce(found, op="max")
        return {(a, b): Link(*found[a].tolist()) for a, b in partners.items()}

    def _ask(self, peer: int) -> Link:
        round_trip = self._round_trip(peer)
        rate = self._bytes_per_second(peer, round_trip)
        self._comm.send(np.array([_NO_MORE]), peer)
        return Link(8 * rate / lib.lp_payload_share, round_trip)

    def _round_trip(self, peer: int) -> float:
        self._trial(peer, 0)  # which connects, and waits for the peer to be ready
        times: list[float] = []
        while len(times) < _FEWEST_PINGS or (
            len(times) < _MOST_PINGS and sum(times) < _PING_SECONDS
        ):
            times.append(self._trial(peer, 0))
        return self._over_streams(min(times), "min")

    def _bytes_per_second(self, peer: int, round_trip: float) -> float:
        """Grow the trials until they are long, and repeat those as time allows."""
        size, rates, spent = _FIRST_BYTES, [], 0.0
        for _ in range(_MOST_TRIALS):
            self._over_streams(0, "max")  # so that they start together
            seconds = self._over_streams(self._trial(peer, size), "max")
            on_wire = max(seconds - _HANDSHAKE_ROUND_TRIPS * round_trip, round_trip)
            rate = self.streams * size / on_wire
            long = max(_LONG_SECONDS, _LONG_ROUND_TRIPS * round_trip, _LONG_BYTES / rate)
            long = min(long, _LONGEST_SECONDS)
            if on_wire >= long or size == _MOST_BYTES:
                rates.append(rate)
                spent += seconds
                if len(rates) == _LONG_TRIALS or spent > 2 * _LONGEST_SECONDS:
                    break
            else:
                growth = min(1.25 * long / on_wire, _MOST_GROWTH)
                size = min(math.ceil(size * growth), _MOST_BYTES)
        return max(rates, default=rate)

    def _over_streams(self, value: float, op: str) -> float:
        assert self._local is not None
        return float(self._local.allreduce(float(value), op=op))

    def _trial(self, peer: int, size: int) -> float:
        """Return the seconds until the peer says that it has so many bytes."""
        header = np.array([size])
        start = time.perf_counter()
        self._comm.send(header, peer)
        for request in [self._comm.isend(message, peer) for message in self._messages(size)]:
            request.wait()
        self._comm.recv(header, peer)
        return time.perf_counter() - start

    def _answer(self, peer: int) -> None:
        header = np.array([0])
        while True:
            self._comm.recv(header, peer)
            if header[0] == _NO_MORE:
                return
            messages = self._messages(int(header[0]))
            for request in [self._comm.irecv(message, peer) for message in messages]:
                request.wait()
            self._comm.send(header, peer)

    def _messages(self, size: int) -> list[np.ndarray]:
        """They all lie in one buffer, since nobody reads them."""
        return [self._buffer[: size - start] for start in range(0, size, _MESSAGE_BYTES)]


def ranks_by_host(hosts: Sequence[_Host]) -> dict[_Host, list[int]]:
    """Turn the host of each rank into the ranks of each host."""
    ranks: dict[_Host, list[int]] = {}
    for rank, host in enumerate(hosts):
        ranks.setdefault(host, []).append(rank)
    return ranks


def measure_link(job: Job) -> Link:
    """Return, on every rank, the slower direction between the first two hosts."""
    hosts = list(ranks_by_host(job.hosts).values())
    if len(hosts) == 1:
        raise UsageError(
            "there is no link to measure on one host: start this with a launcher on two or more, "
            "or declare the link, as in --link 10gbit or --link 200mbit:100ms"
        )
    probe = Probe(job.comm, hosts)
    job.on_exit(probe.close)
    return min(probe.measure([(0, 1)]).values())
