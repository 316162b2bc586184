"""Gives all ranks one rank's state. A tensor travels only to the ranks that lack it."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lpcoll._codec import decode, encode
from lpcoll._communicator import Communicator
from lpcoll._errors import Error
from lpcoll.torch._averager.state import State, entries, flat

_TAG = 0x6C70_6176_6572_6167  # apart from the program's own messages
_CHUNK = 1 << 20  # values in a message
_BETWEEN_BARRIERS = 8 << 20  # bytes


def share(comm: Communicator, source: int, state: State) -> State:
    """Return the state of rank `source`, and leave this rank's as it is. Collective."""
    size = comm.broadcast(len(state.manifest), source, codec="exact")
    text = bytearray(state.manifest if comm.rank == source else size)
    comm.broadcast(np.frombuffer(text, np.uint8), source, codec="exact")
    manifest = bytes(text)

    wanted, held = entries(manifest), entries(state.manifest)
    is_lacking = np.array([[entry] != held[i : i + 1] for i, entry in enumerate(wanted)], np.uint8)
    lacking = np.empty((comm.size, len(wanted)), np.uint8)
    comm.allgather(is_lacking, lacking, codec="exact")
    own = state.tensors()
    tensors = [entry.empty() if is_lacking[i] else own[i] for i, entry in enumerate(wanted)]

    receivers = [np.flatnonzero(column).tolist() for column in lacking.T]
    moves = [(flat(x), ranks) for x, ranks in zip(tensors, receivers, strict=True) if ranks]
    if to_all := [values for values, ranks in moves if len(ranks) == comm.size - 1]:
        comm.broadcast(to_all, source, codec="lossless")
    _send_each(comm, source, [move for move in moves if len(move[1]) < comm.size - 1])

    if manifest == state.manifest:
        return state
    received = state.replaced(manifest, tensors)
    if received.manifest != manifest:
        raise Error(f"the agreed state of rank {source} changed while it was being sent", source)
    return received


def _send_each(comm: Communicator, source: int, moves: Sequence[tuple[Tensor, list[int]]]) -> None:
    """Fill each tensor on its ranks. Barriers keep the ranks that only wait from timing out."""
    sent = 0
    for values, ranks in moves:
        for start in range(0, values.numel(), _CHUNK):
            chunk = values[start : start + _CHUNK]
            payload = encode(chunk, "lossless") if comm.rank == source else None
            for rank in ranks:
                if payload is not None:
                    comm.send(np.array([len(payload)], np.int64), rank, _TAG)
                    comm.send(np.frombuffer(payload, np.uint8), rank, _TAG)
                elif comm.rank == rank:
                    _receive(comm, source, chunk)
                sent += chunk.nbytes
                if sent >= _BETWEEN_BARRIERS:
                    comm.barrier()
                    sent = 0
    comm.barrier()


def _receive(comm: Communicator, source: int, chunk: Tensor) -> None:
    size = np.empty(1, np.int64)
    comm.recv(size, source, _TAG)
    payload = np.empty(size[0], np.uint8)
    comm.recv(payload, source, _TAG)
    decode(payload.data, chunk)
