"""The one all-gather in which ranks first find each other, over MPI or a key-value store."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from lpcoll._deadline import Deadline
from lpcoll._errors import TimeoutError


class Rendezvous(NamedTuple):
    """`allgather(mine, timeout)` returns all ranks' bytes, joined in rank order."""

    rank: int
    size: int
    allgather: Callable[[bytes, float], bytes]


class Store(Protocol):
    """What `from_store` needs. With torch's `add` and `check` too, it uses those."""

    def set(self, key: str, value: Any, /) -> object:
        """Publish bytes to all ranks."""

    def get(self, key: str, /) -> bytes | None:
        """Return a key's bytes. For a missing key, wait, return None or raise KeyError."""


_WARNING_SECONDS = 60.0

ALONE = Rendezvous(0, 1, lambda mine, timeout: mine)

# MPI goes on writing into the buffers of an all-gather that nobody waits for any more.
_abandoned_by_mpi: list[object] = []

# For stores that cannot count, by id and key. Holding the store keeps its id from being reused.
_counts: dict[tuple[int, str], tuple[Store, int]] = {}


class _Wait:
    """The deadline of one rendezvous, and the one warning before it."""

    def __init__(self, timeout: float) -> None:
        self._deadline = Deadline(timeout)
        self._warned = False

    def attempts(self, awaited: str, longest_pause: float) -> Iterator[None]:
        """Yield whenever it is time to look again for `awaited`."""
        deadline = self._deadline
        for _ in deadline.attempts(longest_pause):
            yield
            if not self._warned and deadline.waited >= min(_WARNING_SECONDS, deadline.seconds / 2):
                self._warned = True
                logging.getLogger("lpcoll").warning(
                    "lpcoll: waited %.1f s for %s to create the communicator; the timeout is %g s",
                    *(deadline.waited, awaited, deadline.seconds),
                )


def over_mpi(mpi_comm: Any) -> Rendezvous:
    """Return a rendezvous over an mpi4py communicator, which is not used afterwards."""
    if not hasattr(mpi_comm, "Iallgather") or not mpi_comm or mpi_comm.Is_inter():
        raise TypeError(
            "mpi_comm must be an mpi4py intracommunicator, such as MPI.COMM_WORLD, "
            f"not {type(mpi_comm).__name__}"
        )
    from mpi4py import MPI

    if MPI.Is_finalized() or not MPI.Is_initialized():
        raise ValueError("MPI is not running; create the communicator between Init and Finalize")
    rank, size = mpi_comm.Get_rank(), mpi_comm.Get_size()

    def allgather(mine: bytes, timeout: float) -> bytes:
        everyone = bytearray(size * len(mine))
        request = mpi_comm.Iallgather(mine, everyone)
        _abandoned_by_mpi.append(in_use := (request, mine, everyone))
        for _ in _Wait(timeout).attempts(f"all {size} ranks", longest_pause=0.002):
            if request.Test():
                _abandoned_by_mpi.remove(in_use)
                return bytes(everyone)
        raise TimeoutError(f"not all {size} ranks created the communicator within {timeout:g} s")

    return Rendezvous(rank, size, allgather)


def over_store(store: Store, rank: int, size: int, prefix: str = "lpcoll") -> Rendezvous:
    """Return a rendezvous through a store. Each rank numbers them there, so a store serves many."""
    if not (hasattr(store, "set") and hasattr(store, "get")):
        raise TypeError(
            "store must have set(key, value) and get(key), as torch.distributed's stores do; "
            f"{type(store).__name__} does not"
        )

    def allgather(mine: bytes, timeout: float) -> bytes:
        deadline = _Wait(timeout)
        number = _next_number(store, f"{prefix}/meetings/{rank}")
        store.set(f"{prefix}/{number}/{rank}", mine)
        infos = []
        for peer in range(size):
            attempts = deadline.attempts(f"rank {peer}", longest_pause=0.05)
            info = _await_key(store, f"{prefix}/{number}/{peer}", attempts)
            if info is None:
                raise TimeoutError(
                    f"rank {peer} of {size} did not create the communicator within {timeout:g} s",
                    peer,
                )
            infos.append(info)
        return b"".join(infos)

    return Rendezvous(rank, size, allgather)


def _next_number(store: Store, key: str) -> int:
    if hasattr(store, "add"):
        return int(store.add(key, 1))
    _, count = _counts.get((id(store), key), (store, 0))
    _counts[id(store), key] = store, count + 1
    return count + 1


def _await_key(store: Store, key: str, attempts: Iterator[None]) -> bytes | None:
    for _ in attempts:
        if hasattr(store, "check") and not store.check([key]):
            continue
        try:
            value = store.get(key)
        except KeyError:
            continue
        if value is not None:
            return bytes(value)
    return None
