"""The collectives that can be timed: what each should produce, and how its bandwidth is counted.

As in nccl-tests, a size is that of the call's larger array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lpcoll.bench._inputs import Floats, Inputs

TILE = 16384
ROOT = 0


@dataclass(frozen=True)
class Place:
    """One rank of a call on `count` values."""

    rank: int
    size: int
    count: int

    def slice_of(self, rank: int) -> slice:
        return slice(rank * self.count // self.size, (rank + 1) * self.count // self.size)


class Expectation(NamedTuple):
    """The part of its result that a rank checks, and the arrays whose sum it should be."""

    part: slice
    terms: list[Floats]


@dataclass(frozen=True)
class Collective:
    """`bus_factor` turns algbw into the traffic on a rank's link, given the number of ranks."""

    title: str
    expect: Callable[[Inputs, Place], Expectation]
    bus_factor: Callable[[int], float]
    same_everywhere: bool = False
    sliced: bool = False
    by_process_group: bool = False  # whether that path has it
    sums: bool = False


def _share(place: Place) -> slice:
    """Where all ranks get the same result, each checks only a share of it."""
    tiles = -(-place.count // TILE)
    edges = (-(-tiles * rank // place.size) * TILE for rank in (place.rank, place.rank + 1))
    return slice(*(min(place.count, edge) for edge in edges))


def _sum_over(inputs: Inputs, ranks: range, part: slice) -> Expectation:
    wanted = ranks if part.stop > part.start else []
    return Expectation(part, [inputs.values(rank, part.start, part.stop) for rank in wanted])


def _allreduce(inputs: Inputs, place: Place) -> Expectation:
    return _sum_over(inputs, range(place.size), _share(place))


def _reduce(inputs: Inputs, place: Place) -> Expectation:
    return _sum_over(inputs, range(place.size), slice(0, place.count * (place.rank == ROOT)))


def _broadcast(inputs: Inputs, place: Place) -> Expectation:
    return _sum_over(inputs, range(ROOT, ROOT + 1), _share(place))


def _reduce_scatter(inputs: Inputs, place: Place) -> Expectation:
    return _sum_over(inputs, range(place.size), place.slice_of(place.rank))


def _allgather(inputs: Inputs, place: Place) -> Expectation:
    peer = (place.rank + 1) % place.size  # its own slice would be right without any call
    return _sum_over(inputs, range(peer, peer + 1), place.slice_of(peer))


def _alltoall(inputs: Inputs, place: Place) -> Expectation:
    own = place.slice_of(place.rank)
    slices = [inputs.values(rank, own.start, own.stop) for rank in range(place.size)]
    return Expectation(slice(0, place.count), [np.concatenate(slices)] if place.count else [])


def _others(size: int) -> float:
    return (size - 1) / size


COLLECTIVES = {
    "allreduce": Collective(
        "All-reduce",
        _allreduce,
        lambda size: 2 * _others(size),
        True,
        by_process_group=True,
        sums=True,
    ),
    "reduce": Collective("Reduce", _reduce, lambda size: 1, sums=True),
    "broadcast": Collective("Broadcast", _broadcast, lambda size: 1, True),
    "reduce_scatter": Collective(
        "Reduce-scatter", _reduce_scatter, _others, sliced=True, by_process_group=True, sums=True
    ),
    "allgather": Collective(
        "All-gather", _allgather, _others, True, sliced=True, by_process_group=True
    ),
    "alltoall": Collective("All-to-all", _alltoall, _others, sliced=True),
}
