"""`adaptive:atol` keeps its bound in every collective, on real processes."""

import itertools

import numpy as np
import pytest
from harness import run_ranks
from oracle import ALGORITHMS, BFLOAT16, assert_same_bits, assert_within_atol, gaussians

import lpcoll

SIZE, ATOL = 3, 0.05
CODEC = lpcoll.Codec("adaptive", atol=ATOL)


def alike(count, dtype):
    """Return the same values for all ranks, so that their errors line up."""
    real, imaginary = gaussians(2, count, np.float64, scale=3)
    values = real + 1j * imaginary if np.dtype(dtype).kind == "c" else real
    return np.tile(values.astype(dtype), (SIZE, 1))


def check_reductions(comm, inputs, op):
    for algorithm in ALGORITHMS:
        result = comm.allreduce(inputs[0].copy(), op=op, codec=CODEC, algorithm=algorithm)
        assert_within_atol(result, inputs, ATOL, op)
        assert_same_bits(result, lpcoll.simulate(inputs, CODEC, algorithm, [0] * SIZE, op=op))
    result = comm.reduce(inputs[0].copy(), 1, op=op, codec=CODEC)
    if comm.rank == 1:
        assert_within_atol(result, inputs, ATOL, op)
    mine = inputs.reshape(SIZE, SIZE, -1)[:, comm.rank]
    result = comm.reduce_scatter(inputs[0], np.empty_like(mine[0]), op=op, codec=CODEC)
    assert_within_atol(result, mine, ATOL, op)


def check_moves(comm, x):
    """With no sum there is no other rounding, so the bound is strict."""
    slices = x.reshape(SIZE, -1)
    for result, expected in [
        (comm.broadcast(x.copy(), 2, codec=CODEC), x),
        (comm.allgather(slices[comm.rank], np.empty_like(slices), codec=CODEC), slices),
        (comm.alltoall(slices, np.empty_like(slices), codec=CODEC), slices[comm.rank]),
    ]:
        assert ATOL / 2 < np.abs(result.astype(complex) - expected.astype(complex)).max() <= ATOL


def every_collective(store, rank, size):
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        dtypes = [np.float64, np.float16, BFLOAT16, np.complex64]
        # The longer one makes `reduce` spread its shards.
        for dtype, count in [*itertools.product(dtypes, [900]), (np.float32, 60_000)]:
            inputs = alike(count, dtype)
            check_reductions(comm, inputs, "sum")
            check_reductions(comm, inputs, "avg")
            check_moves(comm, inputs[0])
        with pytest.raises(ValueError, match="error feedback would break"):
            comm.allreduce(inputs[0], codec=CODEC, feedback=lpcoll.ErrorFeedback())


def test_every_collective_keeps_the_bound():
    run_ranks(every_collective, SIZE)
