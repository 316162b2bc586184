"""The way that a group's gradients and weights take: all through a transport, or only shards."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lpcoll._codec import Codec
from lpcoll.torch._common.cuda import SideStream
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._common.rider import Rider
from lpcoll.torch._hooks.calls import Call, Outcome, Transfer, Transport
from lpcoll.torch._hooks.counters import Baseline
from lpcoll.torch._hooks.gradients import WHOLE, Share
from lpcoll.torch._hooks.local_groups import LocalGroup
from lpcoll.torch._hooks.shards import Table
from lpcoll.torch._hooks.step_clock import StepClock


class Route:
    """All ranks are in `transport`. The methods that it shares with one do as they do there.

    Attributes:
        members: the ranks that are in `transport` with this one, in its order.
        overlaps_on_cpu: whether its tensors are on the CPU, and `start` takes any collective.
        clock: counts all time in this route's methods as waiting.
    """

    def __init__(self, transport: Transport, device: torch.device, share: Share = WHOLE) -> None:
        self.transport = transport
        self.device = device
        self.share = share
        self.size = transport.size * share.parts
        self.rank = transport.rank
        self.members = list(range(transport.size))
        self.overlaps_on_cpu = device.type == "cpu" and share == WHOLE
        self.clock = StepClock()

    def check(self, codec: Codec, dtype: torch.dtype) -> None:
        self.transport.check(codec, dtype)

    def start(self, calls: Sequence[Call]) -> Transfer:
        with self.clock:
            transfer = self._start(calls)

        def finish() -> Outcome:
            with self.clock:
                return transfer.finish()

        return transfer._replace(finish=finish)

    def run(self, calls: Sequence[Call]) -> Outcome:
        with self.clock:
            return self._run(calls)

    def total(self, count: Tensor) -> Tensor:
        with self.clock:
            return self._total(count)

    def baseline(self, call: Call) -> Baseline:
        """Tell what an exact, bandwidth-optimal collective would have had the transport send."""
        others = self.transport.size - 1
        if call.out is None:
            mine = sum(self.share.of(x.numel()) * x.itemsize for x in call.inputs)
            exact_bytes = 2 * mine * others // self.transport.size
        else:
            exact_bytes = min(call.inputs[0].nbytes, call.out.nbytes) * others
        is_coded = any(codec != EXACT for codec in call.codecs)
        return Baseline(exact_bytes, is_coded, is_gradient=call.collective != "allgather")

    def _start(self, calls: Sequence[Call]) -> Transfer:
        return self.transport.start(calls)

    def _run(self, calls: Sequence[Call]) -> Outcome:
        return self.transport.run(calls)

    def _total(self, count: Tensor) -> Tensor:
        return self.transport.total(count)


class _Scattered(NamedTuple):
    """An all-reduce's tensors, and this rank's row of one of their tables."""

    tensors: list[Tensor]
    table: Table
    row: Tensor
    rider: Rider | None


class ShardedRoute(Route):
    """A local group reduces and gathers exactly, and `transport` has one rank of each such group.

    The local group's calls are all made on the caller's thread, never when something happens to
    complete. That keeps their order the same on all its ranks, without which NCCL would hang.
    Each serves one call, because NCCL's order of addition depends on a value's place in the buffer.
    """

    def __init__(self, transport: Transport, device: torch.device, local_group: LocalGroup) -> None:
        super().__init__(transport, device, Share(local_group.rank, local_group.size))
        self.members = local_group.counterparts[local_group.rank]
        self.rank = self.members[transport.rank]
        self._local_group = local_group
        self._side = SideStream(device)
        self._ranks_by_place = torch.tensor(local_group.counterparts, device=device).view(-1)
        self._rows: dict[tuple[str, torch.dtype, int], Tensor] = {}

    def check(self, codec: Codec, dtype: torch.dtype) -> None:
        super().check(codec, torch.promote_types(dtype, torch.float32))

    def _start(self, calls: Sequence[Call]) -> Transfer:
        # Every temporary is made and used on the side stream, so the allocator needs no telling.
        with self._side.branch(), self.transport.guard():
            shard_calls, scattered = self._scatter(calls, self.transport.prefers_fixed_tensors)
            transfer = self.transport.start(shard_calls)
            early = self._gather(transfer.finish(), scattered) if transfer.is_enqueued else None

        def finish() -> Outcome:
            outcome = early
            if outcome is None:
                with self._side.branch(), self.transport.guard():
                    outcome = self._gather(transfer.finish(), scattered)
            self._side.merge()
            return outcome

        def abandon() -> None:
            transfer.abandon()
            self._side.merge()

        return Transfer(finish, abandon, transfer.is_enqueued)

    def _run(self, calls: Sequence[Call]) -> Outcome:
        with self.transport.guard():
            if calls[0].collective == "reduce_scatter":
                return self._reduce_scatter(calls)
            if calls[0].collective == "allgather":
                return self._allgather(calls)
            shard_calls, scattered = self._scatter(calls, keep_rows=False)
            return self._gather(self.transport.run(shard_calls), scattered)

    def _total(self, count: Tensor) -> Tensor:
        with self.transport.guard():
            total = self.transport.total(self._local_group.allgather(count).sum())
            self._local_group.mark(self.device)
        return total

    def _scatter(
        self, calls: Sequence[Call], keep_rows: bool
    ) -> tuple[list[Call], list[_Scattered]]:
        """Reduce within the local group, and return the all-reduces of this rank's shards."""
        shard_calls, scattered = [], []
        kept = self._rows if keep_rows else {}
        for call in calls:
            shards: dict[int, Tensor] = {}
            rider = call.rider
            for table in Table.by_dtype(call.inputs, self._local_group.size):
                rows = table.pack(call.inputs)
                key = call.key, table.dtype, rows.shape[1]
                row = kept[key] = self._local_group.reduce_scatter(rows, call.op, kept.get(key))
                shards |= table.cells(row)
                scattered.append(_Scattered(call.inputs, table, row, rider))
                rider = None
            shard_calls.append(call._replace(inputs=[shards[i] for i in range(len(shards))]))
        return shard_calls, scattered

    def _gather(self, outcome: Outcome, scattered: Sequence[_Scattered]) -> Outcome:
        for tensors, table, row, rider in scattered:
            table.unpack(self._gather_row(row.to(table.dtype), rider), tensors)
        return outcome

    def _gather_row(self, row: Tensor, rider: Rider | None) -> Tensor:
        """A rider that was among the transport's arrays still lacks the local group's others."""
        if rider is None or rider.tensor is None:
            return self._local_group.allgather(row)
        rows = self._local_group.allgather(torch.cat([row, rider.tensor.view(-1).view(row.dtype)]))
        rider.tensor = rows[:, len(row) :].flatten().view(torch.float64)
        return rows[:, : len(row)].contiguous()

    def _reduce_scatter(self, calls: Sequence[Call]) -> Outcome:
        shard_calls = []
        for call in calls:
            rows = call.inputs[0].view(self.size, -1)[self._ranks_by_place]
            wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
            local_rows = wide.view(self._local_group.size, -1)
            partial = self._local_group.reduce_scatter(local_rows, call.op)
            is_wide = wide.dtype == rows.dtype
            out = call.out if is_wide else partial.new_empty(rows.shape[1])
            widths = call.widths
            if widths is not None and widths.ndim > 1:
                widths = widths[self.members]
            shard_calls.append(call._replace(inputs=[partial], out=out, widths=widths))
        outcome = self.transport.run(shard_calls)
        self._local_group.mark(self.device)
        for call, shard_call in zip(calls, shard_calls, strict=True):
            if call.out is not None and call.out is not shard_call.out:
                call.out.view(-1).copy_(shard_call.out)
            if call.rider and call.rider.tensor is not None:  # as in _gather_row
                call.rider.tensor = self._local_group.allgather(call.rider.tensor)
        return outcome

    def _allgather(self, calls: Sequence[Call]) -> Outcome:
        across = [c.inputs[0].new_empty(self.transport.size, c.inputs[0].numel()) for c in calls]
        pairs = list(zip(calls, across, strict=True))
        outcome = self.transport.run([call._replace(out=out) for call, out in pairs])
        for call, out in pairs:
            assert call.out is not None
            rows = call.out.view(self.size, -1)
            rows[self._ranks_by_place] = self._local_group.allgather(out).view_as(rows)
        return outcome
