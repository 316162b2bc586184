"""Each function here checks one collective's arguments, and returns the call, ready to start."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from _lpcoll import ffi, lib

from lpcoll._arrays import views as _arrays
from lpcoll._arrays.views import AnyArray
from lpcoll._codec import Codec, codec_text
from lpcoll._feedback import ErrorFeedback
from lpcoll._handle import Handle, c_string
from lpcoll._operands import Codecs, Feedback, Operands, WholeArrays, check_pair, op_code


class Call(NamedTuple):
    """`start` blocks if given NULL, or else fills in a request. `finish` returns the result."""

    start: Callable[[Any], int]
    finish: Callable[[], Any]


def int64(what: str, value: Any) -> int:
    """Return an integer argument, if the core can take it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} is {number}; it must fit into 64 bits")
    return number


def _rank(group: Handle, what: str, value: Any) -> int:
    rank = int64(what, value)
    if not 0 <= rank < group.size:
        raise ValueError(f"{what} is {rank}; it must be a rank, 0 to {group.size - 1}")
    return rank


# Each function of the core, with the names of the arguments between its arrays and its request.
_COLLECTIVES = {
    lib.lpcoll_allreduce_arrays: (lib.LP_ALLREDUCE, "count", "op", "algorithm"),
    lib.lp_reduce_arrays: (lib.LP_REDUCE, "count", "op", "root"),
    lib.lp_broadcast_arrays: (lib.LP_BROADCAST, "count", "root"),
    lib.lpcoll_reduce_scatter: (lib.LP_REDUCE_SCATTER, "op"),
    lib.lpcoll_allgather: (lib.LP_ALLGATHER,),
    lib.lpcoll_alltoall: (lib.LP_ALLTOALL, "send_counts", "recv_counts"),
    lib.lpcoll_gather: (lib.LP_GATHER, "root"),
    lib.lpcoll_scatter: (lib.LP_SCATTER, "root"),
}
# The arguments of the one function that takes any of them on a GPU, in its order.
_DEFAULTS = {
    "count": 1,
    "op": lib.LPCOLL_SUM,
    "algorithm": ffi.NULL,
    "root": 0,
    "send_counts": ffi.NULL,
    "recv_counts": ffi.NULL,
}


def _call(group: Handle, function: Any, operands: Operands, *arguments: Any) -> Call:
    if operands.visit:
        collective, *names = _COLLECTIVES[function]
        given = _DEFAULTS | dict(zip(names, arguments, strict=True))
        function, arguments = lib.lp_cuda_collective, (collective, operands.seal(), *given.values())

    def start(request: Any) -> int:
        result: int = function(group.comm, operands.arrays, *arguments, request)
        if result == lib.LPCOLL_SUCCESS:
            operands.accept()
        return result

    return Call(start, operands.result)


def _one_array(
    source: AnyArray | None,
    target: AnyArray | None,
    count: int,
    codec: str | Codec | None,
    returned: Any,
) -> Operands:
    operands = Operands(1, returned)
    operands.add(source and operands.dense(source), target and operands.stage(target), codec, count)
    return operands


def allreduce(
    group: Handle,
    x: Any,
    out: Any,
    op: str,
    codec: Codecs,
    algorithm: str | None,
    feedback: Feedback,
) -> Call:
    code, method = op_code(op), c_string("algorithm", algorithm)
    dtype = _arrays.plain_dtype(x) if out is None and feedback is None else None
    if dtype is None or not (codec is None or isinstance(codec, str)):
        operands = WholeArrays(x, out, op, codec, feedback)
        return _call(group, lib.lpcoll_allreduce_arrays, operands, operands.count, code, method)
    # The usual call needs no operands, which would take longer to make than a small one to run.
    data = ffi.from_buffer(x)
    name = ffi.NULL if codec is None else codec_text(codec)
    start = partial(lib.lpcoll_allreduce, group.comm, data, data, x.size, dtype, code, name, method)
    return Call(start, lambda: x)


def barrier(group: Handle) -> Call:
    return Call(partial(lib.lpcoll_barrier, group.comm), lambda: None)


def reduce(
    group: Handle, x: Any, root: int, out: Any, op: str, codec: Codecs, feedback: Feedback
) -> Call:
    operands = WholeArrays(x, out, op, codec, feedback, _rank(group, "root", root) == group.rank)
    return _call(group, lib.lp_reduce_arrays, operands, operands.count, op_code(op), root)


def broadcast(group: Handle, x: Any, root: int, codec: Codecs) -> Call:
    operands = WholeArrays(x, None, "max", codec, None)  # that op leaves a scalar its type
    return _call(
        group, lib.lp_broadcast_arrays, operands, operands.count, _rank(group, "root", root)
    )


def _slice_count(group: Handle, what: str, array: AnyArray) -> int:
    count, rest = divmod(array.size, group.size)
    if rest:
        raise ValueError(
            f"{what} has {array.size} elements; it must have a slice of equal size for "
            f"each of {group.size} ranks"
        )
    return count


def reduce_scatter(
    group: Handle,
    x: Any,
    out: Any,
    op: str,
    codec: str | Codec | None,
    feedback: ErrorFeedback | None,
) -> Call:
    source, target = _arrays.anywhere(x), _arrays.writable_view(out)
    count = _slice_count(group, "x", source)
    check_pair(source, target, count)
    operands = _one_array(source, target, count, codec, out)
    operands.add_feedback(feedback, 0, 1, slices=group.size)
    return _call(group, lib.lpcoll_reduce_scatter, operands, op_code(op))


def allgather(group: Handle, x: Any, out: Any, codec: str | Codec | None) -> Call:
    source, target = _arrays.anywhere(x), _arrays.writable_view(out)
    check_pair(source, target, group.size * source.size)
    operands = _one_array(source, target, source.size, codec, out)
    return _call(group, lib.lpcoll_allgather, operands)


def _counts(
    group: Handle, what: str, counts: Sequence[int] | None, name: str, array: AnyArray
) -> Any:
    if counts is None:
        return [_slice_count(group, name, array)] * group.size
    if not hasattr(counts, "__len__"):
        raise TypeError(f"{what} must be a list of integers, not {type(counts).__name__}")
    numbers = [int64(f"each of {what}", count) for count in counts]
    if len(numbers) != group.size or min(numbers) < 0 or sum(numbers) != array.size:
        raise ValueError(
            f"{what} is {numbers}; it must have a count for each of {group.size} ranks, and they "
            f"must add up to the {array.size} elements of {name}"
        )
    return numbers


def alltoall(
    group: Handle,
    x: Any,
    out: Any,
    send_counts: Sequence[int] | None,
    recv_counts: Sequence[int] | None,
    codec: str | Codec | None,
) -> Call:
    source, target = _arrays.anywhere(x), _arrays.writable_view(out)
    even = send_counts is None and recv_counts is None
    check_pair(source, target, (source if even else target).size)
    sent = _counts(group, "send_counts", send_counts, "x", source)
    received = _counts(group, "recv_counts", recv_counts, "out", target)
    operands = Operands(1, out)
    # Slices arrive before others have left.
    overlaps = np.may_share_memory(source.footprint(), target.footprint())
    dense = operands.copy(source) if overlaps else operands.dense(source)
    operands.add(dense, operands.stage(target), codec, 0)
    return _call(group, lib.lpcoll_alltoall, operands, sent, received)


def gather(group: Handle, x: Any, out: Any, root: int) -> Call:
    source, target = _arrays.anywhere(x), None
    if _rank(group, "root", root) == group.rank:
        if out is None:
            raise TypeError("the root needs `out`, an array with a slice for each rank")
        target = _arrays.writable_view(out)
        check_pair(source, target, group.size * source.size)
    operands = _one_array(source, target, source.size, None, out)
    return _call(group, lib.lpcoll_gather, operands, root)


def scatter(group: Handle, x: Any, out: Any, root: int) -> Call:
    source, target = None, _arrays.writable_view(out)
    if _rank(group, "root", root) == group.rank:
        source = _arrays.anywhere(x)
        check_pair(source, target, _slice_count(group, "x", source))
    operands = _one_array(source, target, target.size, None, out)
    return _call(group, lib.lpcoll_scatter, operands, root)


def send(group: Handle, x: Any, dst: int, tag: int) -> Call:
    operands = Operands(1)
    operands.add(operands.dense(_arrays.anywhere(x)), None, None)
    array = operands.arrays[0]
    letter = array.input, array.count, array.dtype, _rank(group, "dst", dst), int64("tag", tag)
    return Call(partial(lib.lp_send, group.comm, operands.seal(), *letter), operands.result)


def recv(group: Handle, x: Any, src: int | None, tag: int) -> Call:
    operands = Operands(1)
    operands.add(None, operands.stage(_arrays.writable_view(x, "x")), None)
    array = operands.arrays[0]
    source = lib.LPCOLL_ANY_RANK if src is None else _rank(group, "src", src)
    sender = ffi.new("int *")

    def finish() -> int:
        operands.result()
        return int(sender[0])

    letter = array.output, array.count, array.dtype, source, int64("tag", tag), sender
    return Call(partial(lib.lp_recv, group.comm, operands.seal(), *letter), finish)
