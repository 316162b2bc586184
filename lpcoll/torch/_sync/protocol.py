"""The messages of one broadcast.

1. Each rank tells the root its layout, and the root answers with the mismatches, if any.
2. Each worker tells the root the digest of its weights, while the root encodes.
3. The root tells each worker its place in a chain, along which an update then travels: one chain
   for the difference, and one for a full copy. So the root sends each once.

All are sends and receives, which have no order among the communicator's collectives. So a thread
can fetch while the program makes calls of its own.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lpcoll._communicator import Communicator
from lpcoll.torch._sync.layout import Layout, Spec, as_held, differences, mismatch

_TAG = int.from_bytes(b"lpcollWS", "big")
_LEAST_PIECE = 128 << 10
_MOST_PIECES = 128  # a rank passes on each piece as it comes, and needs the GIL for that


class Admission(NamedTuple):
    """What the root learns in step 1."""

    problem: str | None
    workers: list[int]
    version: int  # the highest of theirs
    layout: Layout  # which they share


@contextlib.contextmanager
def aborting(comm: Communicator | None) -> Iterator[None]:
    """End the communicator if this rank drops out half way, since the others would wait for it."""
    try:
        yield
    except BaseException:
        if comm:
            comm.abort()
        raise


def join(comm: Communicator, root: int, layout: Layout | None, version: int) -> str | None:
    """Take step 1, and return the mismatches. A rank of the trainer gives no layout."""
    _check_root(comm, root)
    _send(comm, root, [version, layout])
    problem: str | None = _receive(comm, root)
    return problem


def admit(comm: Communicator, layout: Layout) -> Admission:
    """Take step 1 on the root."""
    _check_root(comm, comm.rank)
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    versions: dict[int, int] = {}
    holders: dict[tuple[tuple[str, Spec], ...], list[int]] = {}
    for rank in others:
        version, held = _receive(comm, rank)
        if held is not None:
            versions[rank] = version
            specs = ((name, Spec(dtype, tuple(shape))) for name, (dtype, shape) in held.items())
            holders.setdefault(tuple(specs), []).append(rank)
    layouts = [(_on(ranks), dict(held)) for held, ranks in holders.items()]
    problem = _problem(layout, layouts)
    for rank in others:
        _send(comm, rank, problem)
    shared = layouts[0][1] if layouts else layout
    return Admission(problem, list(versions), max(versions.values(), default=0), shared)


def fetch(comm: Communicator, root: int, digest: bytes) -> tuple[int, memoryview]:
    """Take steps 2 and 3 on a worker. Return the version and the update, which may be empty."""
    _send(comm, root, digest.hex())
    version, size, source, target = _receive(comm, root)
    data = np.empty(size, np.uint8).data
    sends = []
    for piece, request in [(piece, comm.irecv(piece, source, _TAG)) for piece in _pieces(data)]:
        request.wait()
        if target is not None:
            sends.append(comm.isend(piece, target, _TAG))
    for request in sends:
        request.wait()
    return version, data


def digests(comm: Communicator, workers: list[int]) -> dict[int, bytes]:
    """Take step 2 on the root."""
    return {rank: bytes.fromhex(_receive(comm, rank)) for rank in workers}


def deliver(comm: Communicator, chain: list[int], version: int, data: memoryview) -> int:
    """Take step 3 on the root, for one chain. Return the bytes of the update that it sent."""
    if not chain:
        return 0
    for source, rank, target in zip([comm.rank, *chain], chain, [*chain[1:], None], strict=False):
        _send(comm, rank, [version, len(data), source, target])
    for request in [comm.isend(piece, chain[0], _TAG) for piece in _pieces(data)]:
        request.wait()
    return len(data)


def _check_root(comm: Communicator, root: int) -> None:
    """Compare with a neighbour. Ranks with different roots would wait until the timeout."""
    if comm.size > 1:
        before = (comm.rank - 1) % comm.size
        theirs = np.empty(1, np.int64)
        sent = comm.isend(np.array([root], np.int64), (comm.rank + 1) % comm.size, _TAG + 1)
        comm.recv(theirs, before, _TAG + 1)
        sent.wait()
        if theirs[0] != root:
            raise ValueError(f"root is {root} on this rank, but {theirs[0]} on rank {before}")


def _problem(layout: Layout, layouts: list[tuple[str, Layout]]) -> str | None:
    lines = [
        line
        for where, held in layouts
        for line in differences(as_held(layout, held), "on the root", held, where)
    ]
    if not lines:  # each suits the root, but only one rounding of its weights is sent
        for where, held in layouts[1:]:
            lines += differences(layouts[0][1], layouts[0][0], held, where)
    return mismatch(lines) if lines else None


def _on(ranks: list[int]) -> str:
    return f"on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _pieces(data: memoryview) -> list[memoryview]:
    size = max(_LEAST_PIECE, -(-len(data) // _MOST_PIECES))
    return [data[start : start + size] for start in range(0, len(data), size)]


def _send(comm: Communicator, rank: int, value: Any) -> None:
    data = zlib.compress(json.dumps(value).encode(), 1)
    comm.send(np.array([len(data)], np.int64), rank, _TAG)
    comm.send(data, rank, _TAG)


def _receive(comm: Communicator, rank: int) -> Any:
    size = np.empty(1, np.int64)
    comm.recv(size, rank, _TAG)
    data = bytearray(int(size[0]))
    comm.recv(data, rank, _TAG)
    return json.loads(zlib.decompress(data))
