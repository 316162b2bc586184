"""The binding's shortcut for plain arrays gives what the general way does, errors included."""

import copy
import gc
import importlib.util
import itertools
import sys
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
from harness import run_ranks

import lpcoll
from lpcoll import _communicator, _submit
from lpcoll._arrays import host
from lpcoll._arrays.dtypes import DTYPES, REDUCIBLE, STORED_AS

SIZE, COUNT = 2, 6
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
UNEVEN = [[0, 3], [4, 3]]
BY_SOURCE = list(zip(*UNEVEN, strict=True))


def values(rank, count, dtype="float32"):
    return ((np.arange(count) * 7 + 3 * rank) % 11 / 3).astype(dtype)


def plain_calls(rank):
    """Yield a method's name and its arguments, for calls that the shortcut must take."""
    for dtype in sorted(DTYPES.keys() - STORED_AS.keys()):
        yield "allreduce", {"x": values(rank, COUNT, dtype)}
    for op in ("avg", "min", "max", "prod"):
        yield "allreduce", {"x": values(rank, COUNT).reshape(2, 3), "op": op, "algorithm": "ring"}
    yield "allreduce", {"x": np.array(rank + 0.5)}
    yield "allreduce", {"x": values(rank, COUNT), "codec": lpcoll.Codec("int4")}
    yield "barrier", {}
    for sent, received, counts in (
        (3 + 4 * rank, 4 + 2 * rank, {"send_counts": UNEVEN[rank], "recv_counts": BY_SOURCE[rank]}),
        (4, 4, {"send_counts": [2, 2]}),
        (4, 4, {"recv_counts": (2, 2)}),
        (0, 0, {"send_counts": [0, 0], "recv_counts": [0, 0]}),
    ):
        yield "alltoall", {"x": values(rank, sent), "out": values(0, received)} | counts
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
    yield "broadcast", {"x": values(rank, COUNT), "root": np.int8(1)}
    yield "allreduce", {"x": values(rank, COUNT).view(np.recarray)}
    x = values(rank, COUNT)
    yield "alltoall", {"x": x, "out": x}
    yield "alltoall", {"x": x, "out": x, "send_counts": [3, 3]}
    for counts in (np.array([3, 3]), [np.int8(3), 3]):
        yield "alltoall", {"x": x, "out": x.copy(), "recv_counts": counts}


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
    for name, counts in itertools.product(
        ("send_counts", "recv_counts"),
        ([6], [2, 2, 2], [3, 2], [3, 4], [7, -1], [3.0, 3], [2**63 - 1, 2**63 + 7], 6, [2, 4]),
    ):
        yield "alltoall", {"x": x, "out": x.copy(), name: counts}
    yield "alltoall", {"x": x, "out": x[:5].copy(), "send_counts": [3, 3]}
    yield "alltoall", {"x": x, "out": x.astype(np.int32), "send_counts": [3, 3]}
    yield "alltoall", {"x": x, "out": read_only, "send_counts": [3, 3]}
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


def plain_extension_calls(rank):
    import ml_dtypes

    # More types than the shortcut remembers, and twice, with some that are equal but not the same.
    for name in 2 * sorted(DTYPES):
        dtype = copy.deepcopy(np.dtype(getattr(ml_dtypes, name, name)))
        x = values(rank, COUNT, dtype)
        yield "allgather", {"x": x, "out": np.ones(SIZE * COUNT, dtype)}
        if name in REDUCIBLE:
            yield "allreduce", {"x": x}


def bad_extension_calls(rank):
    import ml_dtypes

    x = values(rank, COUNT, ml_dtypes.float8_e4m3fn)
    yield "allreduce", {"x": x}
    yield "alltoall", {"x": x, "out": x.astype(ml_dtypes.float8_e4m3fnuz)}
    yield "allreduce", {"x": x.astype(ml_dtypes.int4)}
    yield "allreduce", {"x": np.zeros(COUNT, "V2")}


def plain_tensor_calls(rank):
    import torch

    def as_tensor(x):
        return torch.from_numpy(x) if isinstance(x, np.ndarray) else x

    for name, arguments in plain_calls(rank):
        yield name, {key: as_tensor(value) for key, value in arguments.items()}
    x = torch.from_numpy(values(rank, COUNT))
    yield "allreduce", {"x": x.bfloat16()}
    yield "broadcast", {"x": x.to(torch.float8_e5m2)}
    yield "allreduce", {"x": torch.nn.Parameter(x.clone())}
    yield "allreduce", {"x": x.clone()[2:], "out": values(rank, COUNT - 2)}


def unusual_tensor_calls(rank):
    import torch

    x = torch.from_numpy(values(rank, COUNT))
    for each in (
        x.clone()[::2],
        x.clone().view(2, 3).T,
        x.clone().as_subclass(type("Tensor", (torch.Tensor,), {})),
        torch.frombuffer(bytearray(range(25)), dtype=torch.float32, offset=1),
    ):
        yield "allreduce", {"x": each}


def bad_tensor_calls(rank):
    import torch

    x, freed, shrunk = torch.ones(2, 2), torch.ones(4), torch.ones(4)
    resized = freed, freed[1:], freed[1::2], shrunk, shrunk[3:], shrunk[::3]
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(15)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the last two are experimental
        sparse = x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor([x, x])
    lazy = x.cfloat().conj(), x._neg_view()
    zeros = torch._efficientzerotensor(4)  # which has no memory
    for each in (*sparse, *lazy, *resized, zeros[1:], x.to("meta"), x[:1].expand(2, 2)):
        yield "allreduce", {"x": each}
    yield "allreduce", {"x": x, "out": x.double()}


def bytes_of(x):
    return host.view(x).values.tobytes() if hasattr(x, "shape") else None


def outcome_of(comm, prefix, name, arguments):
    try:
        result = getattr(comm, prefix + name)(**arguments)
        result = result.wait() if prefix else result
    except (TypeError, ValueError) as error:
        return error.__class__, str(error)
    returned = [key for key in ("x", "out") if key in arguments and result is arguments[key]]
    arrays = [bytes_of(arguments.get(key)) for key in ("x", "out")]
    return name, returned or repr(result), arrays, comm.stats()


def make_calls(store, rank, size, calls, prefix, declines):
    """Return the outcome of each call, and how many of them went the general way."""
    submit = _submit.submit_any if declines else _submit.submit
    with (
        lpcoll.Communicator.from_store(store, rank, size) as comm,
        mock.patch.object(_communicator, "submit", submit),
        mock.patch.object(_submit, "describe", wraps=_submit.describe) as describe,
    ):
        outcomes = [outcome_of(comm, prefix, *call) for call in calls(rank)]
        store.barrier(f"{calls.__name__}{prefix}{declines}", rank, size)
    return outcomes, describe.call_count


def compare_ways(store, rank, size, *all_calls):
    for prefix, calls in itertools.product(("", "i"), all_calls):
        expected, _ = make_calls(store, rank, size, calls, prefix, declines=True)
        outcomes, general = make_calls(store, rank, size, calls, prefix, declines=False)
        assert outcomes == expected
        assert general == (0 if calls.__name__.startswith("plain") else len(outcomes))
        refused = {outcome[0] in (TypeError, ValueError) for outcome in outcomes}
        assert refused == {calls.__name__.startswith("bad")}


def test_both_ways_agree():
    run_ranks(compare_ways, SIZE, plain_calls, unusual_calls, bad_calls)


def test_both_ways_agree_on_the_types_of_ml_dtypes():
    pytest.importorskip("ml_dtypes")
    run_ranks(compare_ways, SIZE, plain_extension_calls, bad_extension_calls)


def keep_a_replaced_storage(comm, store):
    import torch

    if comm.rank == 1:
        store.get("replaced")
        comm.send(np.ones(COUNT, np.float32), 0)
        return
    x = torch.zeros(COUNT)
    storage, request = weakref.ref(x.untyped_storage()), comm.irecv(x)
    x.set_(torch.zeros(COUNT))
    assert storage() is not None
    store.set("replaced", b"")
    assert request.wait() == 1
    assert storage() is None
    assert not x.any()


def use_tensors(store, rank, size):
    compare_ways(store, rank, size, plain_tensor_calls, unusual_tensor_calls, bad_tensor_calls)
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        keep_a_replaced_storage(comm, store)
        comm.barrier()


@needs_torch
def test_both_ways_agree_on_tensors_and_hold_their_storage():
    run_ranks(use_tensors, SIZE)


def test_no_reference_is_leaked():
    x, out, codec = np.ones(COUNT), np.ones(COUNT), lpcoll.Codec("int8")
    with lpcoll.Communicator() as comm:
        held = x, out, x.dtype, codec, str(codec), comm._handle, lpcoll.Request

        def count_references():
            for prefix, counts in itertools.product(("", "i"), (None, [COUNT], [0], range(6, 7))):
                arguments = {"x": x, "out": out, "codec": codec, "send_counts": counts}
                outcome_of(comm, prefix, "alltoall", arguments)
            gc.collect()
            return [sys.getrefcount(each) for each in held]

        assert count_references() == count_references()


def test_a_request_in_a_cycle_is_collected():
    with lpcoll.Communicator() as comm:
        arrays = [np.ones(COUNT)]
        request = comm.iallreduce(arrays)
        request.wait().append(request)
        alive = weakref.ref(request)
        del arrays, request
        gc.collect()
        assert alive() is None
