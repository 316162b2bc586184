"""The one all-gather in which ranks first find each other, over MPI or a key-value store."""

import contextlib
import functools
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from lpcoll._deadline import Deadline
from lpcoll._errors import MismatchError, TimeoutError


class Rendezvous(NamedTuple):
    """`allgather(mine, timeout)` returns all ranks' bytes, joined in rank order."""

    rank: int
    size: int
    allgather: Callable[..., bytes]
    takes_key: bool = False  # its connections are lpcoll's own, and `allgather` has a `key=`

    def with_key(self, key: Any) -> "Rendezvous":
        """Return it with its connections under that key, which is as in `lpcoll_options`."""
        if not (self.takes_key and key):
            return self
        return self._replace(allgather=functools.partial(self.allgather, key=key))


class Store(Protocol):
    """What `from_store` needs. With torch's `check` too, it uses that."""

    def set(self, key: str, value: Any, /) -> object:
        """Publish bytes to all ranks, if possible in place of any that the key had."""

    def get(self, key: str, /) -> bytes | None:
        """Return a key's bytes. For a missing key, wait, return None or raise KeyError."""


_WARNING_SECONDS = 60.0
_LONGEST_PAUSE = 0.05
_POLLS_PER_SECOND = 2000  # of all waiting ranks together; rank 0's requests queue behind them
_NONCE_BYTES = 16

ALONE = Rendezvous(0, 1, lambda mine, timeout: mine)

# MPI goes on writing into the buffers of a collective that nobody waits for any more.
_abandoned_by_mpi: list[object] = []

# Who is in a rendezvous, by the store's id, the prefix and the rank.
_turns: dict[tuple[int, str, int], object] = {}

# How many each has made on a write-once store. Holding the store keeps its id from being reused.
_counts: dict[tuple[int, str, int], tuple[Store, int]] = {}


class _Wait:
    """The deadline of one rendezvous, and the one warning before it."""

    def __init__(self, timeout: float) -> None:
        self.deadline = Deadline(timeout)
        self._warned = False

    def attempts(self, awaited: Callable[[], str], longest_pause: float) -> Iterator[None]:
        """Yield whenever it is time to look again for the one whom `awaited` names."""
        deadline = self.deadline
        for _ in deadline.attempts(longest_pause):
            yield
            if not self._warned and deadline.waited >= min(_WARNING_SECONDS, deadline.seconds / 2):
                self._warned = True
                logging.getLogger("lpcoll").warning(
                    "lpcoll: waited %.1f s for %s to create the communicator; the timeout is %g s",
                    *(deadline.waited, awaited(), deadline.seconds),
                )


def over_mpi(mpi_comm: Any) -> Rendezvous:
    """Return a rendezvous over an mpi4py communicator, which is not used afterwards."""
    if not hasattr(mpi_comm, "Igather") or not mpi_comm or mpi_comm.Is_inter():
        raise TypeError(
            "mpi_comm must be an mpi4py intracommunicator, such as MPI.COMM_WORLD, "
            f"not {type(mpi_comm).__name__}"
        )
    from mpi4py import MPI

    if MPI.Is_finalized() or not MPI.Is_initialized():
        raise ValueError("MPI is not running; create the communicator between Init and Finalize")
    rank, size = mpi_comm.Get_rank(), mpi_comm.Get_size()
    return Rendezvous(rank, size, functools.partial(_allgather_over_mpi, mpi_comm))


def _allgather_over_mpi(mpi_comm: Any, mine: bytes, timeout: float) -> bytes:
    """Gather and broadcast, because Open MPI's Iallgather connects every pair of ranks."""
    size, wait = mpi_comm.Get_size(), _Wait(timeout)
    failure = f"not all {size} ranks created the communicator within"

    def start(collective: Callable[..., Any], *buffers: object) -> tuple[Any, ...]:
        _abandoned_by_mpi.append(in_use := (collective(*buffers), *buffers))
        return in_use

    def finish(in_use: tuple[Any, ...]) -> None:
        for _ in wait.attempts(lambda: f"all {size} ranks", longest_pause=0.002):
            if in_use[0].Test():
                return _abandoned_by_mpi.remove(in_use)
        raise TimeoutError(f"{failure} {timeout:g} s")

    everyone = bytearray(size * len(mine))
    gathered = bytearray(everyone) if mpi_comm.Get_rank() == 0 else None
    gather = start(mpi_comm.Igather, mine, gathered)
    try:
        finish(gather)
        everyone = gathered or everyone
    finally:  # so that the ranks' later collectives on `mpi_comm` still pair up
        broadcast = start(mpi_comm.Ibcast, everyone)
    finish(broadcast)
    if not any(everyone):
        raise TimeoutError(f"{failure} the time that rank 0 waited")
    return bytes(everyone)


def over_store(store: Store, rank: int, size: int, prefix: str = "lpcoll") -> Rendezvous:
    """Return a rendezvous through a store, which may hold what any earlier ones have left."""
    if not (hasattr(store, "set") and hasattr(store, "get")):
        raise TypeError(
            "store must have set(key, value) and get(key), as torch.distributed's stores do; "
            f"{type(store).__name__} does not"
        )

    def allgather(mine: bytes, timeout: float) -> bytes:
        kind = _StoreAllgather if _replaces_values(store, prefix) else _WriteOnceAllgather
        return kind(store, prefix, rank, size, timeout).run(mine)

    return Rendezvous(rank, size, allgather)


def _replaces_values(store: Store, prefix: str) -> bool:
    """Some stores, such as JAX's, refuse or ignore a second value for a key. torch's do not."""
    if hasattr(store, "check"):
        return True
    key = f"{prefix}/probe/{os.urandom(_NONCE_BYTES).hex()}"
    store.set(key, b"1")
    with contextlib.suppress(Exception):
        store.get(key)  # for a cache to keep
        store.set(key, b"2")
        return bytes(store.get(key) or b"") == b"2"
    return False


class _Round(NamedTuple):
    """What rank 0 announces."""

    nonce: str
    size: int
    awaited: int  # the lowest rank that has not answered; `size` once the result is there
    beat: int = 0  # rises, to show that this is not what a dead rank 0 has left

    def __bytes__(self) -> bytes:
        return " ".join(map(str, self)).encode()

    @classmethod
    def parse(cls, text: bytes) -> "_Round | None":
        """Return None for anything else, such as a file that is being written."""
        found = re.fullmatch(rb"(\w+) (\d+) (\d+) (\d+)", text)
        return cls(found[1].decode(), *map(int, found.groups()[1:])) if found else None

    @property
    def is_open(self) -> bool:
        return self.awaited < self.size


class _StoreAllgather:
    """One rank's part in a round. The keys, after the prefix:

    - `round`: rank 0 announces its round there, under a fresh nonce.
    - `NONCE/RANK`: that rank's answer, which starts with a fresh nonce of its own.
    - `NONCE/all`: the result, which is all answers.

    Rank 0 reads only keys under its nonce, and the others accept only a result with theirs. So
    nothing from before a restart is taken. The others answer every open round that they see, and
    wait only by reading `round`: a `get` that blocks would never return from a dead round's key.
    """

    def __init__(self, store: Store, prefix: str, rank: int, size: int, timeout: float) -> None:
        self._store, self._prefix, self._rank, self._size = store, prefix, rank, size
        self._timeout, self._wait = timeout, _Wait(timeout)
        self._nonce = os.urandom(_NONCE_BYTES)
        self._round: _Round | None = None  # the latest that this rank has read
        self._is_live = False  # whether that was announced while this rank looked on

    def run(self, mine: bytes) -> bytes:
        """Return all ranks' bytes."""
        answer = self._nonce + mine
        with self._turn():
            answers = self._lead(answer) if self._rank == 0 else self._follow(answer)
        starts = range(0, len(answers), len(answer))
        return b"".join(answers[at + _NONCE_BYTES : at + len(answer)] for at in starts)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Threads that play the same rank take turns, or each would replace the other's keys."""
        role = id(self._store), self._prefix, self._rank
        try:
            for _ in self._wait.attempts(lambda: "another thread", _LONGEST_PAUSE):
                if _turns.setdefault(role, self) is self:
                    break
            else:
                raise self._timed_out(self._rank, ": another of its threads was creating one")
            yield
        finally:
            if _turns.get(role) is self:
                del _turns[role]

    def _lead(self, answer: bytes) -> bytes:
        nonce, peers = self._nonce.hex(), range(1, self._size)
        self._set(f"{nonce}/all", b"none yet")  # so that reading it never blocks
        for peer in peers:
            self._await_answer(nonce, peer)
        # Only now, since a rank that has started again in the meantime has replaced its answer.
        answers = b"".join([answer, *(self._get(f"{nonce}/{peer}") for peer in peers)])
        self._set(f"{nonce}/all", zlib.compress(answers))  # they are mostly zeros
        self._set("round", bytes(_Round(nonce, self._size, awaited=self._size)))
        return answers

    def _await_answer(self, nonce: str, peer: int) -> None:
        for beat, _ in enumerate(self._wait.attempts(lambda: f"rank {peer}", _LONGEST_PAUSE)):
            self._set("round", bytes(_Round(nonce, self._size, peer, beat)))
            if self._get(f"{nonce}/{peer}"):
                return
        raise self._timed_out(peer)

    def _follow(self, answer: bytes) -> bytes:
        answered = None
        for current in self._rounds():
            if answered and (current.nonce != answered or not current.is_open):
                answers = self._result(answered)
                if answers.startswith(self._nonce, self._rank * len(answer)):
                    self._compare_sizes(len(answers) // len(answer))
                    return answers
                answered = None
            if current.is_open and not answered:
                self._set(f"{current.nonce}/{self._rank}", answer)
                answered = current.nonce
            if self._is_live:
                self._compare_sizes(current.size)
        raise self._timed_out(self._missing_rank(), self._doubt())

    def _rounds(self) -> Iterator[_Round]:
        """Yield each announcement that this rank sees before the deadline."""
        longest_pause = max(_LONGEST_PAUSE, self._size / _POLLS_PER_SECOND)
        attempts = self._wait.attempts(lambda: f"rank {self._missing_rank()}", longest_pause)
        for count, _ in enumerate(attempts):
            current = _Round.parse(self._get("round"))
            if not current or current == self._round:
                continue
            if not self._round or current.nonce != self._round.nonce:
                self._wait.deadline.hurry()  # the result may be near
            self._round, self._is_live = current, count > 0
            yield current

    def _result(self, nonce: str) -> bytes:
        try:
            return zlib.decompress(self._get(f"{nonce}/all"))
        except zlib.error:
            return b""

    def _compare_sizes(self, size: int) -> None:
        if size != self._size:
            raise MismatchError(
                f"ranks disagree on the size: rank 0 has {size}, rank {self._rank} has "
                f"{self._size}",
                0,
            )

    def _missing_rank(self) -> int:
        if self._round and self._is_live:
            for peer in range(self._round.awaited, self._size):  # rank 0 may have ended since
                if peer != self._rank and not self._has(f"{self._round.nonce}/{peer}"):
                    return peer
        return 0

    def _doubt(self) -> str:
        """A rank 0 that is blocked in `get` looks like one that has died there."""
        last = self._round
        if self._is_live or hasattr(self._store, "check") or not last or not last.is_open:
            return ""
        return "" if last.awaited == self._rank else f", or is blocked on rank {last.awaited}'s key"

    def _timed_out(self, rank: int, remark: str = "") -> TimeoutError:
        return TimeoutError(
            f"rank {rank} of {self._size} did not create the communicator within "
            f"{self._timeout:g} s{remark}",
            rank,
        )

    def _set(self, name: str, value: bytes) -> None:
        self._store.set(f"{self._prefix}/{name}", value)

    def _has(self, name: str) -> bool:
        """Whether a key is known to be set, without blocking."""
        return hasattr(self._store, "check") and bool(self._store.check([f"{self._prefix}/{name}"]))

    def _get(self, name: str) -> bytes:
        """Return a key's bytes, or none if it is missing."""
        if hasattr(self._store, "check") and not self._has(name):
            return b""
        try:
            value = self._store.get(f"{self._prefix}/{name}")
        except KeyError:
            return b""
        return b"" if value is None else bytes(value)


class _WriteOnceAllgather(_StoreAllgather):
    """Each rank numbers its rendezvous itself, so a restarted job needs a new prefix."""

    def run(self, mine: bytes) -> bytes:
        """Return all ranks' bytes."""
        role = id(self._store), self._prefix, self._rank
        _, number = _counts.get(role, (self._store, 0))
        _counts[role] = self._store, number + 1
        self._set(f"{number}/{self._rank}", mine)
        return b"".join(self._await_value(number, peer) for peer in range(self._size))

    def _await_value(self, number: int, peer: int) -> bytes:
        for _ in self._wait.attempts(lambda: f"rank {peer}", _LONGEST_PAUSE):
            if value := self._get(f"{number}/{peer}"):
                return value
        raise self._timed_out(peer)
