"""Calls through lpcoll's own transports. Each has ended on the GPU when the CPU sees it end."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lpcoll import _exchange
from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._measures import Measures
from lpcoll._stats import Stats
from lpcoll._submit import BLOCKING, NONBLOCKING, submit_any
from lpcoll.torch._common.rider import measured
from lpcoll.torch._hooks.calls import Call, CallStats, Outcome, Transfer, naming_ranks
from lpcoll.torch._hooks.spans import spanning, start_span

_LOSSLESS = Codec("lossless")


class OwnTransport:
    """A `Transport` over a communicator, whose ranks users know by the numbers in `members`.

    If it stands in for a process group, a call with a lossless codec takes that one's algorithm,
    so as to get the bits that `exact` gets there.
    """

    prefers_fixed_tensors = False

    def __init__(self, comm: Communicator, members: Sequence[int], stands_in: bool = False) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self._members, self._stands_in = members, stands_in

    def check(self, codec: Codec, dtype: torch.dtype) -> None:
        pass  # they take every codec

    def start(self, calls: Sequence[Call]) -> Transfer:
        with naming_ranks(self._members):
            started = [self._start(call) for call in calls]

        def finish() -> Outcome:
            with naming_ranks(self._members):
                stats = [_call_stats(request.stats(), measures) for request, measures in started]
            return Outcome(lambda: stats)

        return Transfer(finish, abandon=finish)

    def run(self, calls: Sequence[Call]) -> Outcome:
        stats = []
        with naming_ranks(self._members):
            for call in calls:
                with spanning([call]):
                    _, measures = self._submit(call, BLOCKING)
                stats.append(_call_stats(self.comm.stats(), measures))
        return Outcome(lambda: stats)

    def _start(self, call: Call) -> tuple[Any, Measures]:
        span = start_span([call])
        request, measures = self._submit(call, NONBLOCKING)
        if span:
            span.end_after(request)
        return request, measures

    def _submit(self, call: Call, blocking: bool) -> tuple[Any, Measures]:
        described = call.apply(getattr(_exchange, call.collective))
        described, measures = measured(described, len(call.codecs), call.rider)
        if self._stands_in and _LOSSLESS in call.codecs:
            described = described._replace(algorithm="direct")
        self.comm._handle.set_nonce(call.nonce)
        return submit_any(self.comm._handle, blocking, *described), measures

    def total(self, count: Tensor) -> Tensor:
        with naming_ranks(self._members):
            return count.new_full((), int(self.comm.allreduce(int(count))))

    def guard(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


def _call_stats(stats: Stats, measures: Measures) -> CallStats:
    return CallStats(stats.bytes_sent, stats.relative_error, measures)
