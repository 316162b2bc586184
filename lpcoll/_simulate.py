"""A collective of many ranks, in one process."""

import numbers
import operator
import os
from collections.abc import Hashable, Sequence, Sized
from typing import Any

import numpy as np
from _lpcoll import ffi, lib

from lpcoll._arguments import c_string, is_list, one_each, op_code
from lpcoll._arrays import views
from lpcoll._arrays.dtypes import DTYPE_NAMES
from lpcoll._arrays.host import HostArray
from lpcoll._atomic import run_all
from lpcoll._measures import Measures, pointer_to
from lpcoll._operands import Codecs, Feedback, Operands
from lpcoll._stats import read_stats

_COLLECTIVES = {
    "allreduce": lib.LP_ALLREDUCE,
    "reduce_scatter": lib.LP_REDUCE_SCATTER,
    "allgather": lib.LP_ALLGATHER,
}


def simulate(
    inputs: Sequence[Any],
    codec: Codecs = "exact",
    algorithm: str = "auto",
    hosts: Sequence[Hashable] | int | None = None,
    call: int = 0,
    *,
    collective: str = "allreduce",
    link: str | None = None,
    op: str = "sum",
    feedback: Sequence[Feedback] | None = None,
    accumulate: str = "wide",
    stats: bool = False,
    traffic: bool = False,
) -> Any:
    """Return the very bits that a real collective on `inputs` would give.

    Args:
        inputs: for each of up to 1,024 ranks, an array or a list of arrays. They are not changed.
        codec: as for `allreduce`.
        algorithm: as for `allreduce`.
        hosts: each rank's host, as any labels; or a number of hosts, to be filled evenly in rank
            order. By default all ranks share one.
        call: how many collectives the communicator has made before; it seeds a named `rounding`.
        collective: "allreduce", or "reduce_scatter" or "allgather", which take no lists.
        link: as for `Communicator`; it matters only to "auto".
        op: as for `allreduce`.
        feedback: each rank's `ErrorFeedback`.
        accumulate: "wide" is what a real run does. "low" rounds every term and partial sum to the
            codec's format, and "kahan" does so with Kahan's compensation.
        stats: return `(result, Stats)`, in which the bytes are the mean over the ranks.
        traffic: also return, last, a matrix of the bytes that rank i sends to rank j.

    Returns:
        A new array, or list of arrays, like the first rank's. From `reduce_scatter` its slice j is
        rank j's result. From `allgather` it has one more axis, first, for the ranks.
    """
    return simulate_measured(
        None,
        inputs,
        codec,
        algorithm,
        hosts,
        call,
        collective=collective,
        link=link,
        op=op,
        feedback=feedback,
        accumulate=accumulate,
        stats=stats,
        traffic=traffic,
    )


def simulate_measured(
    measures: Measures | None,
    inputs: Sequence[Any],
    codec: Codecs = "exact",
    algorithm: str = "auto",
    hosts: Sequence[Hashable] | int | None = None,
    call: int = 0,
    *,
    collective: str = "allreduce",
    link: str | None = None,
    op: str = "sum",
    feedback: Sequence[Feedback] | None = None,
    accumulate: str = "wide",
    stats: bool = False,
    traffic: bool = False,
) -> Any:
    """The same, which adds all ranks' shares to `measures`."""
    ranks = _arrays_by_rank(inputs)
    size, count = len(ranks), len(ranks[0])
    _check_collective(collective, inputs, op)
    results = [_new_result(x, collective, size) for x in ranks[0]]
    operands = Operands(size * count)
    targets = [views.anywhere(result) for result in results]
    outputs = [views.dense_on_host(target) for target in targets]
    codecs = one_each("codec", codec, count)
    firsts = [views.anywhere(x) for x in ranks[0]]
    for rank, arrays in enumerate(ranks):
        for x, first, output, each_codec in zip(arrays, firsts, outputs, codecs, strict=True):
            source = _like(views.on_host(x), first).dense()
            own = _slice(output, rank, size) if collective == "reduce_scatter" else output
            operands.add(source, own, each_codec, min(source.size, own.size))
    if feedback is not None:
        if not is_list(feedback) or len(feedback) != size:
            raise ValueError(f"feedback must be a list with an entry for each of {size} ranks")
        slices = size if collective == "reduce_scatter" else 1
        for rank, each_feedback in enumerate(feedback):
            operands.add_feedback(each_feedback, rank * count, count, slices)
    if not 0 <= operator.index(call) < 2**63:
        raise ValueError(f"call counts earlier collectives, from 0; it cannot be {call}")

    if link is None:
        link = os.environ.get("LPCOLL_LINK", "").strip() or None
    name = c_string("algorithm", algorithm)
    fields = _COLLECTIVES[collective], operands.arrays, count, op_code(op), name
    described = ffi.new("struct lp_arguments *", fields)
    described.measures = ffi.NULL if measures is None else pointer_to(measures, count)
    sent = np.zeros((size, size), np.int64) if traffic else None
    arguments = (
        *(described, size, _host_ids(hosts, size)),
        *(c_string("link", link), call, c_string("accumulate", accumulate or "wide")),
        ffi.NULL if sent is None else ffi.from_buffer("uint64_t[]", sent),
    )
    summary = read_stats(lambda filled: lib.lp_simulate(*arguments, filled))
    run_all(operands.adoptions)
    for target, output in zip(targets, outputs, strict=True):
        views.deliver(target, output)
    result = results if is_list(inputs[0]) else results[0]
    extras = [extra for extra, wanted in ((summary, stats), (sent, traffic)) if wanted]
    return (result, *extras) if extras else result


def _check_collective(collective: str, inputs: Sequence[Any], op: str) -> None:
    if collective not in _COLLECTIVES:
        raise ValueError(f"cannot simulate {collective!r}; use {', '.join(_COLLECTIVES)}")
    if collective != "allreduce" and any(is_list(x) for x in inputs):
        raise TypeError(f"{collective} takes one array on each rank, not a list")
    if collective == "allgather" and op_code(op) != lib.LPCOLL_SUM:
        raise ValueError(f"allgather reduces nothing; leave out op={op!r}")


def _new_result(x: Any, collective: str, size: int) -> Any:
    array = views.anywhere(x)
    if collective == "reduce_scatter" and array.size % size:
        raise ValueError(f"{array.size} elements do not make {size} equal slices")
    return views.new_like(x, (size,) if collective == "allgather" else ())


def _slice(array: HostArray, index: int, slices: int) -> HostArray:
    return HostArray(array.values.reshape(slices, array.size // slices)[index], array.dtype)


def _arrays_by_rank(inputs: Sequence[Any]) -> list[Sequence[Any]]:
    if not hasattr(inputs, "__len__") or not hasattr(inputs, "__getitem__"):
        raise TypeError(f"inputs must be a list, one entry per rank, not {type(inputs).__name__}")
    ranks = [x if is_list(x) else [x] for x in inputs]
    if not ranks:
        raise ValueError("inputs is empty; give an array for each rank")
    if any(isinstance(x, numbers.Number) for arrays in ranks for x in arrays):
        raise TypeError("inputs holds numbers; give an array for each rank")
    if any(len(arrays) != len(ranks[0]) for arrays in ranks):
        raise ValueError("every rank must have as many arrays as the first")
    return ranks


def _like(array: HostArray, first: views.AnyArray) -> HostArray:
    """Return `array`, if it matches the first rank's."""
    if (array.dtype, array.size) != (first.dtype, first.size):
        raise ValueError(
            f"every rank's array must be like the first's, {first.size} "
            f"{DTYPE_NAMES[first.dtype]}; one has {array.size} {DTYPE_NAMES[array.dtype]}"
        )
    return array


def _host_ids(hosts: Sequence[Hashable] | int | None, size: int) -> Any:
    if hosts is None:
        return ffi.NULL
    if not isinstance(hosts, Sized):
        if not isinstance(hosts, int | np.integer):
            raise TypeError(f"hosts must be a list or an integer, not {type(hosts).__name__}")
        if not 1 <= hosts <= size:
            raise ValueError(f"{size} ranks fill 1 to {size} hosts, not {hosts}")
        return [rank * int(hosts) // size for rank in range(size)]
    if len(hosts) != size:
        raise ValueError(f"hosts has {len(hosts)} entries; give one for each of {size} ranks")
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(host, len(ids)) for host in hosts]
