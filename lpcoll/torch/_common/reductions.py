"""torch's reduce ops and sparse sums, in terms of what the core has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lpcoll._communicator import Communicator

_CORE_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "avg",
    "MIN": "min",
    "MAX": "max",
    "PRODUCT": "prod",
}
# An op's own `name` takes over a microsecond.
_NAMES: dict[int, str] = {op.value: op.name for op in dist.ReduceOp.RedOpType.__members__.values()}
_BITWISE_OPS = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_ARITHMETIC_OPS = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "prod": torch.mul}

Fold = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _name(op: Any) -> str:
    """An op is a `ReduceOp`, or the `RedOpType` within one."""
    return _NAMES[getattr(op, "op", op).value]


def core_op(op: dist.ReduceOp) -> str:
    """Return the core's op for one that is not bitwise. Its input must be `premultiplied`."""
    if (name := _name(op)) not in _CORE_OPS:
        raise ValueError(f"ReduceOp.{name} is not supported; use {', '.join(_CORE_OPS)}")
    return _CORE_OPS[name]


def is_plain(op: dist.ReduceOp) -> bool:
    """Tell whether the core has an op, and takes its input as it is."""
    return (name := _name(op)) in _CORE_OPS and name != "PREMUL_SUM"


def is_sum(op: dist.ReduceOp) -> bool:
    """Tell whether an op adds, which is all that a lossy codec can serve."""
    return _CORE_OPS.get(_name(op)) in ("sum", "avg")


def premultiplied(tensor: torch.Tensor, op: dist.ReduceOp) -> torch.Tensor:
    """Return what this rank adds to the reduction."""
    if _name(op) != "PREMUL_SUM":
        return tensor
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"ReduceOp.PREMUL_SUM needs floats, not {tensor.dtype}")
    _, factor = op.__getstate__()  # older releases have no `factor`
    return tensor.detach() * float(factor)


def bitwise_fold(op: dist.ReduceOp, tensor: torch.Tensor) -> Fold | None:
    """Return the function for an op that the core lacks, to apply once all inputs are here."""
    fold: Fold | None = _BITWISE_OPS.get(_name(op))
    if fold and (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"ReduceOp.{_name(op)} needs integers or bool, not {tensor.dtype}")
    return fold


def reduced_locally(tensors: Sequence[torch.Tensor], op: dist.ReduceOp) -> torch.Tensor:
    """Combine several inputs of one rank. An average divides only by the ranks, as Gloo's does."""
    fold = bitwise_fold(op, tensors[0]) or _ARITHMETIC_OPS.get(core_op(op), torch.add)
    return functools.reduce(fold, (tensor.detach() for tensor in tensors))


def sparse_sum(comm: Communicator, tensor: torch.Tensor, op: dist.ReduceOp) -> torch.Tensor:
    """Return the exact sum of a sparse tensor over all ranks."""
    if _name(op) != "SUM":
        raise ValueError(f"sparse tensors are reduced only with ReduceOp.SUM, not {_name(op)}")
    mine = tensor.detach().coalesce()
    counts = comm.allgather(torch.tensor([mine._nnz()]), torch.empty(comm.size, dtype=torch.int64))

    def gather_rows(rows: torch.Tensor) -> torch.Tensor:
        padded = rows.new_zeros(comm.size, int(counts.max()), *rows.shape[1:])
        padded[comm.rank, : len(rows)] = rows
        comm.allgather(padded[comm.rank], padded, codec="exact")
        return torch.cat([part[:count] for part, count in zip(padded, counts, strict=True)])

    indices, values = gather_rows(mine.indices().T).T, gather_rows(mine.values())
    # Given check_invariants=True instead, torch 2.11 warns that the checks are off.
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(indices, values, mine.shape).coalesce()
