"""Sums of gradients that DeepSpeed asks of torch.distributed, made by lpcoll instead."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.overrides import TorchFunctionMode

from lpcoll._calls import ALLREDUCE, REDUCE, REDUCE_SCATTER, Call, Kind
from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._operands import Packed
from lpcoll._precision.monitor import Tracked
from lpcoll._precision.setting import Setting
from lpcoll._submit import BLOCKING, submit_any
from lpcoll.deepspeed._borders import Pieces, size_of
from lpcoll.torch._common.policy import EXACT, EXACT_BELOW
from lpcoll.torch._common.rider import Rider, measured
from lpcoll.torch._groups import connect
from lpcoll.torch._hooks.calls import CallStats, Outcome, naming_ranks
from lpcoll.torch._hooks.counters import Baseline, Counters

_UNNAMED = "(gradients that lpcoll cannot tell apart)"

_COLLECTIVES = {
    c10d.all_reduce: ALLREDUCE,
    c10d.reduce: REDUCE,
    # Earlier releases of torch have only the second name.
    getattr(c10d, "reduce_scatter_single", None) or c10d.reduce_scatter_tensor: REDUCE_SCATTER,
}


class GradientSums(TorchFunctionMode):  # type: ignore[misc]
    """Within this context, the thread's blocking sums take a codec, on whichever group.

    Args:
        setting: the codec, or `auto`.
        names: of the model's parameters.
        options: keywords of `Communicator`.

    Attributes:
        calls: how many sums it has made.
        pieces: gives those of the next buffers, or of their rows, for a number of ranks.
        measured: by a group's ranks, the monitor's indices of what they summed in the last step.
    """

    def __init__(
        self, setting: Setting, names: Mapping[Tensor, str], options: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.counters = Counters()
        self.calls = 0
        self.pieces: Callable[[int], Pieces] = lambda ranks: []
        self.measured: dict[tuple[int, ...], set[int]] = {}
        self._setting, self._options = setting, options
        self._names: dict[Tensor | None, str] = {**names, None: _UNNAMED}
        self._communicators: dict[tuple[int, ...], Communicator] = {}
        self._measuring: dict[tuple[int, ...], set[int]] = {}
        self._nonce = 0
        for parameter, name in self._names.items():  # for a checkpoint that is loaded first
            values = 0 if parameter is None else size_of(parameter)
            self.counters.monitor.track(Tracked(name, values, exact_bits=32, ranks=1))

    def begin_at(self, step: int) -> None:
        """Tie random rounding to the step: a resumed run has other call numbers."""
        self._nonce = (step + 1) << 32

    def end_step(self) -> None:
        """End an optimizer's step. It warns if a codec has been destroying a gradient."""
        self.measured, self._measuring = self._measuring, {}
        self.counters.end_step()
        self.counters.monitor.end_step()

    def communicator_for(self, group: dist.ProcessGroup, device: torch.device) -> Communicator:
        """Return the one over the group's ranks. The first call for those is collective."""
        ranks = tuple(dist.get_process_group_ranks(group))
        if ranks not in self._communicators:
            self._communicators[ranks] = connect(group, device, **self._options)
        return self._communicators[ranks]

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if function is torch.empty:
            # Stage 3 pads gradients with uninitialized memory. A large value or a NaN there would
            # spoil the gradients in its block.
            return torch.zeros(*arguments, **keywords)
        collective = _COLLECTIVES.get(function)
        if not collective or keywords["async_op"] or keywords["op"] != dist.ReduceOp.SUM:
            return function(*arguments, **keywords)
        group = keywords["group"] or dist.group.WORLD
        if group.size() == 1:
            return function(*arguments, **keywords)
        self._sum(collective, arguments, group, keywords.get("dst"))
        return None

    def _sum(
        self, kind: Kind, tensors: Sequence[Tensor], group: dist.ProcessGroup, dst: int | None
    ) -> None:
        """`tensors` are in torch's order, in which the input is last."""
        x, ranks = tensors[-1], tuple(dist.get_process_group_ranks(group))
        comm, monitor = self.communicator_for(group, x.device), self.counters.monitor
        widths, indices, codecs = self._arrays(kind, x, comm.size)
        if kind is REDUCE_SCATTER:
            call = Call(kind, Packed(x, np.array(widths)), tensors[0], codec=codecs)
        else:
            root = 0 if dst is None else ranks.index(dst)
            call = Call(kind, list(x.view(-1).split(widths)), codec=codecs, peer=root)

        previous = self.measured.pop(ranks, set())  # so the step's first call takes their measures
        rider = Rider.of(monitor, previous) if previous else None
        call, measures = measured(call, len(widths), None if kind is REDUCE else rider)
        self._nonce += 1
        comm._handle.set_nonce(self._nonce)
        with self.counters.clock, naming_ranks(ranks):
            if rider and kind is REDUCE:  # whose result only one rank gets
                comm.allreduce(rider.values)
            submit_any(comm._handle, BLOCKING, *call)
        if rider:
            monitor.receive(rider.sums(), previous)

        stats = comm.stats()
        # For a reduce, that is the mean over the ranks, which take turns as its root.
        passes = 2 if kind is ALLREDUCE else 1
        exact_bytes = passes * x.nbytes * (comm.size - 1) // comm.size
        is_coded = any(codec != EXACT for codec in codecs)
        knows_error = dst in (None, ranks[comm.rank])
        counted = self.counters.add(
            Outcome(lambda: [CallStats(stats.bytes_sent, stats.relative_error, measures)]),
            [Baseline(exact_bytes, is_coded, knows_error)],
        )
        monitor.record(indices, counted, "sum")
        self._measuring.setdefault(ranks, set()).update(indices)
        self.calls += 1

    def _arrays(
        self, kind: Kind, x: Tensor, ranks: int
    ) -> tuple[list[int], list[int], list[Codec]]:
        """Return the width of each array in a buffer, its index in the monitor, and its codec."""
        width = x.numel() // ranks if kind is REDUCE_SCATTER else x.numel()
        pieces = self.pieces(ranks)
        if not pieces or sum(count for _, count in pieces) != width:
            pieces = [(None, width)]
        monitor, indices, codecs = self.counters.monitor, [], []
        for parameter, _ in pieces:
            name = self._names.get(parameter, _UNNAMED)
            values = x.numel() if parameter is None else size_of(parameter)
            tracked = Tracked(name, values, 8 * x.itemsize, ranks, kind is ALLREDUCE)
            indices.append(monitor.track(tracked))
            setting = EXACT if values < EXACT_BELOW else self._setting
            codecs.append(monitor.codec_for(indices[-1], setting))
        return [count for _, count in pieces], indices, codecs
