"""A broadcast takes any iterable or mapping of arrays."""

import array
import collections
import types

import numpy as np
import pytest
from harness import run_ranks
from oracle import BFLOAT16, assert_same_bits

import lpcoll


def state(rank):
    rng = np.random.default_rng(rank)
    tied = rng.standard_normal((100, 70)).astype(BFLOAT16)
    return {
        "embedding": tied,
        "strided": rng.standard_normal((30, 20)).T,
        "steps": np.array(rank),
        "empty": np.empty((0, 3), np.float32),
        "also empty": np.empty((0, 3), np.float32),
        "mask": rng.random(50) < 0.5,
        7: rng.standard_normal(5000, np.float32),
        "7": rng.standard_normal(5000, np.float32),
        "head": tied[...],
    }


def assert_is_roots(arrays):
    for key, expected in state(1).items():
        assert_same_bits(arrays[key], expected)


def containers(store, rank, size):
    def connect(generation):
        return lpcoll.Communicator.from_store(store, rank, size, generation=generation)

    with connect(0) as comm:
        for form in (dict, types.MappingProxyType, dict.values, lambda x: [*x.values()]):
            mine = state(rank)
            x = form(mine)
            assert comm.broadcast(x, 1) is x
            assert_is_roots(mine)
        once = sum(each.nbytes for key, each in mine.items() if key != "head")
        assert rank != 1 or once < comm.stats().bytes_sent < once + 1000

        mine = state(rank)
        comm.broadcast(dict(reversed(mine.items())) if rank else mine, 1)
        assert_is_roots(mine)

        mine = state(rank)
        returned = comm.ibroadcast((each for each in mine.values()), 1).wait()
        assert [*map(id, returned)] == [*map(id, mine.values())]
        assert_is_roots(mine)

        pairs = [("a", np.array([rank])), ("b", np.array([10 + rank]))]
        comm.broadcast(iter(pairs[::-1] if rank else pairs), 1)
        assert [each.item() for _, each in pairs] == [1, 11]

        mine = {key: state(rank)[key] for key in ("7", 7)}
        comm.broadcast(mine, 1, codec={7: "int4", "7": "exact"})
        assert_same_bits(mine[7], lpcoll.quantize(state(1)[7], "int4"))
        assert_same_bits(mine["7"], state(1)["7"])

        assert comm.broadcast(array.array("i", [rank, rank]), 1).tolist() == [1, 1]  # one array
        assert comm.broadcast(collections.deque([np.array([rank])]), 1)[0] == 1
        assert comm.broadcast({}, 1) == {}

    a, b = np.full(4, rank), np.full(4, rank)
    for generation, by_rank in enumerate(
        (
            ({"a": a, "b": b}, {"a": a, "c": b}),
            ({"a": a, "b": b}, [a, b]),
            ([a, a, b], [a, b, b]),
            ({"a": a, "b": a}, {"a": a, "b": b}),
        ),
        start=1,
    ):
        with connect(generation) as comm, pytest.raises(lpcoll.MismatchError, match=r"keys.*tied"):
            comm.broadcast(by_rank[rank])
        assert (a == rank).all()
        assert (b == rank).all()


def test_arrays_are_matched_by_key_or_by_position():
    run_ranks(containers, 2)


def test_what_is_no_collection_of_arrays_is_refused():
    x = np.zeros(10)
    with lpcoll.Communicator() as comm:
        for arrays, error, message in (
            ({"w": x, "step": 3}, TypeError, r"expected an array.*not int \(at x\['step'\]\)"),
            ({"inner": {"w": x}}, TypeError, r"not dict \(at x\['inner'\]\)"),
            (iter([x, None]), TypeError, r"not NoneType \(at x\[1\]\)"),
            ({"w": np.broadcast_to(x, (2, 10))}, ValueError, r"read-only.*x\['w'\]"),
            ({"all": x, "part": x[:5]}, ValueError, "overlap"),
            ([x, x[::-1]], ValueError, "overlap"),
            ([("w", x), ("w", x)], ValueError, "the name 'w' more than once"),
            (range(3), TypeError, "for several numbers"),
            ({1, 2}, TypeError, "a set, whose order differs"),
            ("text", TypeError, "expected an array"),
        ):
            with pytest.raises(error, match=message):
                comm.broadcast(arrays)
