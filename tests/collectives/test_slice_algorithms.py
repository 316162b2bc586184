"""The algorithms of `reduce_scatter` and `allgather`, on real ranks of several hosts."""

import zlib

import numpy as np
import pytest
from harness import run_ranks
from oracle import BFLOAT16, TILE, gaussians, whole_numbers

import lpcoll

# The first host has so many ranks that another passes one of its slices on.
HOSTS = "abaca"

# Codec, dtype, op, and the count of a slice. The longest take several batches of pieces.
CASES = [
    ("exact", np.float32, "avg", 7 * TILE + 5),
    ("exact", BFLOAT16, "sum", 5 * TILE + 5),
    ("exact", np.int64, "max", 100),
    ("int8", np.float32, "sum", 0),
    ("int8", np.float32, "avg", 17 * TILE + 5),
    ("int4:rounding=dither", np.float16, "sum", TILE + 5),
    ("e5m2:scale=aps", np.float64, "sum", 1000),
    ("adaptive:tol=1e-3", np.float32, "sum", 3 * TILE),
]


def inputs_of(rank, dtype, count):
    return np.resize(gaussians(len(HOSTS), 10_007, dtype, scale=100)[rank], len(HOSTS) * count)


def feedback_for(codec):
    return lpcoll.ErrorFeedback() if codec.startswith("int") else None


def scatter_and_gather(store, rank, size):
    results = []
    with lpcoll.Communicator.from_store(store, rank, size, threads=1 + rank % 2) as comm:
        for codec, dtype, op, count in CASES:
            feedback = feedback_for(codec)
            for in_place in (False, True):
                x = inputs_of(rank, dtype, count)
                own = x[rank * count : (rank + 1) * count]
                own = own if in_place else np.empty_like(own)
                comm.reduce_scatter(x, own, op=op, codec=codec, feedback=feedback)
                summed = zlib.crc32(own.tobytes())
                comm.iallgather(own, x, codec=codec).wait()
                results.append((summed, zlib.crc32(x.tobytes())))
    return results


def test_the_bits_are_the_simulators():
    by_rank = run_ranks(scatter_and_gather, len(HOSTS), hosts=list(HOSTS))
    for case, (codec, dtype, op, count) in enumerate(CASES):
        inputs = [inputs_of(rank, dtype, count) for rank in range(len(HOSTS))]
        options = {"op": op, "feedback": [feedback_for(codec) for _ in HOSTS]}
        for turn in (2 * case, 2 * case + 1):
            how = (codec, "hierarchical", HOSTS)
            summed = lpcoll.simulate(inputs, *how, 2 * turn, collective="reduce_scatter", **options)
            slices = summed.reshape(len(HOSTS), count)
            gathered = lpcoll.simulate(slices, *how, 2 * turn + 1, collective="allgather")
            for results, own in zip(by_rank, slices, strict=True):
                expected = zlib.crc32(own.tobytes()), zlib.crc32(gathered.tobytes())
                assert results[turn] == expected, CASES[case]


def algorithms_used(comm, **options):
    inputs = whole_numbers(comm.size, 7 * comm.size)
    x, out = inputs[comm.rank].copy(), np.empty(7, np.float32)
    comm.reduce_scatter(x, out, **options)
    used = {comm.stats().algorithm}
    comm.allgather(out, x, **options)
    assert np.array_equal(x, inputs.sum(axis=0))
    return used | {comm.stats().algorithm}


def name_algorithms(store, rank, size):
    for generation, default in enumerate(("auto", "ring", "direct", "hierarchical")):
        options = {"algorithm": default, "generation": generation}
        with (
            lpcoll.Communicator.from_store(store, rank, size, **options) as whole,
            whole.split(rank // 2) as host,
        ):
            for comm, best in ((whole, "hierarchical"), (host, "direct")):
                assert algorithms_used(comm) == {best if default in ("auto", "ring") else default}
                assert algorithms_used(comm, algorithm="auto") == {best}
                for name in ("direct", "hierarchical"):
                    assert algorithms_used(comm, algorithm=f" {name.upper()}") == {name}
                with pytest.raises(ValueError, match="use auto, direct, hierarchical"):
                    algorithms_used(comm, algorithm="ring")

    with (
        lpcoll.Communicator.from_store(store, rank, size) as comm,
        pytest.raises(lpcoll.MismatchError, match="algorithm"),
    ):
        algorithms_used(comm, algorithm="direct" if rank == 3 else None)


def test_a_call_or_its_communicator_names_the_algorithm():
    run_ranks(name_algorithms, 4, hosts=list("aabb"))
