"""Sums of gradients that DeepSpeed asks of torch.distributed, made by lpcoll instead."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.overrides import TorchFunctionMode

from lpcoll._communicator import Communicator
from lpcoll._measures import new_measures
from lpcoll.torch._groups import connect
from lpcoll.torch._hooks.calls import CallStats, Outcome, naming_ranks
from lpcoll.torch._hooks.counters import Baseline, Counters

# torch's functions, and `Communicator`'s methods for them.
_COLLECTIVES = {
    c10d.all_reduce: "allreduce",
    c10d.reduce: "reduce",
    # Earlier releases of torch have only the second name.
    getattr(c10d, "reduce_scatter_single", None) or c10d.reduce_scatter_tensor: "reduce_scatter",
}


class GradientSums(TorchFunctionMode):  # type: ignore[misc]
    """Within this context, the thread's blocking sums take a codec, on whichever group.

    Args:
        options: keywords of `Communicator`, with the codec.

    Attributes:
        calls: how many sums it has made.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.counters = Counters()
        self.calls = 0
        self._options = options
        self._communicators: dict[tuple[int, ...], Communicator] = {}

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
        self, collective: str, tensors: Sequence[Tensor], group: dist.ProcessGroup, dst: int | None
    ) -> None:
        """`tensors` are in torch's order, in which the input is last."""
        x, ranks = tensors[-1], dist.get_process_group_ranks(group)
        comm = self.communicator_for(group, x.device)
        with naming_ranks(ranks):
            if collective == "allreduce":
                comm.allreduce(x)
            elif collective == "reduce_scatter":
                comm.reduce_scatter(x, tensors[0])
            else:
                comm.reduce(x, ranks.index(dst))

        stats = comm.stats()
        # For a reduce, that is the mean over the ranks, which take turns as its root.
        passes = 2 if collective == "allreduce" else 1
        exact_bytes = passes * x.nbytes * (comm.size - 1) // comm.size
        is_coded = stats.bits_per_value != 8 * x.itemsize
        knows_error = dst in (None, ranks[comm.rank])
        self.counters.add(
            Outcome(lambda: [CallStats(stats.bytes_sent, stats.relative_error, new_measures(1))]),
            [Baseline(exact_bytes, is_coded, knows_error)],
        )
        self.calls += 1
