"""Threads that communicate while the program goes on, and that end before the interpreter."""

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

T = TypeVar("T")


class Closable(Protocol):
    """A communicator, or what owns one."""

    def close(self) -> None:
        """End every wait."""


_running: dict[threading.Thread, Closable] = {}
os.register_at_fork(after_in_child=_running.clear)


def start(work: Callable[[], T], comm: Closable, in_order: bool = False) -> Future[T]:
    """Run `work`, which waits for nothing but `comm`. An executor would wait for it at exit.

    If `in_order`, it follows the earlier work on `comm`, whose messages may have the same tag.
    """
    future: Future[T] = Future()
    earlier = _threads_of(comm) if in_order else []

    def run() -> None:
        try:
            for other in earlier:
                other.join()
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            del _running[thread]

    thread = threading.Thread(target=run, name="lpcoll-background", daemon=True)
    _running[thread] = comm
    try:
        thread.start()
    except RuntimeError:  # the system has no more threads
        del _running[thread]
        raise
    return future


def wait(comm: Closable | None) -> None:
    """Let the work on `comm` end, before this thread sends or receives with its tag."""
    for thread in _threads_of(comm):
        thread.join()


def _threads_of(comm: Closable | None) -> list[threading.Thread]:
    return [thread for thread, its in _running.copy().items() if its is comm]


@atexit.register
def _end_all() -> None:
    # A thread that is within torch when the interpreter goes down aborts the process.
    for thread, comm in _running.copy().items():
        comm.close()
        thread.join()
