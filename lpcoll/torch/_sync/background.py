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
    """Run `work` after the earlier fetches on `comm`, whose messages have the same tag.

    It must wait for nothing but `comm`. An executor would wait for it at exit.
    """
    future: Future[T] = Future()
    earlier = _threads_of(comm)

    def run() -> None:
        try:
            for other in earlier:
                other.join()
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            del _running[thread]

    thread = threading.Thread(target=run, name="lpcoll-fetch", daemon=True)
    _running[thread] = comm
    try:
        thread.start()
    except RuntimeError:  # the system has no more threads
        del _running[thread]
        raise
    return future


def wait(comm: Communicator | None) -> None:
    """Let the fetches on `comm` end, before this thread sends or receives with their tag."""
    for thread in _threads_of(comm):
        thread.join()


def _threads_of(comm: Communicator | None) -> list[threading.Thread]:
    return [thread for thread, its in _running.copy().items() if its is comm]


@atexit.register
def _end_all() -> None:
    # A thread that is within torch when the interpreter goes down aborts the process.
    for thread, comm in _running.copy().items():
        comm.close()
        thread.join()
