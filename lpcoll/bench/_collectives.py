"""The collectives that can be timed: what each should produce, and how its bandwidth is counted.

As in nccl-tests, a size is that of the call's larger array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lpcoll._codec import Codec, traits
from lpcoll.bench._inputs import Floats, Inputs
from lpcoll.bench._memory import part

TILE = 16384
ROOT = 0  # the default of lpcoll's calls and of mpi4py's


@dataclass(frozen=True)
class Place:
    """One rank of a call on `count` values."""

    rank: int
    size: int
    count: int

    def slice_of(self, rank: int) -> slice:
        return slice(rank * self.count // self.size, (rank + 1) * self.count // self.size)

    @property
    def own(self) -> slice:
        return self.slice_of(self.rank)

    @property
    def next(self) -> int:
        return (self.rank + 1) % self.size

    @property
    def previous(self) -> int:
        return (self.rank - 1) % self.size

    @property
    def partner(self) -> int | None:
        """Each even rank pairs with the next, so the last of an odd number has none."""
        return self.rank ^ 1 if self.rank ^ 1 < self.size else None


class Expectation(NamedTuple):
    """The part of its result that a rank checks, and the arrays whose sum it should be."""

    part: slice
    terms: list[Floats]


@dataclass(frozen=True)
class Collective:
    """One kind of call."""

    name: str
    title: str
    expect: Callable[[Inputs, Place], Expectation]
    bus_factor: Callable[[int], float] = lambda size: 1  # from algbw to a link's traffic
    in_place: bool = False
    slice_in: bool = False  # a rank gives only its own slice
    slice_out: bool = False  # a rank gets only its own slice
    sliced: bool = False
    same_everywhere: bool = False
    sums: bool = False
    takes_codec: bool = True
    takes_algorithm: bool = False
    point_to_point: bool = False
    by_process_group: bool = False  # whether that path has it

    def is_run_with(self, codec: str) -> bool:
        """Without `takes_codec` it is never rounded, and a message is not even compressed."""
        if self.point_to_point:
            return Codec(codec) == Codec("exact")
        return self.takes_codec or traits(codec).lossless

    def operands(self, place: Place, source: Any, result: Any) -> tuple[Any, Any]:
        """Return a call's input and output, as views of two placed arrays of its whole size."""
        if self.in_place:
            return result, result
        x = part(source, place.own) if self.slice_in else source
        return x, part(result, place.own) if self.slice_out else result


def _share(place: Place) -> slice:
    """Where all ranks get the same result, each checks only a share of it."""
    tiles = -(-place.count // TILE)
    edges = (-(-tiles * rank // place.size) * TILE for rank in (place.rank, place.rank + 1))
    return slice(*(min(place.count, edge) for edge in edges))


def _sum_over(inputs: Inputs, ranks: range, part: slice) -> Expectation:
    wanted = ranks if part.stop > part.start else []
    return Expectation(part, [inputs.values(rank, part.start, part.stop) for rank in wanted])


def _copy_of(inputs: Inputs, rank: int, part: slice) -> Expectation:
    return _sum_over(inputs, range(rank, rank + 1), part)


def _nothing() -> Expectation:
    return Expectation(slice(0, 0), [])


def _allreduce(inputs: Inputs, place: Place) -> Expectation:
    return _sum_over(inputs, range(place.size), _share(place))


def _reduce(inputs: Inputs, place: Place) -> Expectation:
    return _sum_over(inputs, range(place.size), slice(0, place.count * (place.rank == ROOT)))


def _broadcast(inputs: Inputs, place: Place) -> Expectation:
    if place.size == 1:
        return _copy_of(inputs, ROOT, place.own)
    if place.rank == ROOT:  # its array would be right without any call
        return _nothing()
    among_receivers = Place(place.rank - (place.rank > ROOT), place.size - 1, place.count)
    return _copy_of(inputs, ROOT, _share(among_receivers))


def _reduce_scatter(inputs: Inputs, place: Place) -> Expectation:
    return _sum_over(inputs, range(place.size), place.own)


def _allgather(inputs: Inputs, place: Place) -> Expectation:
    return _copy_of(inputs, place.next, place.slice_of(place.next))


def _joined(inputs: Inputs, place: Place, parts: list[slice]) -> Expectation:
    """The whole result is one part of each rank's input."""
    slices = [inputs.values(rank, part.start, part.stop) for rank, part in enumerate(parts)]
    return Expectation(slice(0, place.count), [np.concatenate(slices)] if place.count else [])


def _alltoall(inputs: Inputs, place: Place) -> Expectation:
    return _joined(inputs, place, [place.own] * place.size)


def _gather(inputs: Inputs, place: Place) -> Expectation:
    if place.rank != ROOT:
        return _nothing()
    return _joined(inputs, place, [place.slice_of(rank) for rank in range(place.size)])


def _scatter(inputs: Inputs, place: Place) -> Expectation:
    return _copy_of(inputs, ROOT, place.own)


def _sendrecv(inputs: Inputs, place: Place) -> Expectation:
    return _copy_of(inputs, place.previous, slice(0, place.count))


def _send(inputs: Inputs, place: Place) -> Expectation:
    return _sendrecv(inputs, place) if place.rank % 2 else _nothing()


def _others(size: int) -> float:
    return (size - 1) / size


_ALL = (
    Collective(
        "allreduce",
        "All-reduce",
        _allreduce,
        lambda size: 2 * _others(size),
        in_place=True,
        same_everywhere=True,
        sums=True,
        takes_algorithm=True,
        by_process_group=True,
    ),
    Collective("reduce", "Reduce", _reduce, in_place=True, sums=True),
    Collective("broadcast", "Broadcast", _broadcast, in_place=True, same_everywhere=True),
    Collective(
        "reduce_scatter",
        "Reduce-scatter",
        _reduce_scatter,
        _others,
        slice_out=True,
        sliced=True,
        sums=True,
        takes_algorithm=True,
        by_process_group=True,
    ),
    Collective(
        "allgather",
        "All-gather",
        _allgather,
        _others,
        slice_in=True,
        sliced=True,
        same_everywhere=True,
        takes_algorithm=True,
        by_process_group=True,
    ),
    Collective("alltoall", "All-to-all", _alltoall, _others, sliced=True),
    Collective("gather", "Gather", _gather, _others, slice_in=True, sliced=True, takes_codec=False),
    Collective(
        "scatter", "Scatter", _scatter, _others, slice_out=True, sliced=True, takes_codec=False
    ),
    Collective(
        "sendrecv", "Send and receive in a ring", _sendrecv, takes_codec=False, point_to_point=True
    ),
    Collective("send", "Send one way in pairs", _send, takes_codec=False, point_to_point=True),
)
COLLECTIVES = {collective.name: collective for collective in _ALL}
