"""The ranks of a run, and what they tell each other. It needs no MPI."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lpcoll
from lpcoll._gather import gather_values
from lpcoll.bench._flags import UsageError


class Job:
    """A communicator for the benchmark's own exact traffic, and the ranks' host names.

    `options` are keywords for every communicator of the run; None leaves one at its default.
    """

    def __init__(self, cleanup: ExitStack, **options: Any) -> None:
        self._options = options
        self.on_exit = cleanup.callback
        try:
            self.comm = self.connect()
        except ValueError as error:
            raise UsageError(str(error)) from None
        self.rank = self.comm.rank
        self.size = self.comm.size
        self.hosts: list[str] = self.allgather(socket.gethostname())

    def options(self, **more: Any) -> dict[str, Any]:
        """Return the keywords for a communicator."""
        return {key: value for key, value in (self._options | more).items() if value is not None}

    def connect(self, **options: Any) -> lpcoll.Communicator:
        """Return a new communicator over all ranks, which lasts as long as the run."""
        comm = lpcoll.Communicator(**self.options(**options))
        self.on_exit(comm.close)
        return comm

    def allgather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which is anything small that JSON can hold."""
        return gather_values(self.comm, value)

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
