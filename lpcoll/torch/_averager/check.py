"""The check that opens every round: do the ranks fit together, and whose state counts?"""

import logging
from collections import Counter
from typing import NamedTuple

import numpy as np

from lpcoll._communicator import Communicator
from lpcoll._errors import Error, MismatchError
from lpcoll.torch._averager.state import hash_of

# A rank's `part` is one of these, or the index of a fragment.
CREATING, WHOLE = -2, -1

_logger = logging.getLogger("lpcoll")


class Settings(NamedTuple):
    """Hashes of what must be equal on all ranks."""

    shapes: int
    outer_optimizer: int
    fragments: int
    elastic: int
    codec: int
    error_feedback: int

    @classmethod
    def of(cls, **values: object) -> "Settings":
        """Hash each value's `repr`."""
        return cls(**{name: hash_of(repr(value).encode()) for name, value in values.items()})

    def differences(self, other: "Settings") -> str:
        """Name the settings that differ."""
        words = {"shapes": "the parameters' shapes, dtypes or shards"}
        differing = (name for name in self._fields if getattr(self, name) != getattr(other, name))
        return ", and in ".join(words.get(name, f"{name}=") for name in differing)


class Status(NamedTuple):
    """What a rank tells the others.

    Attributes:
        part: what it has come to average.
        is_newcomer: whether it has joined, and has yet to finish creating its averager.
        has_trained: whether its state comes from a round or a checkpoint.
        rounds: those of its state.
        digest: of its state.
        history: a digest of the measures that choose its codecs.
        site: shared by the ranks that hold the shards of one model.
    """

    part: int
    is_newcomer: int
    has_trained: int
    rounds: int
    digest: int
    history: int
    site: int


def compare(comm: Communicator, settings: Settings, status: Status) -> tuple[list[Status], int]:
    """Return every rank's status, and the rank whose state counts. Collective."""
    mine = np.array([*settings, *status], np.int64)
    rows = comm.allgather(mine, np.empty((comm.size, mine.size), np.int64), codec="exact").tolist()
    statuses = [Status(*row[len(settings) :]) for row in rows]
    members = [rank for rank, each in enumerate(statuses) if not each.is_newcomer]
    if not members:
        raise Error("all ranks that had the agreed weights were lost while this one was joining")
    _check_settings(comm, [Settings(*row[: len(settings)]) for row in rows], members)
    _check_calls(comm.rank, {rank: statuses[rank].part for rank in members})

    votes = Counter(statuses[rank].digest for rank in members)

    def merit(rank: int) -> tuple[int, ...]:
        each = statuses[rank]
        return each.has_trained, each.rounds, votes[each.digest], -rank

    return statuses, max(members, key=merit)


def _check_settings(comm: Communicator, settings: list[Settings], members: list[int]) -> None:
    """Members that differ all raise. A newcomer that differs from them raises alone."""
    first, mine = settings[members[0]], settings[comm.rank]
    differing = [rank for rank, each in enumerate(settings) if each != first]
    if not differing:
        return
    # Newcomers leave one at a time, so that those who stay are always a majority.
    leaving = differing[-1]
    if comm.rank == leaving or set(differing) & set(members):
        other = next(rank for rank, each in enumerate(settings) if each != mine)
        raise MismatchError(
            f"the Averager of rank {comm.rank} differs from that of rank {other} in "
            f"{mine.differences(settings[other])}",
            other,
        )
    _logger.warning(
        "lpcoll: a newcomer is refused: it differs in %s", first.differences(settings[leaving])
    )
    comm.barrier()  # which fails, since that rank never calls it


def _check_calls(own: int, parts: dict[int, int]) -> None:
    names = {CREATING: "Averager()", WHOLE: "average()"}
    calls = {rank: names.get(part, "start()") for rank, part in parts.items()}
    mine = own if own in calls else min(calls)
    for rank, call in calls.items():
        if call != calls[mine]:
            raise MismatchError(f"rank {mine} called {calls[mine]}, but rank {rank} {call}", rank)
