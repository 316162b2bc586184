"""The kinds of call. Each checks the caller's arguments, and describes them to the core."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from _lpcoll import ffi, lib

from lpcoll._arguments import c_string, int64, op_code
from lpcoll._arrays import views
from lpcoll._arrays.several import is_several
from lpcoll._arrays.slices import Slices
from lpcoll._arrays.views import AnyArray
from lpcoll._codec import codec_text
from lpcoll._measures import Measures, pointer_to
from lpcoll._operands import (
    BroadcastArrays,
    Feedback,
    Operands,
    Packed,
    PackedArrays,
    WholeArrays,
    check_pair,
)


class Group(Protocol):
    """The ranks that make a call, and this one's place among them."""

    rank: int
    size: int


class Kind(NamedTuple):
    """A collective, send or recv. binding/shortcut/ reads the first two fields by position."""

    code: int
    collective: int
    describe: Callable[[Group, "Call", Any], Operands]
    """Fills in the fields of an `lp_submission` that are this kind's own."""
    in_place: bool = False
    """Whether the result goes to `x` if there is no `out`."""

    @property
    def name(self) -> str:
        """That of its method, for messages."""
        return self.describe.__name__.lstrip("_")


class Call(NamedTuple):
    """A call's arguments as they were given. binding/shortcut/ reads them by position."""

    kind: Kind
    x: Any = None
    out: Any = None
    op: str = "sum"
    codec: Any = None
    algorithm: str | None = None
    feedback: Feedback = None
    peer: int | None = 0
    """The root, the destination or the source."""
    tag: int = 0
    send_counts: Sequence[int] | None = None
    recv_counts: Sequence[int] | None = None
    measures: Measures | None = None
    """Gains this rank's share once the call has succeeded."""
    base: Any = None

    @property
    def returned(self) -> Any:
        """What the call returns, unless its operands have a `scalar_result`."""
        return self.x if self.out is None and self.kind.in_place else self.out


def describe(group: Group, call: Call) -> tuple[Any, Operands]:
    """Return a call as an `lp_submission`, and the operands that hold its memory."""
    submission, operands = describe_arrays(group, call)
    if operands.device_op:
        submission.arguments.device_op = operands.device_op.seal()
    return submission, operands


def describe_arrays(group: Group, call: Call) -> tuple[Any, Operands]:
    """The same, with nothing yet that orders the call after a GPU's streams."""
    submission = ffi.new("struct lp_submission *")
    submission.kind = call.kind.code
    arguments = submission.arguments
    arguments.collective = call.kind.collective
    arguments.op = op_code(call.op)
    describe_kind = _BY_TYPE.get(type(call.x), call.kind.describe)
    operands = describe_kind(group, call, submission)
    if call.algorithm is not None:
        arguments.algorithm = algorithm = c_string("algorithm", call.algorithm)
        operands.alive.append(algorithm)
    if call.measures is not None:
        arguments.measures = measures = pointer_to(call.measures, operands.count)
        operands.alive.append(measures)
    arguments.arrays = operands.arrays
    arguments.array_count = operands.count
    return submission, operands


def _rank(group: Group, what: str, value: Any) -> int:
    rank = int64(what, value)
    if not 0 <= rank < group.size:
        raise ValueError(f"{what} is {rank}; it must be a rank, 0 to {group.size - 1}")
    return rank


def _slice_count(group: Group, what: str, array: AnyArray) -> int:
    count, rest = divmod(array.size, group.size)
    if rest:
        raise ValueError(
            f"{what} has {array.size} elements; it must have a slice of equal size for "
            f"each of {group.size} ranks"
        )
    return count


def _one_array(
    source: AnyArray | None, target: AnyArray | None, count: int, codec: Any = None
) -> Operands:
    operands = Operands(1)
    operands.add(source and operands.dense(source), target and operands.stage(target), codec, count)
    return operands


def _barrier(group: Group, call: Call, submission: Any) -> Operands:
    return Operands(0)


def _compare(group: Group, call: Call, submission: Any) -> Operands:
    submission.signature = call.x
    if call.out is None:
        return Operands(0)
    rider = views.writable_view(call.out)
    return _one_array(rider, rider, rider.size, "exact")


def _allreduce(group: Group, call: Call, submission: Any) -> Operands:
    return WholeArrays(call.x, call.out, submission.arguments.op, call.codec, call.feedback)


def _with_rider(group: Group, call: Call, submission: Any) -> Operands:
    submission.arguments.has_rider = True
    return _allreduce(group, call, submission)


def _reduce(group: Group, call: Call, submission: Any) -> Operands:
    submission.arguments.root = root = _rank(group, "root", call.peer)
    op, receives = submission.arguments.op, root == group.rank
    return WholeArrays(call.x, call.out, op, call.codec, call.feedback, receives)


def _broadcast(group: Group, call: Call, submission: Any) -> Operands:
    submission.arguments.root = _rank(group, "root", call.peer)
    if call.base is None and not is_several(call.x):
        return WholeArrays(call.x, None, None, call.codec, None)
    operands = BroadcastArrays(call.x, call.codec, call.base)
    submission.arguments.bases, submission.arguments.keys = operands.bases, operands.digest
    return operands


def _reduce_scatter(group: Group, call: Call, submission: Any) -> Operands:
    source, target = views.anywhere(call.x), views.writable_view(call.out)
    count = _slice_count(group, "x", source)
    check_pair(source, target, count)
    operands = _one_array(source, target, count, call.codec)
    operands.add_feedback(call.feedback, 0, 1, slices=group.size)
    return operands


def _allgather(group: Group, call: Call, submission: Any) -> Operands:
    source, target = views.anywhere(call.x), views.writable_view(call.out)
    check_pair(source, target, group.size * source.size)
    return _one_array(source, target, source.size, call.codec)


def _counts(
    group: Group, what: str, counts: Sequence[int] | None, name: str, array: AnyArray
) -> list[int]:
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


def _alltoall(group: Group, call: Call, submission: Any) -> Operands:
    source, target = views.anywhere(call.x), views.writable_view(call.out)
    send_counts, recv_counts = call.send_counts, call.recv_counts
    are_equal = send_counts is None and recv_counts is None
    check_pair(source, target, (source if are_equal else target).size)
    sent = ffi.new("uint64_t[]", _counts(group, "send_counts", send_counts, "x", source))
    received = ffi.new("uint64_t[]", _counts(group, "recv_counts", recv_counts, "out", target))
    submission.arguments.send_counts, submission.arguments.recv_counts = sent, received

    operands = Operands(1)
    operands.alive += sent, received
    # Slices arrive before others have left.
    overlaps = np.may_share_memory(source.footprint(), target.footprint())
    dense = operands.copy(source) if overlaps else operands.dense(source)
    operands.add(dense, operands.stage(target), call.codec, 0)
    return operands


def _gather(group: Group, call: Call, submission: Any) -> Operands:
    source, target = views.anywhere(call.x), None
    submission.arguments.root = root = _rank(group, "root", call.peer)
    if root == group.rank:
        if call.out is None:
            raise TypeError("the root needs `out`, an array with a slice for each rank")
        target = views.writable_view(call.out)
        check_pair(source, target, group.size * source.size)
    return _one_array(source, target, source.size, call.codec)


def _scatter(group: Group, call: Call, submission: Any) -> Operands:
    source, target = None, views.writable_view(call.out)
    submission.arguments.root = root = _rank(group, "root", call.peer)
    if root == group.rank:
        source = views.anywhere(call.x)
        check_pair(source, target, _slice_count(group, "x", source))
    return _one_array(source, target, target.size, call.codec)


def _apart(group: Group, call: Call, submission: Any) -> Operands:
    """Any collective with slices, where both `x` and `out` are `Slices`."""
    x, out, arguments = call.x, call.out, submission.arguments
    has_all = call.kind not in (ALLGATHER, GATHER), call.kind not in (REDUCE_SCATTER, SCATTER)
    if (
        x.dtype != out.dtype
        or [len(x.counts), len(out.counts)] != [group.size if each else 1 for each in has_all]
        or (call.kind is not ALLTOALL and len({*x.counts, *out.counts}) > 1)
    ):
        raise ValueError(f"these slices do not suit a {call.kind.name} of {group.size} ranks")
    operands = Operands(1)
    codec = ffi.NULL if call.codec is None else ffi.new("char[]", codec_text(call.codec))
    operands.arrays[0] = x.pointers[0], out.pointers[0], x.counts[0], x.dtype, codec
    operands.alive += x, out, codec
    arguments.root = _rank(group, "root", call.peer)
    arguments.input_slices = x.pointers if has_all[0] else ffi.NULL
    arguments.output_slices = out.pointers if has_all[1] else ffi.NULL
    if call.kind is ALLTOALL:
        sent, received = ffi.new("uint64_t[]", x.counts), ffi.new("uint64_t[]", out.counts)
        arguments.send_counts, arguments.recv_counts = sent, received
        operands.alive += sent, received
    return operands


def _packed(group: Group, call: Call, submission: Any) -> Operands:
    """A reduce-scatter or an all-gather of several arrays."""
    if call.kind not in (REDUCE_SCATTER, ALLGATHER):
        raise TypeError(f"{call.kind.name} takes no packed arrays")
    scatters, place = call.kind is REDUCE_SCATTER, (group.rank, group.size)
    operands = PackedArrays(call.x, call.out, call.codec, call.feedback, place, scatters)
    setattr(submission.arguments, "input_slices" if scatters else "output_slices", operands.slices)
    submission.arguments.slice_counts = operands.counts
    submission.arguments.has_rider = call.x.rider is not None
    return operands


def _send(group: Group, call: Call, submission: Any) -> Operands:
    source = views.anywhere(call.x)
    submission.peer = _rank(group, "dst", call.peer)
    submission.tag = int64("tag", call.tag)
    return _one_array(source, None, source.size)


def _recv(group: Group, call: Call, submission: Any) -> Operands:
    target = views.writable_view(call.x, "x")
    submission.peer = lib.LPCOLL_ANY_RANK if call.peer is None else _rank(group, "src", call.peer)
    submission.tag = int64("tag", call.tag)
    submission.sender = sender = ffi.new("int *")
    operands = _one_array(None, target, target.size)
    operands.scalar_result = partial(operator.getitem, sender, 0)
    return operands


_BY_TYPE = {Slices: _apart, Packed: _packed}

BARRIER = Kind(lib.LP_COLLECTIVE, lib.LP_BARRIER, _barrier)
COMPARE = Kind(lib.LP_COLLECTIVE, lib.LP_BARRIER, _compare)
"""A barrier that goes by the `lp_signature` in `x`, and sums `out` if there is one."""
ALLREDUCE = Kind(lib.LP_COLLECTIVE, lib.LP_ALLREDUCE, _allreduce, in_place=True)
WITH_RIDER = Kind(lib.LP_COLLECTIVE, lib.LP_ALLREDUCE, _with_rider, in_place=True)
"""An all-reduce with `measures`, whose last array does not change the bits of the others."""
REDUCE = Kind(lib.LP_COLLECTIVE, lib.LP_REDUCE, _reduce, in_place=True)
BROADCAST = Kind(lib.LP_COLLECTIVE, lib.LP_BROADCAST, _broadcast, in_place=True)
REDUCE_SCATTER = Kind(lib.LP_COLLECTIVE, lib.LP_REDUCE_SCATTER, _reduce_scatter)
ALLGATHER = Kind(lib.LP_COLLECTIVE, lib.LP_ALLGATHER, _allgather)
ALLTOALL = Kind(lib.LP_COLLECTIVE, lib.LP_ALLTOALL, _alltoall)
GATHER = Kind(lib.LP_COLLECTIVE, lib.LP_GATHER, _gather)
SCATTER = Kind(lib.LP_COLLECTIVE, lib.LP_SCATTER, _scatter)
SEND = Kind(lib.LP_SEND, 0, _send)
RECV = Kind(lib.LP_RECV, 0, _recv)
