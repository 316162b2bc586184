"""The thread on which a worker fetches."""

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from lpcoll._communicator import Communicator

T = TypeVar("T")

_running: dict[threading.Thread, Communicator] = {}
os.register_at_fork(after_in_child=_running.clear)


def start(work: Callable[[], T], comm: Communicator) -> Future[T]:
    """Run `work`, which waits for nothing but `comm`. An executor would wait for it at exit."""
    future: Future[T] = Future()

    def run() -> None:
        _running[thread] = comm
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            del _running[thread]

    thread = threading.Thread(target=run, name="lpcoll-fetch", daemon=True)
    thread.start()
    return future


@atexit.register
def _end_all() -> None:
    # A thread that is within torch when the interpreter goes down aborts the process.
    for thread, comm in _running.copy().items():
        comm.close()
        thread.join()
