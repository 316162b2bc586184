"""Every algorithm, codec, dtype, op and awkward count gives the right numbers."""

import numpy as np
import pytest
from oracle import (
    ALGORITHMS,
    CODECS,
    FLOATS,
    TILE,
    assert_same_bits,
    error_bound,
    gaussians,
    relative_error,
    whole_numbers,
)

import lpcoll

pytestmark = pytest.mark.mpi

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}
WINDOW = 512 * 1024 // 4


@pytest.mark.parametrize("codec", CODECS)
def test_codecs(comm, allreduce, codec):
    inputs = gaussians(comm.size)
    for algorithm in ALGORITHMS:
        result = allreduce(inputs, codec=codec, algorithm=algorithm)
        assert relative_error(result, inputs) < error_bound(codec, comm.size), algorithm
        assert comm.stats().algorithm == algorithm


def test_counts_around_the_edges_of_blocks_tiles_and_windows(comm, allreduce):
    edges = (1, comm.size, 64, 64 * comm.size, TILE, WINDOW)
    for count in sorted({edge + step for edge in edges for step in (-1, 0, 1)}):
        inputs = whole_numbers(comm.size, count)
        exact = inputs.sum(axis=0)
        # Half a step of the largest possible partial sum, at each of the roundings.
        int8_bound = 1000 * comm.size / 127 / 2 * comm.size * 1.01
        for algorithm in ALGORITHMS:
            result = comm.allreduce(inputs[comm.rank].copy(), algorithm=algorithm)
            assert np.array_equal(result, exact), (count, algorithm)
            result = allreduce(inputs, algorithm=algorithm, codec="int8")
            assert np.all(np.abs(result - exact) <= int8_bound), (count, algorithm)


def test_several_mebibytes(comm):
    pattern = np.arange(2**20 + 77, dtype=np.float32) % 1009
    exact = pattern * sum(range(1, comm.size + 1))
    for algorithm in ALGORITHMS:
        result = comm.allreduce(pattern * (comm.rank + 1), algorithm=algorithm)
        assert np.array_equal(result, exact), algorithm
        result = comm.allreduce(pattern * (comm.rank + 1), algorithm=algorithm, codec="int12")
        assert np.abs(result - exact).max() <= exact.max() / 4000 * comm.size, algorithm


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_dtypes(comm, allreduce, dtype):
    inputs = gaussians(comm.size, 5000, dtype)
    for algorithm in ALGORITHMS:
        for op, codec in (("sum", "exact"), ("avg", "exact"), ("sum", "int8"), ("avg", "int8")):
            error = relative_error(
                allreduce(inputs, op=op, codec=codec, algorithm=algorithm), inputs, op
            )
            assert error < error_bound(codec, comm.size, dtype), (algorithm, op, codec)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_min_max_and_prod_of_floats(comm, allreduce, dtype):
    inputs = np.random.default_rng(0).choice([-2, -1, -0.5, 0.5, 1, 2], (comm.size, 700))
    for algorithm in ALGORITHMS:
        for op in ("min", "max", "prod"):
            result = allreduce(inputs.astype(dtype), op=op, algorithm=algorithm)
            assert_same_bits(result, UFUNCS[op].reduce(inputs).astype(dtype))


def test_integers_wrap_in_their_own_type(comm, allreduce):
    rng = np.random.default_rng(0)
    for index, dtype in enumerate(INTEGERS):
        limits = np.iinfo(dtype)
        inputs = rng.integers(limits.min, limits.max, (comm.size, 700), dtype, endpoint=True)
        for turn, (op, ufunc) in enumerate(UFUNCS.items(), index):
            result = allreduce(inputs, op=op, algorithm=ALGORITHMS[turn % len(ALGORITHMS)])
            assert_same_bits(result, ufunc.reduce(inputs, dtype=dtype))


def test_bools_reduce_as_any_and_all(comm, allreduce):
    inputs = np.random.default_rng(0).random((comm.size, 700)) < np.linspace(0, 1, 700)
    for op, ufunc in UFUNCS.items():
        assert_same_bits(allreduce(inputs, op=op), ufunc.reduce(inputs, dtype=bool))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(comm, allreduce, dtype):
    inputs = gaussians(comm.size, 2 * 5001, np.float64).view(np.complex128).astype(dtype)
    wide, close = inputs.astype(np.complex128), 20 * np.finfo(dtype).eps
    cases = [
        ({"op": "sum"}, wide.sum(axis=0), close),
        ({"op": "avg"}, wide.mean(axis=0), close),
        ({"op": "prod"}, wide.prod(axis=0), close),
        ({"codec": "int8"}, wide.sum(axis=0), error_bound("int8", comm.size)),
    ]
    for algorithm in ALGORITHMS:
        for options, exact, bound in cases:
            error = np.abs(allreduce(inputs, algorithm=algorithm, **options) - exact)
            assert np.square(error).sum() < bound**2 * np.square(np.abs(exact)).sum(), options


def test_a_list_has_a_codec_for_each_array(comm):
    arrays = [
        gaussians(comm.size, 5001, scale=1e6),
        whole_numbers(comm.size, 33),
        gaussians(comm.size, 0),
        whole_numbers(comm.size, 70, np.int64),
        gaussians(comm.size, TILE + 3, np.float64, scale=1e-6),
    ]
    codecs = ["int8", "exact", "int8", None, lpcoll.Codec("adaptive", bits=4.5)]
    by_rank = [[array[rank] for array in arrays] for rank in range(comm.size)]
    for algorithm in ALGORITHMS:
        expected = lpcoll.simulate(by_rank, codecs, algorithm)
        mine = [array.copy() for array in by_rank[comm.rank]]
        calls = comm.stats().calls
        assert comm.allreduce(mine, codec=codecs, algorithm=algorithm) is mine
        assert comm.stats().calls == calls + 1
        for result, simulated in zip(mine, expected, strict=True):
            assert_same_bits(result, simulated)
        assert relative_error(mine[0], arrays[0]) < error_bound("int8", comm.size)
        assert np.array_equal(mine[1], arrays[1].sum(axis=0))
        assert np.array_equal(mine[3], arrays[3].sum(axis=0))
        assert relative_error(mine[4], arrays[4]) < error_bound("adaptive:bits=4.5", comm.size)


def test_a_separate_out_gets_the_same_bits_and_spares_the_input(comm):
    inputs = gaussians(comm.size)
    for algorithm in ALGORITHMS:
        for codec in ("exact", "int8"):
            x = inputs[comm.rank].copy()
            out = np.full_like(x, np.nan)
            assert comm.allreduce(x, out=out, codec=codec, algorithm=algorithm) is out
            assert_same_bits(out, lpcoll.simulate(inputs, codec, algorithm))
            assert_same_bits(x, inputs[comm.rank])


def test_feedback_matches_the_simulator_across_changes_of_algorithm(comm):
    mine = lpcoll.ErrorFeedback()
    simulated = [lpcoll.ErrorFeedback() for _ in range(comm.size)]
    inputs = gaussians(comm.size)
    for algorithm in ALGORITHMS:
        options = {"codec": "int4:rounding=dither", "algorithm": algorithm, "op": "avg"}
        expected = lpcoll.simulate(inputs, call=comm.stats().calls, feedback=simulated, **options)
        result = comm.allreduce(inputs[comm.rank].copy(), feedback=mine, **options)
        assert_same_bits(result, expected)
        assert_same_bits(
            *mine.state_dict()["residuals"], *simulated[comm.rank].state_dict()["residuals"]
        )
