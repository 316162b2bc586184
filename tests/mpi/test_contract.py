"""What every all-reduce promises about its numbers."""

import ml_dtypes
import numpy as np
import pytest
from harness import DEADLINE
from mpi4py import MPI
from oracle import (
    ALGORITHMS,
    BFLOAT16,
    CODECS,
    FLOATS,
    SCALED_CODECS,
    assert_same_bits,
    error_bound,
    gaussians,
    relative_error,
    whole_numbers,
)

import lpcoll

pytestmark = pytest.mark.mpi


def each_case(codecs):
    return (
        {"codec": codec, "algorithm": algorithm} for codec in codecs for algorithm in ALGORITHMS
    )


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])
def test_sixteen_bit_arrays_are_rounded_once(comm, allreduce, dtype):
    inputs = whole_numbers(comm.size, 3000, dtype)
    expected = inputs.astype(np.float64).sum(axis=0).astype(dtype)
    for algorithm in ALGORITHMS:
        assert_same_bits(allreduce(inputs, algorithm=algorithm), expected)


def test_float64_accumulates_in_float64(comm, allreduce):
    inputs = whole_numbers(comm.size, 3000, np.float64) + 2.0**40
    for algorithm in ALGORITHMS:
        assert_same_bits(allreduce(inputs, algorithm=algorithm), inputs.sum(axis=0))


def test_inf_and_nan_stay_visible_and_spoil_only_their_blocks(comm, allreduce):
    inputs = gaussians(comm.size, 2000)
    planted = {3: np.inf, 700: -np.inf, 1300: np.nan, 1999: np.inf}
    for turn, (position, value) in enumerate(planted.items()):
        inputs[turn % comm.size, position] = value
    inputs[-1, 1999] = -np.inf
    elsewhere = ~np.isin(np.arange(2000) // 64, [position // 64 for position in planted])
    for turn, case in enumerate(each_case(CODECS)):
        op = ("sum", "avg")[turn % 2]
        result = allreduce(inputs, op=op, **case)
        assert not np.isfinite(result[list(planted)]).any(), case
        error = relative_error(result[elsewhere], inputs[:, elsewhere], op)
        assert error < 1.2 * error_bound(case["codec"], comm.size), case


def test_nan_never_stays_in_a_residual(comm):
    clean = gaussians(comm.size, 2000)
    spoiled = clean.copy()
    spoiled[0, 5], spoiled[-1, 1500] = np.nan, np.inf
    for case in each_case(["int8", "e5m2:scale=aps", "adaptive:bits=4.5"]):
        feedback = lpcoll.ErrorFeedback()
        comm.allreduce(spoiled[comm.rank].copy(), feedback=feedback, **case)
        result = comm.allreduce(clean[comm.rank].copy(), feedback=feedback, **case)
        assert relative_error(result, clean) < 2 * error_bound(case["codec"], comm.size), case


def test_min_and_max_pass_nan_on(comm, allreduce):
    for dtype, algorithm in zip([*FLOATS, np.float32], ALGORITHMS, strict=True):
        inputs = gaussians(comm.size, 100, dtype)
        inputs[range(comm.size), range(comm.size)] = np.nan
        for op in ("min", "max"):
            is_nan = np.isnan(allreduce(inputs, op=op, algorithm=algorithm))
            assert list(np.flatnonzero(is_nan)) == list(range(comm.size))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16], ids=["32", "16", "b16"])
def test_avg_near_the_maximum_is_finite(comm, allreduce, dtype):
    half = float(ml_dtypes.finfo(dtype).max) / 2
    inputs = (np.random.default_rng(0).uniform(0.5, 1, (comm.size, 600)) * half).astype(dtype)
    for turn, codec in enumerate(SCALED_CODECS):
        algorithm = ALGORITHMS[(turn + comm.size) % len(ALGORITHMS)]
        result = allreduce(inputs, op="avg", codec=codec, algorithm=algorithm)
        error = relative_error(result, inputs, "avg")
        assert error < 2 * error_bound(codec, comm.size, dtype), (codec, algorithm)


def test_blocks_that_are_zero_on_every_rank_stay_zero(comm, allreduce):
    inputs = gaussians(comm.size, 1000)
    inputs[:, 128:320] = 0
    for case in each_case(CODECS):
        assert not allreduce(inputs, **case)[128:320].any(), case
    for codec in CODECS:
        assert not allreduce(np.zeros_like(inputs), codec=codec).any(), codec


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scaled_codecs_are_as_accurate_at_any_magnitude(comm, allreduce, scale):
    inputs = gaussians(comm.size, 3000, scale=scale)
    for codec in SCALED_CODECS:
        error = relative_error(allreduce(inputs, codec=codec), inputs)
        assert error < error_bound(codec, comm.size), codec


def test_a_default_codec_applies_only_to_large_sums_of_floats(comm):
    with lpcoll.Communicator(MPI.COMM_WORLD, codec="int4", timeout=DEADLINE) as lossy:

        def reduce(inputs, **options):
            return lossy.allreduce(inputs[comm.rank].copy(), **options)

        large, small = whole_numbers(comm.size, 4096), whole_numbers(comm.size, 4095)
        for op in ("sum", "avg"):
            assert_same_bits(reduce(large, op=op), lpcoll.simulate(large, "int4", op=op))
        assert_same_bits(reduce(small, codec="int4"), lpcoll.simulate(small, "int4"))
        assert np.array_equal(reduce(small), small.sum(axis=0))
        assert np.array_equal(reduce(large, codec="exact"), large.sum(axis=0))
        assert np.array_equal(reduce(large, op="max"), large.max(axis=0))
        assert np.array_equal(reduce(large.astype(np.int32)), large.sum(axis=0))
        both = lossy.allreduce([large[comm.rank].copy(), small[comm.rank].copy()])
        assert np.array_equal(both[1], small.sum(axis=0))
        assert comm.size == 1 or not np.array_equal(both[0], large.sum(axis=0))


def test_a_bad_argument_on_one_rank_does_not_count_as_a_call(comm):
    x = np.full(100, comm.rank + 1.0)
    calls = comm.stats().calls
    if comm.rank == comm.size - 1:
        with pytest.raises(ValueError, match="int99"):
            comm.allreduce(x, codec="int99")
        with pytest.raises(ValueError, match="overlap"):
            comm.iallreduce(x[:-1], out=x[1:])
    assert np.all(comm.allreduce(x) == sum(range(1, comm.size + 1)))
    assert comm.stats().calls == calls + 1
