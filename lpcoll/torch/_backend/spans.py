"""A group's calls in torch's profiler."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lpcoll._codec import Codec, traits
from lpcoll.torch._common.policy import EXACT, EXACT_BELOW
from lpcoll.torch._common.profiling import Span, label
from lpcoll.torch._common.reductions import is_sum


def start_span(family: str, operands: Sequence[Any], opts: Any, codec: Codec, ranks: int) -> Span:
    """Show a call as `lpcoll:all_reduce` and so on, as Gloo does, and again with its details."""
    inputs = next(filter(None, map(_tensors_in, reversed(operands))), [])  # they follow the outputs
    values = [x._values() if x.is_sparse else x for x in inputs]
    if codec != EXACT and not _is_coded(family, inputs, opts, codec, ranks):
        codec = EXACT
    details = label(family, str(codec), sum(x.nbytes for x in values))
    return Span([f"lpcoll:{family}", details], inputs)


def _is_coded(family: str, inputs: Sequence[Tensor], opts: Any, codec: Codec, ranks: int) -> bool:
    """As the core decides for a default codec, which it has yet to do when the span starts."""
    counts = [x.numel() * (1 + x.is_complex()) for x in inputs if not x.is_sparse]
    if family == "reduce_scatter":
        counts = [sum(counts)]
    elif family == "all_to_all" and len(counts) == 1:
        counts = [counts[0] // ranks]
    if max(counts, default=0) < EXACT_BELOW:
        return False
    if traits(codec).lossless:
        return True
    op = getattr(opts, "reduceOp", None)
    dtype = inputs[0].dtype.to_real()
    return dtype.is_floating_point and dtype.itemsize > 1 and (op is None or is_sum(op))


def _tensors_in(operand: Any) -> list[Tensor]:
    if isinstance(operand, list):
        return [tensor for entry in operand for tensor in _tensors_in(entry)]
    return [operand] if isinstance(operand, Tensor) else []
