"""torch's collectives on plain tensors. Each takes its options last, and returns its outputs.

Some lists have an entry for each device of a process, from when one process drove several.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lpcoll.torch._backend.operation import (
    Operation,
    Tensors,
    check_counts,
    check_dtypes,
    counts,
    joined,
)
from lpcoll.torch._common.reductions import (
    bitwise_fold,
    core_op,
    is_plain,
    premultiplied,
    reduced_locally,
    sparse_sum,
)
from lpcoll.torch._common.work import copy_into

Lists = Sequence[Tensors]


def allreduce(operation: Operation, tensors: Tensors, opts: Any) -> Tensors:
    """Reduce all tensors of all ranks into each."""
    if len(tensors) == 1:
        if is_plain(op := opts.reduceOp) and not tensors[0].is_sparse:
            operation.reduce("allreduce", tensors[0], op=op)
            return tensors
        return allreduce_coalesced(operation, tensors, opts)
    _check_alike(tensors)
    total = reduced_locally(tensors, opts.reduceOp)
    allreduce_coalesced(operation, [total], opts)
    for tensor in tensors:
        operation.copy_afterwards(tensor, total)
    return tensors


def allreduce_coalesced(operation: Operation, tensors: Tensors, opts: Any) -> Tensors:
    """Reduce each tensor over the ranks."""
    op, fused = opts.reduceOp, []
    for tensor in tensors:
        if tensor.is_sparse:
            operation.copy_afterwards(tensor, sparse_sum(operation.comm, tensor, op))
        elif function := bitwise_fold(op, tensor):
            operation.fold("allgather", tensor, tensor, function)
        else:
            fused.append(tensor)
    inputs = [premultiplied(x, op) for x in fused]
    if len(fused) == 1 and inputs[0] is fused[0]:  # the core's quickest form
        operation.reduce("allreduce", fused[0], op=op)
    elif fused:
        operation.reduce("allreduce", inputs, out=fused, op=op)
    return tensors


def reduce(operation: Operation, tensors: Tensors, opts: Any) -> Tensors:
    """Leave the tensor as it is on other ranks than the root."""
    _reduce(operation, _only(tensors), _only(tensors), opts.rootRank, opts.reduceOp)
    return tensors


def _reduce(operation: Operation, x: Tensor, out: Tensor, root: int, op: Any) -> None:
    output = out if root == operation.comm.rank else None
    if function := bitwise_fold(op, x):
        operation.fold("allgather", x, output, function)
    else:
        operation.reduce("reduce", premultiplied(x, op), root, out=output, op=op)


def reduce_scatter(operation: Operation, outputs: Tensors, inputs: Lists, opts: Any) -> Tensors:
    """The parts may be uneven."""
    parts = operation.one_per_rank(_only(inputs))
    if is_plain(op := opts.reduceOp) and operation.try_unstaged(
        "reduce_scatter", parts, outputs, op=core_op(op), codec=operation.codec
    ):
        return outputs
    if len(set(counts(parts))) == 1:
        return reduce_scatter_single(operation, _only(outputs), joined(parts), opts)
    for root, part in enumerate(parts):
        _reduce(operation, part, _only(outputs), root, opts.reduceOp)
    return outputs


def reduce_scatter_single(operation: Operation, output: Tensor, x: Tensor, opts: Any) -> Tensors:
    """The parts are the slices of `x`."""
    if is_plain(op := opts.reduceOp):
        operation.reduce("reduce_scatter", x, output, op=op)
    elif function := bitwise_fold(op, x):
        operation.fold("alltoall", x, output, function)
    else:
        operation.reduce("reduce_scatter", premultiplied(x, op), output, op=op)
    return [output]


def reduce_scatter_single_coalesced(
    operation: Operation, outputs: Tensors, inputs: Tensors, opts: Any
) -> Tensors:
    """Make a `reduce_scatter_single` of each pair."""
    for output, x in _pairs(outputs, inputs):
        reduce_scatter_single(operation, output, x, opts)
    return outputs


def broadcast(operation: Operation, tensors: Tensors, opts: Any) -> Tensors:
    """Put the root's tensor number `rootTensor` into all."""
    _check_alike(tensors)
    if not 0 <= opts.rootTensor < len(tensors):
        raise ValueError(f"rootTensor is {opts.rootTensor}; the list has {len(tensors)} tensors")
    source = tensors[opts.rootTensor]
    operation.move("broadcast", source, opts.rootRank)
    for tensor in tensors:
        if tensor is not source:
            operation.copy_afterwards(tensor, source)
    return tensors


def allgather(operation: Operation, outputs: Lists, inputs: Tensors, opts: Any) -> Tensors:
    """Each list of outputs gets all inputs of rank 0, then those of rank 1, and so on."""
    if len(inputs) == len(outputs) == 1:
        _allgather(operation, outputs[0], inputs[0])
        return outputs[0]
    _check_alike(inputs)
    first, *others = (parts for parts, _ in _pairs(outputs, inputs))
    for index, x in enumerate(inputs):
        _allgather(operation, first[index :: len(inputs)], x)
    for parts in others:
        for part, source in _pairs(parts, first):
            operation.copy_afterwards(part, source)
    return _flattened(outputs)


def allgather_coalesced(
    operation: Operation, outputs: Lists, inputs: Tensors, opts: Any
) -> Tensors:
    """List r of the outputs gets the inputs of rank r."""
    by_rank = [_pairs(parts, inputs) for parts in operation.one_per_rank(outputs)]
    for pairs in zip(*by_rank, strict=True):
        _allgather(operation, [part for part, _ in pairs], pairs[0][1])
    return _flattened(outputs)


def _allgather(operation: Operation, parts: Tensors, x: Tensor) -> None:
    if operation.try_unstaged("allgather", [x], parts, codec=operation.codec):
        return
    if len(set(counts(operation.one_per_rank(parts)))) == 1:
        operation.move("allgather", x, operation.staging_for(parts, x))
        return
    check_dtypes(parts, x)
    copy_into(parts[operation.comm.rank], x)
    for root, part in enumerate(parts):
        operation.move("broadcast", part, root)


def all_gather_single(operation: Operation, output: Tensor, x: Tensor, opts: Any) -> Tensors:
    """Slice r of the output gets the input of rank r."""
    operation.move("allgather", x, output)
    return [output]


def all_gather_single_coalesced(
    operation: Operation, outputs: Tensors, inputs: Tensors, opts: Any
) -> Tensors:
    """Make an `all_gather_single` of each pair."""
    for output, x in _pairs(outputs, inputs):
        all_gather_single(operation, output, x, opts)
    return outputs


def gather(operation: Operation, outputs: Lists, inputs: Tensors, opts: Any) -> Tensors:
    """Only the root has outputs."""
    x, parts, flat = _only(inputs), [], None
    if opts.rootRank == operation.comm.rank:
        parts = operation.one_per_rank(_only(outputs))
        if operation.try_unstaged("gather", inputs, parts, root=opts.rootRank):
            return parts
        check_counts(parts, x)
        flat = operation.staging_for(parts, x)
    operation.call("gather", x, flat, opts.rootRank)
    return parts


def gather_single(operation: Operation, output: Tensor, x: Tensor, opts: Any) -> Tensors:
    """Slice r of the root's output gets the input of rank r."""
    operation.call("gather", x, output, opts.rootRank)
    return [output]


def scatter(operation: Operation, outputs: Tensors, inputs: Lists, opts: Any) -> Tensors:
    """Only the root has inputs."""
    output, flat = _only(outputs), None
    if opts.rootRank == operation.comm.rank:
        parts = operation.one_per_rank(_only(inputs))
        if operation.try_unstaged("scatter", parts, outputs, root=opts.rootRank):
            return outputs
        check_counts(parts, output)
        flat = joined(parts)
    operation.call("scatter", flat, output, opts.rootRank)
    return outputs


def alltoall(operation: Operation, outputs: Tensors, inputs: Tensors, opts: Any) -> Tensors:
    """The parts may be uneven."""
    if operation.try_unstaged("alltoall", inputs, outputs, codec=operation.codec):
        return outputs
    x = joined(operation.one_per_rank(inputs))
    flat = operation.staging_for(operation.one_per_rank(outputs), x)
    operation.move("alltoall", x, flat, send_counts=counts(inputs), recv_counts=counts(outputs))
    return outputs


def all_to_all_single(
    operation: Operation,
    output: Tensor,
    x: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
    opts: Any,
) -> Tensors:
    """With no split sizes, the parts are even."""
    size = operation.comm.size
    sent, received = _row_counts(x, input_rows, size), _row_counts(output, output_rows, size)
    operation.move("alltoall", x, output, send_counts=sent, recv_counts=received)
    return [output]


def _row_counts(tensor: Tensor, rows: Sequence[int], size: int) -> Sequence[int] | None:
    """Turn split sizes along the first dimension into counts of elements. None means even ones."""
    if not (shape := tensor.shape):
        raise TypeError("all_to_all_single needs tensors with a dimension to split")
    if not rows:
        if shape[0] % size:
            raise ValueError(f"{shape[0]} rows do not divide by {size} ranks; give split sizes")
        return None
    if len(shape) == 1:
        return rows
    row = math.prod(shape[1:])
    return [count * row for count in rows]


def barrier(operation: Operation, opts: Any) -> Tensors:
    """It has no outputs."""
    operation.call("barrier")
    return []


def send(operation: Operation, tensors: Tensors, dst: int, tag: int, opts: Any) -> Tensors:
    """torch has no options for it, nor for a receive."""
    operation.call("send", _only(tensors), dst, tag)
    return tensors


def recv(operation: Operation, tensors: Tensors, src: int | None, tag: int, opts: Any) -> Tensors:
    """The tensor must have the message's dtype and number of elements."""
    operation.call("recv", _only(tensors), src, tag)
    return tensors


def recv_anysource(operation: Operation, tensors: Tensors, tag: int, opts: Any) -> Tensors:
    """The work tells the source."""
    return recv(operation, tensors, None, tag, opts)


def _only(entries: Sequence[Any]) -> Any:
    if len(entries) != 1:
        raise ValueError(f"this call takes a list of one entry, not {len(entries)}")
    return entries[0]


def _pairs(outputs: Sequence[Any], inputs: Tensors) -> list[tuple[Any, Tensor]]:
    """Check before the first call, so that none is left half made."""
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs, strict=True))


def _check_alike(tensors: Tensors) -> None:
    if not tensors:
        raise ValueError("the list of tensors is empty")
    if len(tensors) > 1:
        check_dtypes(tensors, tensors[0])
        check_counts(tensors, tensors[0])


def _flattened(lists: Lists) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]
