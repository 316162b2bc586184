"""Calls over all ranks of the job, on a communicator that the first of them creates."""

import threading
from typing import Any

from lpcoll._communicator import Communicator
from lpcoll._request import Request, Stats

_lock = threading.Lock()
_communicator: Communicator | None = None


def _job() -> Communicator:
    global _communicator
    with _lock:
        if _communicator is None:
            _communicator = Communicator()
        return _communicator


def allreduce(x: Any, **options: Any) -> Any:
    """`Communicator.allreduce` over all ranks of the job: in place by default; returns `x`."""
    return (_communicator or _job()).allreduce(x, **options)


def iallreduce(x: Any, **options: Any) -> Request:
    """`Communicator.iallreduce` over all ranks of the job."""
    return _job().iallreduce(x, **options)


def barrier() -> None:
    """`Communicator.barrier` over all ranks of the job."""
    _job().barrier()


def stats() -> Stats:
    """`Communicator.stats` for the calls of this module."""
    if _communicator is None:  # asking must not start a collective set-up
        return Stats("none", "none", 0, 0.0, 0.0, 0, 0)
    return _communicator.stats()
