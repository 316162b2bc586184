"""Shows calls in torch's profiler, each from its start until it has completed."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Sequence

import torch

from lpcoll._request import Request

_open: set["Span"] = set()


def label(collective: str, codec: str, size: int) -> str:
    """Return a name with a call's details: torch records arguments only with `record_shapes`."""
    return f"lpcoll {collective}({codec}, {size} B)"


class Span:
    """An asynchronous event under each of some names. It starts on a thread that is profiled."""

    def __init__(self, names: Iterable[str], inputs: Sequence[torch.Tensor] = ()) -> None:
        _end_spans_with_the_profile()
        self._ending = threading.RLock()
        self._finished = torch.futures.Future()
        for name in names:
            event = torch.autograd._record_function_with_args_enter(name, *inputs)
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, self._finished)
        _open.add(self)

    def end(self) -> None:
        """Any thread may call it, and again."""
        with self._ending:
            if self in _open:
                # If its own thread ended it, the profiler would nest later events within it.
                thread = threading.Thread(target=self._finished.set_result, args=(None,))
                thread.start()
                thread.join()
            _open.discard(self)

    def end_after(self, request: Request) -> None:
        """End it as soon as a request has, however late the caller's own wait."""

        def wait_and_end() -> None:
            with contextlib.suppress(Exception):  # the caller's wait raises it
                request.wait()
            self.end()

        threading.Thread(target=wait_and_end, name="lpcoll-profile", daemon=True).start()


@functools.cache
def _end_spans_with_the_profile() -> None:
    """torch writes to freed memory if an event ends after its profile has."""
    disable = torch.autograd.profiler._disable_profiler

    def end_and_disable(*arguments: object, **keywords: object) -> object:
        for span in list(_open):
            span.end()
        return disable(*arguments, **keywords)

    torch.autograd.profiler._disable_profiler = end_and_disable
