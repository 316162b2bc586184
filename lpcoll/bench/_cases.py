"""What gets timed: one library in one configuration, and lpcoll's own calls as such a case."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

import lpcoll
from lpcoll.bench._collectives import ROOT, Collective, Place

Call = Callable[[], object]
Transfer = Callable[[Any, int], Any]  # a send or a receive: it takes an array and a peer

PROCESS_GROUP = "process_group"


@dataclass(frozen=True)
class Outcome:
    """What a call really did. None is for what a baseline does not tell."""

    algorithm: str | None
    transport: str | None
    bits_per_value: float | None  # None for those of the array's own type
    bytes_sent: int | None


class Case:
    """One library in one configuration: a row of the table at each size."""

    library: str
    codec = "exact"
    algorithm: str | None = None
    transport: str | None = None
    threads: int | str | None = None
    rails: int | str | None = None
    wide_sums = True  # of 16-bit arrays, which are then rounded once

    def runs(self, collective: Collective) -> bool:
        """Return whether it has a row for this collective."""
        return collective.is_run_with(self.codec)

    def adopt(self, array: Any) -> Any:
        """Return a placed array as this case's calls take it. This is not timed."""
        return array

    def bind(self, collective: Collective, place: Place, x: Any, out: Any) -> Call:
        """Return the call from `x` to `out`, which are one array if it works in place.

        Only that call is timed, so it is the library's own function with its arguments ready.
        """
        raise NotImplementedError

    def barrier(self) -> None:
        """Wait in this library's own barrier."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for the calls so far, if they return before they are done. This is timed."""

    def settle(self) -> None:
        """Finish what other ranks still need from this one; the clock has stopped."""

    def outcome(self, collective: Collective) -> Outcome:
        """Describe the latest call. All ranks ask together."""
        raise NotImplementedError


def one_way(place: Place, send: Transfer, recv: Transfer, x: Any, out: Any) -> Call:
    """Return a blocking send on an even rank, and its receive on the next."""
    if place.partner is None:
        return lambda: None
    return partial(recv, out, place.partner) if place.rank % 2 else partial(send, x, place.partner)


def ring(place: Place, send: Transfer, irecv: Transfer, x: Any, out: Any) -> Call:
    """Return a send to the next rank, during a receive from the previous one."""
    source, destination = place.previous, place.next

    def call() -> None:
        request = irecv(out, source)
        send(x, destination)
        request.wait()

    return call


class Lpcoll(Case):
    """lpcoll, over a communicator that was made with `transport`, `threads` and `rails`."""

    library = "lpcoll"

    def __init__(
        self,
        comm: lpcoll.Communicator,
        codec: str,
        algorithm: str,
        transport: str,
        threads: int | str | None,
        rails: int | str | None,
    ) -> None:
        self._comm = comm
        self.codec = codec
        self.algorithm = algorithm
        self.transport = transport
        self.threads = threads
        self.rails = rails

    def bind(self, collective: Collective, place: Place, x: Any, out: Any) -> Call:
        comm = self._comm
        if collective.name == "send":
            return one_way(place, comm.send, comm.recv, x, out)
        if collective.name == "sendrecv":
            return ring(place, comm.send, comm.irecv, x, out)
        if place.rank != ROOT:
            x = None if collective.name == "scatter" else x
            out = None if collective.name == "gather" else out
        keywords: dict[str, str | None] = {}  # like a baseline's call, it names no default
        if self.codec != "exact":
            keywords["codec"] = self.codec
        if self.algorithm != "auto":
            keywords["algorithm"] = self.algorithm
        arrays = (x,) if collective.in_place else (x, out)
        return partial(getattr(comm, collective.name), *arrays, **keywords)

    def barrier(self) -> None:
        self._comm.barrier()

    def outcome(self, collective: Collective) -> Outcome:
        if collective.point_to_point:
            return Outcome(None, self._transport_to_next, None, None)
        stats = self._comm.stats()
        return Outcome(stats.algorithm, stats.transport, stats.bits_per_value, stats.bytes_sent)

    @cached_property
    def _transport_to_next(self) -> str:
        """A blocking send leaves no statistics, so this makes one that does."""
        comm = self._comm
        place = Place(comm.rank, comm.size, 1)
        request = comm.isend(np.zeros(place.count), place.next)
        comm.recv(np.empty(place.count), place.previous)
        request.wait()
        return request.stats().transport
