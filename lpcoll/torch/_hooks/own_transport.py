"""Calls through lpcoll's own transports. Each has ended on the GPU when the CPU sees it end."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._stats import Stats
from lpcoll.torch._hooks.calls import Call, CallStats, Outcome, Transfer, naming_ranks


class OwnTransport:
    """A `Transport` over a communicator, whose ranks users know by the numbers in `members`."""

    prefers_fixed_tensors = False

    def __init__(self, comm: Communicator, members: Sequence[int]) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self._members = members

    def check(self, codec: Codec, dtype: torch.dtype) -> None:
        pass  # they take every codec

    def start(self, calls: Sequence[Call]) -> Transfer:
        requests = []
        with naming_ranks(self._members):
            for call in calls:
                self.comm._handle.set_nonce(call.nonce)
                requests.append(call.apply(getattr(self.comm, f"i{call.collective}")))

        def finish() -> Outcome:
            with naming_ranks(self._members):
                return _outcome([request.stats() for request in requests])

        return Transfer(finish, abandon=finish)

    def run(self, calls: Sequence[Call]) -> Outcome:
        stats = []
        with naming_ranks(self._members):
            for call in calls:
                self.comm._handle.set_nonce(call.nonce)
                call.apply(getattr(self.comm, call.collective))
                stats.append(self.comm.stats())
        return _outcome(stats)

    def total(self, count: Tensor) -> Tensor:
        with naming_ranks(self._members):
            return count.new_full((), int(self.comm.allreduce(int(count))))

    def guard(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


def _outcome(stats: Sequence[Stats]) -> Outcome:
    return Outcome(lambda: [CallStats(each.bytes_sent, each.relative_error) for each in stats])
