"""The binding's shortcut for plain arrays gives what the general way does, errors included."""

import itertools
from unittest import mock

import numpy as np
import pytest
from _lpcoll import lib
from harness import run_ranks

import lpcoll
from lpcoll import _submit
from lpcoll._arrays.dtypes import DTYPES, STORED_AS

SIZE, COUNT = 2, 6


def values(rank, count, dtype="float32"):
    return ((np.arange(count) * 7 + 3 * rank) % 11 / 3).astype(dtype)


def plain_calls(rank):
    """Yield a method's name and its arguments, for calls that the shortcut must take."""
    for dtype in sorted(DTYPES.keys() - STORED_AS.keys()):
        yield "allreduce", {"x": values(rank, COUNT, dtype)}
    for op in ("avg", "min", "max", "prod"):
        yield "allreduce", {"x": values(rank, COUNT).reshape(2, 3), "op": op, "algorithm": "ring"}
    yield "allreduce", {"x": np.array(rank + 0.5)}
    yield "barrier", {}
    for count, root in itertools.product((0, COUNT), range(SIZE)):
        for name, inputs, outputs, options in (
            ("allreduce", 1, 1, {"codec": "int4"}),
            ("reduce", 1, None, {"root": root, "op": "max"}),
            ("reduce", 1, 1, {"root": root, "codec": "int4"}),
            ("broadcast", 1, None, {"root": root, "codec": "int4"}),
            ("reduce_scatter", SIZE, 1, {"op": "avg", "codec": "int4"}),
            ("allgather", 1, SIZE, {"codec": "int4"}),
            ("alltoall", SIZE, SIZE, {"codec": "int4"}),
            ("gather", 1, SIZE if rank == root else None, {"root": root}),
            ("scatter", SIZE if rank == root else None, 1, {"root": root}),
        ):
            arrays = {"x": inputs and values(rank, inputs * count)}
            if outputs:
                arrays["out"] = np.zeros(outputs * count, np.float32)
            yield name, arrays | options
        if rank == root:
            yield "send", {"x": values(rank, count), "dst": 1 - rank, "tag": -(2**63)}
        else:
            source = root if count else None
            yield "recv", {"x": values(rank, count), "src": source, "tag": -(2**63)}


def unusual_calls(rank):
    """Yield calls that succeed, and that the shortcut must leave to the general way."""
    unaligned = np.zeros(4 * COUNT + 1, np.uint8)[1:].view(np.float32)
    unaligned[:] = values(rank, COUNT)
    for x in (unaligned, values(rank, COUNT, ">f4"), values(rank, COUNT).reshape(2, 3).T):
        yield "allreduce", {"x": x}
    yield "allreduce", {"x": values(rank, COUNT), "op": " MAX "}
    yield "allreduce", {"x": values(rank, COUNT), "codec": lpcoll.Codec("int4")}
    yield "broadcast", {"x": values(rank, COUNT), "root": np.int8(1)}
    yield "allreduce", {"x": values(rank, COUNT).view(np.recarray)}
    x = values(rank, COUNT)
    yield "alltoall", {"x": x, "out": x}


def bad_calls(rank):
    x, read_only = values(rank, COUNT), np.frombuffer(bytes(4 * COUNT), np.float32)
    for wrong in (
        *({"op": op} for op in ("mean", None, "sum\0")),
        *({"codec": codec} for codec in ("int1", "int8\0", "\udc80", b"int8")),
        *({"out": out} for out in (x[1:].copy(), x.astype(np.int32), read_only)),
        *({"x": array} for array in (read_only, x.astype("M8[s]"), x.astype(np.longdouble))),
        {"algorithm": "star"},
        {"x": x[1:], "out": x[:-1]},
    ):
        yield "allreduce", {"x": x} | wrong
    for name in ("reduce_scatter", "allgather", "alltoall"):
        yield name, {"x": x[:5], "out": x[:2].copy()}
        yield name, {"x": x, "out": None}
    yield "alltoall", {"x": x[:5], "out": x[:5].copy()}
    yield "gather", {"x": x, "out": None, "root": rank}
    yield "scatter", {"x": None, "out": x, "root": rank}
    yield "broadcast", {"x": read_only}
    yield "recv", {"x": read_only}
    for peer in (-1, SIZE, 2**32, 2**70, 1.0):
        yield "reduce", {"x": x, "root": peer}
        yield "send", {"x": x, "dst": peer}
        yield "recv", {"x": x, "src": peer}
    yield "broadcast", {"x": x, "root": None}
    yield "send", {"x": x, "dst": rank}
    yield "send", {"x": x, "dst": 1 - rank, "tag": 2**63}


def outcome_of(comm, prefix, name, arguments):
    try:
        result = getattr(comm, prefix + name)(**arguments)
        result = result.wait() if prefix else result
    except (TypeError, ValueError) as error:
        return error.__class__, str(error)
    returned = [key for key in ("x", "out") if key in arguments and result is arguments[key]]
    arrays = [each.tobytes() for each in arguments.values() if isinstance(each, np.ndarray)]
    return name, returned or repr(result), arrays, comm.stats()


def make_calls(store, rank, size, calls, prefix, declines):
    """Return the outcome of each call, and how many of them went the general way."""
    shortcut = (lambda *_: lib.LP_DECLINED) if declines else _submit.submit_plain
    with (
        lpcoll.Communicator.from_store(store, rank, size) as comm,
        mock.patch.object(_submit, "submit_plain", shortcut),
        mock.patch.object(_submit, "describe", wraps=_submit.describe) as describe,
    ):
        outcomes = [outcome_of(comm, prefix, *call) for call in calls(rank)]
        store.barrier(f"{calls.__name__}{declines}", rank, size)
    return outcomes, describe.call_count


def compare_ways(store, rank, size, prefix):
    for calls in (plain_calls, unusual_calls, bad_calls):
        expected, _ = make_calls(store, rank, size, calls, prefix, declines=True)
        outcomes, general = make_calls(store, rank, size, calls, prefix, declines=False)
        assert outcomes == expected
        assert general == (0 if calls is plain_calls else len(outcomes))
        refused = {outcome[0] in (TypeError, ValueError) for outcome in outcomes}
        assert refused == {calls is bad_calls}


@pytest.mark.parametrize("prefix", ["", "i"], ids=["blocking", "non-blocking"])
def test_both_ways_agree(prefix):
    run_ranks(compare_ways, SIZE, prefix)
