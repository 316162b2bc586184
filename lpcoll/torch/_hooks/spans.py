"""The hooks' calls in torch's profiler."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from lpcoll.torch._common.profiling import Span, label
from lpcoll.torch._hooks.calls import Call
from lpcoll.torch._hooks.coroutines import OnCallersThread

_NAMES = {"allreduce": "all_reduce", "reduce_scatter": "reduce_scatter", "allgather": "all_gather"}
_MOST_CODECS = 3


def start_span(calls: Sequence[Call]) -> Span | None:
    """Return one for calls that end together, if a profiler is running."""
    if not torch.autograd.profiler._is_profiler_enabled:  # on any thread
        return None
    span: Span | None = OnCallersThread(_start)(calls)  # a coroutine's own is never profiled
    return span


@contextlib.contextmanager
def spanning(calls: Sequence[Call]) -> Iterator[None]:
    """Show calls that last as long as this context."""
    span = start_span(calls)
    try:
        yield
    finally:
        if span:
            span.end()


def _start(calls: Sequence[Call]) -> Span | None:
    return Span(map(_label, calls)) if torch.autograd._profiler_enabled() else None


def _label(call: Call) -> str:
    """Nearly every call has some small parameters that stay exact, so those are not named."""
    codecs = sorted({*map(str, call.codecs)} - {"exact"}) or ["exact"]
    codec = "+".join(codecs) if len(codecs) <= _MOST_CODECS else f"{len(codecs)} codecs"
    return label(_NAMES[call.collective], codec, sum(x.nbytes for x in call.inputs))
