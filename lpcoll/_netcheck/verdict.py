"""Tells from the paths between hosts which links are slower than the rest.

A path is no faster than the links at its two ends. So a host's link is at least as fast as its best
path, and is itself at fault only if all its paths are slow.
"""

import statistics
from collections.abc import Mapping
from typing import Literal, NamedTuple

from lpcoll.bench._model import Link

Path = tuple[int, int]  # from one host to another
Paths = Mapping[Path, Link]
Kind = Literal["sends", "receives", "round trip"]

_SLOW_RATE = 2 / 3  # of the usual one, so that a bond that has lost one of two cables shows
_LONG_ROUND_TRIP = 2  # times the usual one, and this much more, which a busy core cannot explain:
_JITTER_SECONDS = 1e-3


class Finding(NamedTuple):
    """One figure of a host's own link, or with a `peer` of one path, that is worse than usual.

    Attributes:
        kind: a rate from or to the host, or the round trip.
        value: in bits a second, or in seconds.
        paths: those that show it.
    """

    kind: Kind
    host: int
    peer: int | None
    value: float
    paths: list[Path]


class Verdict(NamedTuple):
    """The link of most hosts, and what is worse: hosts before paths, and the worst first."""

    usual: Link
    findings: list[Finding]

    @property
    def slowest(self) -> Link:
        """The link that sets the pace of a collective."""
        rates = [each.value for each in self.findings if each.kind != "round trip"]
        trips = [each.value for each in self.findings if each.kind == "round trip"]
        return Link(
            min(rates, default=self.usual.bits_per_second),
            max(trips, default=self.usual.round_trip),
        )


class _End(NamedTuple):
    """One direction of a host's link."""

    kind: Kind
    host: int


def judge(paths: Paths) -> Verdict:
    """`paths` has both directions of each pair that was measured."""
    # As a cost, each figure is worse the greater it is.
    rates = _Costs(
        {path: -link.bits_per_second for path, link in paths.items()}, "sends", "receives"
    )
    trips = _Costs(
        {(a, b): min(paths[a, b].round_trip, paths[b, a].round_trip) for a, b in paths if a < b},
        "round trip",
        "round trip",
    )
    findings = rates.above(_SLOW_RATE * rates.usual)
    findings += trips.above(_LONG_ROUND_TRIP * trips.usual + _JITTER_SECONDS)
    findings.sort(key=lambda each: each.peer is not None)
    return Verdict(Link(-rates.usual, trips.usual), findings)


class _Costs:
    """One figure of every path, and the best that each end of a path has shown."""

    def __init__(self, costs: Mapping[Path, float], *kinds: Kind) -> None:
        self._costs = costs
        self._ends = {path: [*map(_End, kinds, path)] for path in costs}
        self._paths: dict[_End, list[Path]] = {}
        for path, ends in self._ends.items():
            for end in ends:
                self._paths.setdefault(end, []).append(path)
        self._best = {end: min(costs[p] for p in paths) for end, paths in self._paths.items()}
        self.usual = statistics.median_low(self._best.values())

    def above(self, limit: float) -> list[Finding]:
        """Return the ends at fault, and then the paths that those do not explain."""
        faulty = {end for end in self._best if self._is_at_fault(end, limit)}
        findings = [
            Finding(end.kind, end.host, None, abs(self._best[end]), self._paths[end])
            for end in sorted(faulty, key=lambda end: (-self._best[end], end))
        ]
        for path, cost in sorted(self._costs.items(), key=lambda item: -item[1]):
            if cost > limit and faulty.isdisjoint(self._ends[path]):
                findings.append(Finding(self._ends[path][0].kind, *path, abs(cost), [path]))
        return findings

    def _is_at_fault(self, end: _End, limit: float) -> bool:
        """That takes two paths, and one whose other end is known to do better."""
        paths = self._paths[end]
        if self._best[end] <= limit or len(paths) < 2:
            return False
        return any(self._best[other] <= limit for path in paths for other in self._ends[path])
