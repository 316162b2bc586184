"""A thread that turns a communicator's requests into futures."""

import atexit
import os
import queue
import threading
from concurrent.futures import Future
from typing import Any

from lpcoll._drain import drain_and_close
from lpcoll._handle import Handle
from lpcoll._request import Request, pending_requests

_waiters: set["Waiter"] = set()
os.register_at_fork(after_in_child=_waiters.clear)


class Waiter:
    """Not an executor: at exit, Python would wait for its thread, and so for a stuck peer."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._queue: queue.SimpleQueue[tuple[Request, Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="lpcoll-waiter", daemon=True)
        _waiters.add(self)
        self._thread.start()

    def submit(self, request: Request) -> Future[Any]:
        """Return a future that completes after the request, and after those before it."""
        future: Future[Any] = Future()
        self._queue.put((request, future))
        return future

    def close(self) -> None:
        """Close the communicator now or, if requests are pending, after the last of them."""
        if not pending_requests(self._handle):
            self._handle.close()
        self._queue.put(None)

    def _run(self) -> None:
        while entry := self._queue.get():
            _complete(*entry)
            del entry  # and with it the arrays
        self._handle.close()
        _waiters.discard(self)

    def _end(self) -> None:
        drain_and_close(self._handle, "its exit")
        self._queue.put(None)
        self._thread.join()


def _complete(request: Request, future: Future[Any]) -> None:
    try:
        future.set_result(request.wait())
    except Exception as error:
        future.set_exception(error)


@atexit.register
def _end_all() -> None:
    for waiter in list(_waiters):
        waiter._end()
