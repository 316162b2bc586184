"""Calls through a process group: lpcoll encodes and sums, and the group moves the bytes.

A list of calls is one exchange: encode, all-to-all, sum, all-gather, decode. Every collective is
made on the caller's thread, at a point that does not depend on timing. So the ranks agree on their
order, also among those that SyncBatchNorm or DDP itself makes on the same group.
"""

import contextlib
from collections.abc import Generator, Hashable, Sequence

import torch
from torch import Tensor

from lpcoll import _exchange
from lpcoll._codec import Codec
from lpcoll._errors import Error
from lpcoll._exchange import Exchange, Exchanger, Plan
from lpcoll.torch._common import cuda
from lpcoll.torch._hooks.calls import Call, CallStats, Outcome, Transfer, joined, naming_ranks
from lpcoll.torch._hooks.carriers import Carrier, Wait
from lpcoll.torch._hooks.spans import spanning
from lpcoll.torch._hooks.watch import Axis, Watch

# Pauses whenever it has started a collective, which must be waited for before it goes on.
_Phases = Generator[Wait, None, None]


class GroupTransport:
    """A `Transport` whose bytes a `Carrier` moves."""

    prefers_fixed_tensors = True

    def __init__(self, carrier: Carrier, device: torch.device, watch: Watch, axis: Axis) -> None:
        self.rank, self.size = carrier.rank, carrier.size
        self._carrier, self._device, self._watch = carrier, device, watch
        self._exchanger = Exchanger(axis.comm, self.rank, self.size)
        self._names = axis.names
        self._side = cuda.SideStream(device)
        self._pending: dict[_Phases, Wait] = {}
        self._plans: dict[str, tuple[list[Hashable], Plan | None]] = {}
        if carrier.is_stream_ordered and self.size > 1:  # NCCL connects now, not in backward
            splits = [int(rank != self.rank) for rank in range(self.size)]
            with cuda.using(device), watch.guard():
                sent, rows = torch.zeros(2, self.size, 1, dtype=torch.uint8, device=device)
                carrier.alltoall(rows.view(-1)[1:], sent.view(-1)[1:], splits, splits)()
                carrier.allgather(rows)()

    def refusal(self, codec: Codec, dtype: torch.dtype) -> str | None:
        """Return why this rank cannot exchange with a codec, or None if it can."""
        gpu = self._device.index if self._device.type == "cuda" else None
        return _exchange.refusal(codec, str(dtype).removeprefix("torch."), gpu)

    def check(self, codec: Codec, dtype: torch.dtype) -> None:
        if reason := self.refusal(codec, dtype):
            raise ValueError(
                f'transport="process_group" cannot be used: {reason}; use another codec, or '
                'transport="auto"'
            )

    def start(self, calls: Sequence[Call]) -> Transfer:
        """Under NCCL, enqueue all of it. Otherwise each later start takes it one phase further."""
        if calls[0].collective != "allreduce":
            return self._start_single_phase(calls)
        is_enqueued = self._carrier.is_stream_ordered
        # A CPU codes little faster than a link sends, so it codes one call while another travels.
        lists = [calls] if is_enqueued or calls[0].inputs[0].is_cuda else [[c] for c in calls]
        outcomes: dict[_Phases, Outcome] = {}
        with self._side.branch(), self.guard():
            for each in lists:
                phases, outcome = self._begin(self._kept_plan(each), each)
                outcomes[phases], self._pending[phases] = outcome, lambda: None
                self._advance()
            while is_enqueued and self._pending:
                self._advance()

        def finish() -> Outcome:
            while self._pending.keys() & outcomes.keys():
                with self._side.branch(), self.guard():
                    self._advance()
            self._side.merge()
            return joined([*outcomes.values()])

        def abandon() -> None:
            with self._side.branch(), self.guard():
                for phases in self._pending.keys() & outcomes.keys():
                    self._pending.pop(phases)()
            self._side.merge()

        return Transfer(finish, abandon, is_enqueued)

    def _start_single_phase(self, calls: Sequence[Call]) -> Transfer:
        """A reduce-scatter or an all-gather is one collective, so no later start need wait."""
        with self.guard():
            phases, outcome = self._begin(self._plan(calls), calls)
            wait = next(phases, None)

        def finish() -> Outcome:
            nonlocal wait
            with self.guard():
                while wait:
                    wait()
                    wait = next(phases, None)
            return outcome

        return Transfer(finish, abandon=finish)

    def run(self, calls: Sequence[Call]) -> Outcome:
        with self.guard():
            phases, outcome = self._begin(self._plan(calls), calls)
            for wait in phases:
                wait()
        return outcome

    def total(self, count: Tensor) -> Tensor:
        if self.size == 1:
            return count
        counts = count.repeat(self.size, 1)
        with self.guard():
            self._carrier.allgather(counts)()
        return counts.sum()

    def guard(self) -> contextlib.AbstractContextManager[object]:
        return self._watch.guard()

    def _plan(self, calls: Sequence[Call]) -> Plan:
        describe = getattr(_exchange, calls[0].collective)
        return self._exchanger.plan([call.apply(describe) for call in calls])

    def _kept_plan(self, calls: Sequence[Call]) -> Plan:
        """A plan keeps its tensors alive, so it is kept only once they have come twice."""
        identity: list[Hashable] = [
            (call.op, x.data_ptr(), x.numel(), x.dtype, codec, feedback)
            for call in calls
            for x, codec, feedback in zip(call.inputs, call.codecs, call.feedback, strict=True)
        ]
        last_identity, plan = self._plans.get(calls[0].key, ([], None))
        recurs = identity == last_identity
        if plan is None or not recurs:
            plan = self._plan(calls)
            for call in calls:  # which drops the plans of other groupings
                self._plans[call.key] = identity, plan if recurs else None
        return plan

    def _advance(self) -> None:
        """The newest go first, so that the link has work while the others are decoded."""
        for phases, wait in reversed(list(self._pending.items())):
            wait()
            if next_wait := next(phases, None):
                self._pending[phases] = next_wait
            else:
                del self._pending[phases]

    def _begin(self, plan: Plan, calls: Sequence[Call]) -> tuple[_Phases, Outcome]:
        exchange = plan.start([call.nonce for call in calls])
        watch, bytes_sent = self._watch, plan.bytes_sent

        def is_done() -> bool:
            try:
                return exchange.test()
            except Error:
                return True  # for stats() to raise

        def stats() -> list[CallStats]:
            try:
                outcomes = exchange.outcomes()
            except Error:
                with watch.guard():  # the GPU may have been given what an abort left behind
                    raise
            watch.report()
            return [CallStats(sent, *each) for sent, each in zip(bytes_sent, outcomes, strict=True)]

        def phases() -> _Phases:
            with spanning(calls):
                yield from self._phases(plan, exchange, calls)

        return phases(), Outcome(stats, is_done)

    def _phases(self, plan: Plan, exchange: Exchange, calls: Sequence[Call]) -> _Phases:
        like, riders = calls[0].inputs[0], [call.rider.values for call in calls if call.rider]
        # Each buffer is made and freed on one stream, which by then has waited for the group's.
        stream = cuda.stream_handle(like.device)
        sent = like.new_empty(plan.send_bytes, dtype=torch.uint8)
        received = sent.new_empty(plan.recv_bytes)
        with naming_ranks(self._names):
            agreement = plan.compare(*riders)
            exchange.encode(sent.data_ptr(), stream)
            agreement.wait()  # for the others' CPUs; on unequal sizes, a backend hangs or crashes
        if plan.scatters:
            yield self._carrier.alltoall(received, sent, plan.recv_splits, plan.send_splits)
        rows = sent.new_empty(self.size if plan.gathers else 1, plan.row_bytes)
        row = rows[self.rank if plan.gathers else 0]
        exchange.reduce(received.data_ptr(), row.data_ptr(), stream)
        if plan.gathers:
            del sent, received
            yield self._carrier.allgather(rows)
        exchange.decode(rows.data_ptr() if plan.gathers else 0, stream)
