"""Coroutines made of ordinary functions, which can pause deep within code that is not ours.

Each has a thread for its stack. That thread runs only while the caller waits for it, so nothing
races, and what the two do has the same order on every rank.
"""

import contextvars
import functools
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
    call: Callable[[], object] | None = None  # for the caller to make, before it goes on


class _Thread(threading.local):
    coroutine: "Coroutine | None" = None


_thread = _Thread()


def current() -> "Coroutine | None":
    """Return the coroutine that this thread runs, if any."""
    return _thread.coroutine


class OnCallersThread(NamedTuple):
    """Stands for a user's hook, which a coroutine must not run on its own thread."""

    hook: Callable[..., object]

    def __call__(self, *arguments: Any) -> Any:
        call = functools.partial(self.hook, *arguments)
        coroutine = current()
        return coroutine._ask(_Report(call=call)) if coroutine else call()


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
        self._ended = threading.Event()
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
            self._ended.set()

        jobs.put(run)
        self._await_report()

    def pause(self, awaited: object) -> Any:
        """Within the coroutine: let the caller go on, and return what it gives to `resume`."""
        return self._ask(_Report(awaited))

    def resume(self, answer: object) -> None:
        """Run it until it pauses again, or ends."""
        self.awaited = None
        self._answers.put(answer)
        self._await_report()

    def cancel(self) -> None:
        """End it at its next pause. A thread still within torch would abort Python's exit."""
        self.awaited = None
        self._answers.put(_Cancelled)
        self._ended.wait()

    def _ask(self, report: _Report) -> Any:
        self._reports.put(report)
        answer = self._answers.get()
        if answer is _Cancelled:
            raise _Cancelled
        return answer

    def _await_report(self) -> None:
        try:
            while (report := self._reports.get()).call:
                self._answers.put(report.call())
        except BaseException:  # from a hook, or Ctrl-C: nobody will resume it
            self.cancel()
            raise
        self.awaited = report.awaited
        if report.error is not None:
            raise report.error
