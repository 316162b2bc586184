"""A broadcast with `base=` sends only the difference, and is right whatever the bases hold."""

import logging
import logging.handlers
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from harness import run_ranks
from lossless_inputs import awkward, stepped, weights
from oracle import BFLOAT16, TILE, assert_same_bits

import lpcoll

COUNT = 40 * TILE + 5


def check_steps_in_place(comm):
    root, earlier = 1 % comm.size, weights(0, COUNT)
    x = earlier.copy()
    for step in range(3):
        latest = stepped(earlier, step)
        x, base = (latest.copy(), earlier.copy()) if comm.rank == root else (x, x)
        tracemalloc.start()
        assert comm.broadcast(x, root, codec="lossless", base=base) is x
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 20
        tracemalloc.stop()
        assert_same_bits(x, latest)
        assert_same_bits(base, earlier if comm.rank == root else latest)
        # No rank sends the difference twice, however many there are.
        assert comm.stats().bytes_sent < 1.5 * len(lpcoll.encode(latest, "lossless", base=earlier))
        assert comm.stats().bytes_sent < x.nbytes / 25
        earlier = latest


def check_forms(comm):
    for dtype in (BFLOAT16, np.float32, np.complex128, np.int64, bool, ml_dtypes.float8_e5m2):
        for count in (0, 1, 3 * TILE + 2):
            earlier = awkward(0, count, dtype)
            latest = stepped(earlier)
            x = latest.copy() if comm.rank == 0 else np.zeros_like(earlier)
            earlier.flags.writeable = False
            assert_same_bits(comm.ibroadcast(x, base=earlier).wait(), latest)

    earlier = weights(0, 60_000).reshape(200, 300)
    latest = stepped(earlier)
    x = np.asfortranarray(latest if comm.rank == 0 else earlier)
    comm.broadcast(x, base=np.asfortranarray(earlier) if comm.rank == 0 else x[...])
    assert_same_bits(x, latest)
    assert comm.stats().bits_per_value < 1


def model(step=None):
    arrays = {"a": weights(1, 5 * TILE), "b": weights(2, 5 * TILE), "n": np.arange(3)}
    arrays = {key: each if step is None else stepped(each) for key, each in arrays.items()}
    return arrays | {"tied": arrays["a"]}


def check_several(comm):
    x = model(1) if comm.rank == 0 else model()
    comm.broadcast(x, base=dict(reversed(model().items())) if comm.rank == 0 else x)
    assert comm.stats().bits_per_value < 1
    for key, expected in model(1).items():
        assert_same_bits(x[key], expected)

    x = model(1) if comm.rank == 0 else model()
    arrays = iter([x["a"], x["b"]])
    comm.broadcast(arrays, base=[model()["a"], model()["b"]] if comm.rank == 0 else arrays)
    assert comm.stats().bits_per_value < 1
    assert_same_bits(x["b"], model(1)["b"])

    x = model(1) if comm.rank == 0 else model()
    comm.broadcast([x["a"], x["b"]], base=[model()["a"], None], codec=[None, "exact"])
    assert comm.size == 1 or 8 < comm.stats().bits_per_value < 8.5
    assert_same_bits(x["a"], model(1)["a"])

    x = model(1) if comm.rank == 0 else model()  # under the communicator's lossy codec
    comm.broadcast([x["a"], x["b"]], base=[model()["a"], None])
    assert_same_bits(x["b"], model(1)["b"])


def check_wrong_bases(comm, warnings):
    """One bit is wrong in one array: on the last rank twice, and then on the root."""
    for culprit, position in ((comm.size - 1, 0), (comm.size - 1, -1), (0, TILE)):
        x = model(1) if comm.rank == 0 else model()
        base = model() if comm.rank == 0 else x
        if comm.rank == culprit:
            base["b"].view(np.uint16)[position] ^= 0x8000
        comm.broadcast(x, base=base)
        for key, expected in model(1).items():
            assert_same_bits(x[key], expected)
        assert 4 < comm.stats().bits_per_value < 8.5, "only that array travels whole"
    assert len(warnings) == (comm.rank > 0)
    for warning in warnings:
        assert f"base of rank {comm.rank} is not the root's in 1 of 3" in warning.getMessage()


def with_bases(store, rank, size, threads):
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("lpcoll").addHandler(handler)
    with lpcoll.Communicator.from_store(store, rank, size, threads=threads, codec="int4") as comm:
        check_steps_in_place(comm)
        check_forms(comm)
        check_several(comm)
        assert handler.buffer == []
        if size == 1:
            return
        check_wrong_bases(comm, handler.buffer)

        x = weights(rank, COUNT)
        with pytest.raises(lpcoll.MismatchError, match=r"on the codec.*lossless with a base"):
            comm.broadcast(x, codec="lossless", base=None if rank == 1 else x)
        assert_same_bits(x, weights(rank, COUNT))


@pytest.mark.parametrize(("size", "threads"), [(1, 1), (2, 2), (4, 1)])
def test_only_the_difference_travels(size, threads):
    run_ranks(with_bases, size, threads)


def test_a_base_that_cannot_be_one_is_refused():
    x = np.zeros(10, np.float32)
    with lpcoll.Communicator() as comm:
        for arrays, options, error, message in (
            (x, {"base": x, "codec": "int8"}, ValueError, "needs the codec lossless, not int8"),
            (x, {"base": x, "codec": "exact"}, ValueError, "needs the codec lossless, not exact"),
            (x, {"base": x[:9]}, ValueError, "base has 9 elements; it must have 10"),
            (x, {"base": x.view(np.int32)}, TypeError, "base is int32; it must be float32"),
            (x[1:], {"base": x[:9]}, ValueError, "overlap"),
            ([x[:5], x[5:]], {"base": [x[5:], x[:5]]}, ValueError, "overlap"),
            (x, {"base": [x]}, TypeError, "one array if x is one"),
            ([x], {"base": x}, TypeError, "several arrays if x is"),
            ([x], {"base": [x, x]}, ValueError, "base has 2 entries for 1 arrays"),
            ([x], {"base": {"a": x}}, TypeError, "base has keys, and x has none"),
            ({"a": x}, {"base": {"b": x}}, ValueError, "same keys, and only one has 'a', 'b'"),
            ({"a": x}, {"base": {"a": x[:2]}}, ValueError, r"2 elements.*x\['a'\]"),
            (1.0, {"base": 2.0}, TypeError, "expected an array"),
        ):
            with pytest.raises(error, match=message):
                comm.broadcast(arrays, **options)
        assert comm.stats().calls == 0
