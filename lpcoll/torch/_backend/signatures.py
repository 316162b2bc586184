"""How torch names and calls each collective."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import _distributed_c10d as c10d

from lpcoll.torch._backend import collectives as c
from lpcoll.torch._backend.operation import Tensors

Check = Callable[[Any], bool]


def _tensor(x: Any) -> bool:
    """Whether its memory holds its values, and no subclass has a say."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not (x.is_meta or x.is_neg())


def _int(x: Any) -> bool:
    return type(x) is int


def _list_of(check: Check) -> Check:
    return lambda x: type(x) is list and all(map(check, x))


_tensors, _ints = _list_of(_tensor), _list_of(_int)
_lists = _list_of(_tensors)


class Signature(NamedTuple):
    """One collective.

    Attributes:
        function: carries it out. The method of `ProcessGroup` has its name, or had `earlier_name`.
        operator: its name in `torch.ops.c10d`.
        family: its name in a profile, and in the option `lossy`.
        operands: for each argument before the options, whether `function` can take it as it is.
        options: the class of its options, if it has any.
    """

    function: Callable[..., Tensors]
    operator: str
    family: str
    operands: Sequence[Check]
    options: type | None = None
    earlier_name: str | None = None

    def names(self) -> list[str]:
        """Return those that the installed torch has, the newest first."""
        known = self.function.__name__, self.earlier_name
        return [name for name in known if name and hasattr(c10d.ProcessGroup, name)]


ALLREDUCE = Signature(c.allreduce, "allreduce_", "all_reduce", [_tensors], c10d.AllreduceOptions)

SIGNATURES = (
    ALLREDUCE,
    Signature(
        c.allreduce_coalesced,
        "allreduce_coalesced_",
        "all_reduce",
        [_tensors],
        c10d.AllreduceCoalescedOptions,
    ),
    Signature(c.reduce, "reduce_", "reduce", [_tensors], c10d.ReduceOptions),
    Signature(
        c.reduce_scatter,
        "reduce_scatter_",
        "reduce_scatter",
        [_tensors, _lists],
        c10d.ReduceScatterOptions,
    ),
    Signature(
        c.reduce_scatter_single,
        "_reduce_scatter_base_",
        "reduce_scatter",
        [_tensor, _tensor],
        c10d.ReduceScatterOptions,
        "_reduce_scatter_base",
    ),
    Signature(
        c.reduce_scatter_single_coalesced,
        "reduce_scatter_tensor_coalesced_",
        "reduce_scatter",
        [_tensors, _tensors],
        c10d.ReduceScatterOptions,
        "reduce_scatter_tensor_coalesced",
    ),
    Signature(c.broadcast, "broadcast_", "broadcast", [_tensors], c10d.BroadcastOptions),
    Signature(c.allgather, "allgather_", "all_gather", [_lists, _tensors], c10d.AllgatherOptions),
    Signature(
        c.allgather_coalesced,
        "allgather_coalesced_",
        "all_gather",
        [_lists, _tensors],
        c10d.AllgatherOptions,
    ),
    Signature(
        c.all_gather_single,
        "_allgather_base_",
        "all_gather",
        [_tensor, _tensor],
        c10d.AllgatherOptions,
        "_allgather_base",
    ),
    Signature(
        c.all_gather_single_coalesced,
        "allgather_into_tensor_coalesced_",
        "all_gather",
        [_tensors, _tensors],
        c10d.AllgatherOptions,
        "allgather_into_tensor_coalesced",
    ),
    Signature(c.gather, "gather_", "gather", [_lists, _tensors], c10d.GatherOptions),
    Signature(
        c.gather_single,
        "gather_into_tensor_",
        "gather",
        [_tensor, _tensor],
        c10d.GatherOptions,
        "gather_into_tensor",
    ),
    Signature(c.scatter, "scatter_", "scatter", [_tensors, _lists], c10d.ScatterOptions),
    Signature(c.alltoall, "alltoall_", "all_to_all", [_tensors, _tensors], c10d.AllToAllOptions),
    Signature(
        c.all_to_all_single,
        "alltoall_base_",
        "all_to_all",
        [_tensor, _tensor, _ints, _ints],
        c10d.AllToAllOptions,
        "alltoall_base",
    ),
    Signature(c.barrier, "barrier", "barrier", [], c10d.BarrierOptions),
    Signature(c.send, "send", "send", [_tensors, _int, _int]),
    Signature(c.recv, "recv_", "recv", [_tensors, _int, _int]),
    Signature(c.recv_anysource, "recv_any_source_", "recvAnySource", [_tensors, _int]),
)
