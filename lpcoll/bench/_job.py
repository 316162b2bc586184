"""The ranks of a run, and how they compare notes. It needs no MPI."""

import json
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

import lpcoll
from lpcoll.bench._flags import UsageError


class Job:
    """A communicator for the benchmark's own exact traffic, and the ranks' host names."""

    def __init__(self, interface: str | None, timeout: float, cleanup: ExitStack) -> None:
        self._interface = interface
        self._timeout = timeout
        self.on_exit = cleanup.callback
        try:
            self.comm = self.connect("auto")
        except ValueError as error:
            raise UsageError(str(error)) from None
        self.rank = self.comm.rank
        self.size = self.comm.size
        self.hosts: list[str] = self.allgather(socket.gethostname())

    def connect(self, transport: str) -> lpcoll.Communicator:
        """Return a new communicator over all ranks, which lasts as long as the run."""
        comm = lpcoll.Communicator(
            transport=transport, interface=self._interface, timeout=self._timeout
        )
        self.on_exit(comm.close)
        return comm

    def allgather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which is anything small that JSON can hold."""
        mine = np.frombuffer(json.dumps(value).encode(), np.uint8)
        width = np.array([mine.size])
        self.comm.allreduce(width, op="max")
        table = np.zeros((self.size, width[0]), np.uint8)
        table[self.rank, : mine.size] = mine
        self.comm.allreduce(table)
        return [json.loads(row.tobytes().rstrip(b"\0")) for row in table]

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """If a step of the set-up fails on any rank, raise one and the same error on all."""
        problem = None
        try:
            yield
        except (UsageError, ValueError, MemoryError, lpcoll.Error) as error:
            problem = str(error)
        for rank, message in enumerate(self.allgather(problem)):
            if message is not None:
                raise UsageError(f"rank {rank}: {message}" if rank else message)
