"""Coroutines made of ordinary functions, which can pause deep within code that is not ours.

Each has a thread for its stack. That thread runs only while the caller waits for it, so nothing
races, and what the two do has the same order on every rank.
"""

import contextvars
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

_Jobs = SimpleQueue[Callable[[], None] | None]


class _Cancelled(BaseException):
    """Unwinds a coroutine's stack."""


class _Report(NamedTuple):
    """Why a coroutine has stopped running."""

    awaited: Any = None
    error: BaseException | None = None


class _Thread(threading.local):
    coroutine: "Coroutine | None" = None


_thread = _Thread()


def current() -> "Coroutine | None":
    """Return the coroutine that this thread runs, if any."""
    return _thread.coroutine


class Threads:
    """Lends threads. They are kept, because OpenMP starts a team for each that computes.

    `ThreadPoolExecutor` would not do: Python's exit would wait for a coroutine that has paused.
    """

    def __init__(self) -> None:
        self._idle: list[_Jobs] = []
        self._all: list[_Jobs] = []
        weakref.finalize(self, _dismiss, self._all).atexit = False

    def borrow(self) -> _Jobs:
        """Return the queue of a thread that has nothing to do."""
        if self._idle:
            return self._idle.pop()
        self._all.append(jobs := _Jobs())
        threading.Thread(target=_serve, args=(jobs,), name="lpcoll-fsdp", daemon=True).start()
        return jobs

    def give_back(self, jobs: _Jobs) -> None:
        """Take a thread whose job is ending."""
        self._idle.append(jobs)


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # or an idle thread would keep a model alive


def _dismiss(threads: list[_Jobs]) -> None:
    for jobs in threads:
        jobs.put(None)


class Coroutine:
    """Runs `function` until it pauses or ends. Its errors go to whoever started or resumed it.

    Attributes:
        awaited: what it gave to `pause`, or None once it has ended.
    """

    def __init__(self, function: Callable[[], object], threads: Threads) -> None:
        self.awaited: Any = None
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._reports: SimpleQueue[_Report] = SimpleQueue()
        jobs, context = threads.borrow(), contextvars.copy_context()

        def run() -> None:
            _thread.coroutine, report = self, _Report()
            try:
                context.run(function)
            except BaseException as error:
                report = _Report(error=error)
            _thread.coroutine = None
            threads.give_back(jobs)
            self._reports.put(report)

        jobs.put(run)
        self._await_report()

    def pause(self, awaited: object) -> Any:
        """Within the coroutine: let the caller go on, and return what it gives to `resume`."""
        self._reports.put(_Report(awaited))
        answer = self._answers.get()
        if answer is _Cancelled:
            raise _Cancelled
        return answer

    def resume(self, answer: object) -> None:
        """Run it until it pauses again, or ends."""
        self.awaited = None
        self._answers.put(answer)
        self._await_report()

    def cancel(self) -> None:
        """End one that has paused, without the rest of its work."""
        self.awaited = None
        self._answers.put(_Cancelled)
        self._reports.get()

    def _await_report(self) -> None:
        try:
            self.awaited, error = self._reports.get()
        except BaseException:  # Ctrl-C: nobody will resume it
            self._answers.put(_Cancelled)
            raise
        if error is not None:
            raise error
