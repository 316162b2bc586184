"""An all-reduce of many ranks, in one process."""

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
from lpcoll._operands import Codecs, Feedback, Operands
from lpcoll._stats import read_stats


def simulate(
    inputs: Sequence[Any],
    codec: Codecs = "exact",
    algorithm: str = "auto",
    hosts: Sequence[Hashable] | int | None = None,
    call: int = 0,
    *,
    link: str | None = None,
    op: str = "sum",
    feedback: Sequence[Feedback] | None = None,
    accumulate: str = "wide",
    stats: bool = False,
) -> Any:
    """Return the very bits that a real all-reduce of `inputs` would give every rank.

    Args:
        inputs: for each of up to 1,024 ranks, an array or a list of arrays. They are not changed.
        codec: as for `allreduce`.
        algorithm: as for `allreduce`.
        hosts: each rank's host, as any labels; or a number of hosts, to be filled evenly in rank
            order. By default all ranks share one.
        call: how many collectives the communicator has made before; it seeds random rounding.
        link: as for `Communicator`; it matters only to "auto".
        op: as for `allreduce`.
        feedback: each rank's `ErrorFeedback`.
        accumulate: "wide" is what a real run does. "low" rounds every term and partial sum to the
            codec's format, and "kahan" does so with Kahan's compensation.
        stats: return `(result, Stats)`, in which the bytes are the mean over the ranks.

    Returns:
        A new array, or list of arrays, like the first rank's.
    """
    ranks = _arrays_by_rank(inputs)
    count = len(ranks[0])
    results = [views.new_like(x) for x in ranks[0]]
    operands = Operands(len(ranks) * count)
    targets = [views.anywhere(result) for result in results]
    outputs = [views.dense_on_host(target) for target in targets]
    codecs = one_each("codec", codec, count)
    for arrays in ranks:
        for x, output, each_codec in zip(arrays, outputs, codecs, strict=True):
            operands.add(_like(views.on_host(x), output).dense(), output, each_codec)
    if feedback is not None:
        if not is_list(feedback) or len(feedback) != len(ranks):
            raise ValueError(
                f"feedback must be a list with an entry for each of {len(ranks)} ranks"
            )
        for rank, each_feedback in enumerate(feedback):
            operands.add_feedback(each_feedback, rank * count, count)
    if not 0 <= operator.index(call) < 2**63:
        raise ValueError(f"call counts earlier collectives, from 0; it cannot be {call}")

    if link is None:
        link = os.environ.get("LPCOLL_LINK", "").strip() or None
    arguments = (
        *(operands.arrays, count, len(ranks), _host_ids(hosts, len(ranks))),
        *(c_string("link", link), op_code(op)),
        *(c_string("algorithm", algorithm), call, c_string("accumulate", accumulate or "wide")),
    )
    summary = read_stats(lambda filled: lib.lp_simulate(*arguments, filled))
    run_all(operands.adoptions)
    for target, output in zip(targets, outputs, strict=True):
        views.deliver(target, output)
    result = results if is_list(inputs[0]) else results[0]
    return (result, summary) if stats else result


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


def _like(array: HostArray, first: HostArray) -> HostArray:
    """Return `array`, if it matches the first rank's."""
    if (array.dtype, array.values.size) != (first.dtype, first.values.size):
        raise ValueError(
            f"every rank's array must be like the first's, {first.values.size} "
            f"{DTYPE_NAMES[first.dtype]}; one has {array.values.size} {DTYPE_NAMES[array.dtype]}"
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
