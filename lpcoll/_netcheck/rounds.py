"""Chooses the pairs of hosts to measure, so that the time does not grow with the job."""

import random
from collections.abc import Callable, Iterator, Sequence

from lpcoll._netcheck.verdict import Path, Paths, judge
from lpcoll.bench._model import Link

_FEWEST_ROUNDS = 3  # in which every host has at least two partners
_MOST_ROUNDS = 15  # in which 16 hosts have all
_ROUNDS_SECONDS, _RECHECK_SECONDS = 15, 10
_RECHECKS = 2  # for each finding


def measure_paths(
    hosts: int, measure: Callable[[Sequence[Path]], Paths], clock: Callable[[], float]
) -> dict[Path, Link]:
    """Return the paths that were measured. Both functions must give all ranks the same."""
    paths: dict[Path, Link] = {}
    deadline = clock() + _ROUNDS_SECONDS
    for done, pairs in enumerate(rounds(hosts), 1):
        paths |= measure(pairs)
        if done >= _FEWEST_ROUNDS and clock() > deadline:
            break

    # A pair may have been slow for a moment, or because others shared a switch's uplink with it.
    rechecked: list[Path] = []
    deadline = clock() + _RECHECK_SECONDS
    while (pair := _next_suspect(paths, rechecked)) and clock() < deadline:
        rechecked.append(pair)
        for path, link in measure([pair]).items():
            paths[path] = Link(
                max(link.bits_per_second, paths[path].bits_per_second),
                min(link.round_trip, paths[path].round_trip),
            )
    return paths


def rounds(hosts: int) -> Iterator[list[Path]]:
    """Yield rounds of a round-robin tournament, in each of which a host has one partner at most."""
    circle = hosts - 1 + hosts % 2
    turns = list(range(circle))
    random.Random(0).shuffle(turns)  # hosts with neighbouring numbers tend to share a switch
    for turn in turns[:_MOST_ROUNDS]:
        pairs = [((turn - k) % circle, (turn + k) % circle) for k in range(1, circle // 2 + 1)]
        yield pairs if hosts % 2 else [*pairs, (turn, circle)]


def _next_suspect(paths: Paths, rechecked: Sequence[Path]) -> Path | None:
    """Every finding gets its first recheck before any gets its second."""
    suspects = []
    for finding in judge(paths).findings:
        pairs = [(min(path), max(path)) for path in finding.paths]
        suspects.append((sum(map(rechecked.count, pairs)), min(pairs, key=rechecked.count)))
    count, pair = min(suspects, key=lambda each: each[0], default=(_RECHECKS, None))
    return pair if count < _RECHECKS else None
