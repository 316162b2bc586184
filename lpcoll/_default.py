"""Calls over all ranks of the job, on a communicator that the first of them creates."""

import threading
from typing import Any

from lpcoll._communicator import Communicator
from lpcoll._request import Request
from lpcoll._stats import Stats

_communicator: Communicator | None = None
_lock = threading.RLock()  # other threads wait for it; a signal handler passes
_creating = threading.Lock()  # only taken under the other, so nobody ever waits for it


def _create() -> Communicator:
    global _communicator
    with _lock:
        if _creating.locked():
            raise ValueError(
                "a call cannot start inside another, as from a signal handler; set a flag there "
                "and start it afterwards"
            )
        with _creating:
            if _communicator is None:
                _communicator = Communicator()
            return _communicator


def allreduce(x: Any, **options: Any) -> Any:
    """Reduce `x` over all ranks of the job, in place by default, and return the result.

    The first of these module-level calls creates the communicator that they all use.

    Args:
        x: an array, a list of arrays or a scalar.
        **options: those of `Communicator.allreduce`.
    """
    return (_communicator or _create()).allreduce(x, **options)


def iallreduce(x: Any, **options: Any) -> Request:
    """Start an `allreduce` over all ranks of the job, with the same arguments."""
    return (_communicator or _create()).iallreduce(x, **options)


def barrier() -> None:
    """Return once every rank of the job has called it."""
    (_communicator or _create()).barrier()


def stats() -> Stats:
    """Return `Communicator.stats` for the module-level calls; zeros before the first."""
    if _communicator is None:  # asking must not start a collective set-up
        return Stats("none", "none", 0, 0.0, 0.0, 0, 0)
    return _communicator.stats()
