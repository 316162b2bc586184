"""What `auto` does on NCCL: the process group where the codec allows, or else lpcoll's own."""

import contextlib
import functools
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lpcoll._codec import Codec
from lpcoll.torch._hooks.calls import Call, Outcome, Transfer, Transport, joined, naming_ranks
from lpcoll.torch._hooks.group_transport import GroupTransport
from lpcoll.torch._hooks.own_transport import OwnTransport
from lpcoll.torch._hooks.watch import Axis


class AutoTransport:
    """A `Transport` that chooses for each call, so that no bit depends on DDP's buckets.

    `members` are its ranks within `axis`, whose other ranks make equal calls at the same time.
    """

    prefers_fixed_tensors = True

    def __init__(self, group: GroupTransport, axis: Axis, members: Sequence[int]) -> None:
        self.rank, self.size = group.rank, group.size
        self._group, self._members = group, members
        self._comm, self._names = axis
        self._allowed: dict[tuple[Codec, torch.dtype], bool] = {}

    def check(self, codec: Codec, dtype: torch.dtype) -> None:
        self._group.refusal(codec, dtype)  # whose first use waits for the GPU

    def start(self, calls: Sequence[Call]) -> Transfer:
        with self.guard():
            runs = self._runs(calls)
            transfers = [transport.start(run) for transport, run in runs]

        def finish() -> Outcome:
            with self.guard():
                return joined([transfer.finish() for transfer in transfers])

        def abandon() -> None:
            with self.guard():
                for transfer in transfers:
                    transfer.abandon()

        return Transfer(finish, abandon, all(transfer.is_enqueued for transfer in transfers))

    def run(self, calls: Sequence[Call]) -> Outcome:
        with self.guard():
            return joined([transport.run(run) for transport, run in self._runs(calls)])

    def total(self, count: Tensor) -> Tensor:
        return self._group.total(count)

    def guard(self) -> contextlib.AbstractContextManager[object]:
        return self._group.guard()

    def _runs(self, calls: Sequence[Call]) -> list[tuple[Transport, list[Call]]]:
        runs: list[tuple[Transport, list[Call]]] = []
        for call in calls:
            transport = self._choose(call)
            if not runs or runs[-1][0] is not transport:
                runs.append((transport, []))
            runs[-1][1].append(call)
        return runs

    def _choose(self, call: Call) -> Transport:
        for codec, dtype in zip(call.codecs, call.dtypes, strict=True):
            if not self._allows(codec, dtype):
                if self.size < self._comm.size:
                    self._count(codec, True)  # a rank that has stayed with the group finds out
                return self._own
        return self._group

    def _allows(self, codec: Codec, dtype: torch.dtype) -> bool:
        """All ranks decide together, since only some may lack the kernels."""
        if (codec, dtype) not in self._allowed:
            reason = self._group.refusal(codec, dtype)
            self._allowed[codec, dtype] = not self._count(codec, reason is not None)
            if not self._allowed[codec, dtype]:
                logging.getLogger("lpcoll").info(
                    "lpcoll: %s on %s goes through lpcoll's own transports, not the process "
                    "group: %s",
                    *(codec, dtype, reason or "another rank has no kernel for it"),
                )
        return self._allowed[codec, dtype]

    def _count(self, codec: Codec, flag: bool) -> int:
        """Return how many ranks have the flag set. Those with another codec get MismatchError."""
        count = np.array([int(flag)])
        with naming_ranks(self._names):
            self._comm.allreduce([np.zeros(1, np.float32), count], codec=[codec, "exact"])
        return int(count[0])

    @functools.cached_property
    def _own(self) -> OwnTransport:
        whole = self.size == self._comm.size
        comm = self._comm if whole else self._comm.split(self._members[0], self.rank)
        assert comm is not None
        return OwnTransport(comm, [self._names[rank] for rank in self._members], stands_in=True)
