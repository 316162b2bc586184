"""Sums of a signal that all ranks share keep their size, and the estimate sees their error."""

import functools

import ml_dtypes
import numpy as np
import pytest
from harness import run_ranks
from oracle import error_bound

import lpcoll

COUNT = 16384
ALGORITHMS = ["direct", "hierarchical", "tree", "doubling", "ring"]
CODECS = ["adaptive:bits=4", "adaptive:bits=8", "adaptive:tol=0.1", "int4", "int8", "bf16"]
CODECS += ["e4m3", "e5m2:scale=none", "e4m3:scale=aps", "e2m1", "mxfp8", "mxfp4", "nvfp4"]
CODECS += ["e3m0:refine=1"]


@functools.cache
def normal(seed):
    return np.random.default_rng(seed).standard_normal(COUNT, np.float32)


def signals(size):
    yield "1.06", [np.full(COUNT, 1.06, np.float32)] * size
    yield "1.9", [np.full(COUNT, 1.9, np.float32)] * size
    yield "the same", [normal(0)] * size
    yield "with noise", [normal(0) + normal(1 + rank) for rank in range(size)]


def slope(result, exact):
    return result.astype(float) @ exact / (exact @ exact)


def error(result, exact):
    return np.linalg.norm(result.astype(float) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("size", "op"), [(4, "avg"), (7, "sum"), (64, "avg")])
@pytest.mark.parametrize("codec", CODECS)
def test_the_slope_is_within_2_percent(codec, size, op):
    for name, inputs in signals(size):
        exact = np.sum(inputs, 0, float) / (size if op == "avg" else 1)
        for algorithm in ALGORITHMS:
            result = lpcoll.simulate(inputs, codec, algorithm, hosts=size // 2, op=op)
            assert slope(result, exact) == pytest.approx(1, abs=0.02), (name, algorithm)


def awkward_signals(size):
    yield "an offset", [1 + normal(1 + rank) / 10 for rank in range(size)]
    levels = np.where(np.arange(COUNT) % 15, 0.7 * np.sign(normal(0)), 1).astype(np.float32)
    yield "two levels", [levels] * size


@pytest.mark.parametrize("codec", ["int4", "int5", "int6", "int4:block=16", "nvfp4", "mxfp4"])
def test_values_that_all_round_one_way(codec):
    for size, algorithm in [(64, "direct"), (16, "hierarchical"), (8, "doubling"), (3, "ring")]:
        for name, inputs in awkward_signals(size):
            exact = np.sum(inputs, 0, float)
            result, stats = lpcoll.simulate(inputs, codec, algorithm, hosts=size // 2, stats=True)
            assert slope(result, exact) == pytest.approx(1, abs=0.02), (name, algorithm)
            assert 0.4 < stats.relative_error / error(result, exact) < 2.5, (name, algorithm)


@pytest.mark.parametrize(("codec", "spacing"), [("int4", 64), ("int4:block=1024", 4096)])
def test_a_gain_makes_up_for_what_is_lost_beside_outliers(codec, spacing):
    x = np.where(np.arange(COUNT) % spacing, normal(0), 25 if spacing == 64 else 12)
    result, stats = lpcoll.simulate([x, 0 * x], codec, "direct", stats=True)
    assert slope(result, x) == pytest.approx(1, abs=0.005)
    assert error(result, x) < 1.1 * error(lpcoll.quantize(x, codec), x)
    assert stats.relative_error == pytest.approx(error(result, x), rel=0.1)


@pytest.mark.parametrize("codec", ["mxfp4", "nvfp4"])
def test_three_roundings_of_4_bit_floats(codec):
    heavy = np.random.default_rng(0).standard_t(3, 4 * COUNT).astype(np.float32)
    assert slope(lpcoll.simulate([heavy] * 3, codec, "ring"), 3.0 * heavy) > 0.98
    inputs = [normal(rank) for rank in range(3)]
    exact = np.sum(inputs, 0, float)
    assert error(lpcoll.simulate(inputs, codec, "ring"), exact) < error_bound(codec, 3)


@pytest.mark.parametrize("codec", ["e2m5", "e2m6", "e3m2"])
def test_values_of_a_few_subnormal_steps(codec):
    """APS's headroom for 64 ranks leaves them there, and their errors are of both signs."""
    x = np.random.default_rng(0).uniform(0, 1, COUNT).astype(np.float32)
    result = lpcoll.simulate([x] * 64, f"{codec}:scale=aps", "direct")
    assert slope(result, 64.0 * x) == pytest.approx(1, abs=0.01)


def test_a_few_large_terms_do_not_hide_an_underflow():
    x = (
        (np.random.default_rng(0).standard_t(1.5, COUNT) * 1e-6)
        .astype(np.float32)
        .clip(-5e-4, 5e-4)
    )
    result = lpcoll.simulate([x] * 64, "e4m3:scale=none", "direct")
    assert slope(result, 64.0 * x) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("size", [4, 5, 64])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_underflow_is_not_made_up_for_by_a_far_larger_error(algorithm, size, op):
    for exponent in range(-30, -5):
        x = np.ldexp(normal(0), exponent)
        result = lpcoll.simulate([x] * size, "e4m3:scale=none", algorithm, hosts=size // 2, op=op)
        assert error(result, x * (size if op == "sum" else 1.0)) < 4, exponent
        assert exponent > -23 or not result.any()


@pytest.mark.parametrize("codec", ["adaptive:bits=3", "adaptive:bits=4", "e3m0", "e4m3", "mxfp4"])
@pytest.mark.parametrize("algorithm", ["direct", "hierarchical"])
def test_a_reduce_scatter_has_no_bias_and_knows_its_error(codec, algorithm):
    for name, inputs in signals(16):
        exact = np.sum(inputs, 0, float)
        result, stats = lpcoll.simulate(
            inputs, codec, algorithm, hosts=8, collective="reduce_scatter", stats=True
        )
        assert slope(result, exact) == pytest.approx(1, abs=0.02), name
        assert 0.5 < stats.relative_error / error(result, exact) < 2, name


def test_the_int8_mean_of_equal_values_on_a_long_ring():
    for value in (1, 1.06):
        result = lpcoll.simulate(
            [np.full(COUNT, value, np.float32)] * 500, "int8", "ring", op="avg"
        )
        assert result.mean() == pytest.approx(value, abs=0.005)


@pytest.mark.parametrize("codec", ["adaptive:bits=4", "int4", "int8", "bf16"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_estimate_is_within_a_factor_of_2_on_256_ranks(codec, algorithm):
    nearly = [normal(0) + normal(1 + rank % 64) / 100 for rank in range(256)]
    for inputs in ([normal(0)] * 256, nearly):
        result, stats = lpcoll.simulate(inputs, codec, algorithm, hosts=32, stats=True)
        assert 0.5 < stats.relative_error / error(result, np.sum(inputs, 0, float)) < 2


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_estimate_sees_multiples_of_one_array(dtype):
    # With powers of two between them, every rank makes the same errors, at its own scale.
    inputs = [(np.tile(normal(0), 5) * 2 ** (rank % 2)).astype(dtype) for rank in range(16)]
    for codec in ("int4", "adaptive:bits=6"):
        result, stats = lpcoll.simulate(inputs, codec, "direct", op="avg", stats=True)
        assert 0.7 < stats.relative_error / error(result, np.mean(inputs, 0, float)) < 1.4


def test_random_rounding_keeps_what_a_format_holds_exactly():
    small = np.random.default_rng(0).integers(-3, 4, (64, COUNT)).astype(np.float32)
    assert np.array_equal(lpcoll.simulate(list(small), "bf16", "ring"), small.sum(0))
    small[0, ::64] = 127  # makes each block's step 1
    first = [small[0]] + [np.zeros(COUNT, np.float32)] * 63
    assert np.array_equal(lpcoll.simulate(first, "int8", "ring"), small[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("codec", ["int3", "int4", "int8", "int4:refine=1"])
def test_random_rounding_keeps_sums_of_ones_and_masks(codec, dtype):
    mask = (normal(0)[:1000] > 0).astype(dtype)
    for x in (np.ones(1000, dtype), mask, (3 - 6 * mask).astype(dtype)):
        assert np.array_equal(lpcoll.simulate([x] * 32, codec, "ring"), 32 * x)
        assert np.array_equal(lpcoll.simulate([x] + [0 * x] * 31, codec, "ring"), x)


def test_only_the_last_pass_of_a_refinement_rounds_at_random():
    inputs = [normal(rank) for rank in range(32)]
    chosen, named = (
        error(lpcoll.simulate(inputs, f"int4:refine=1{option}", "ring"), np.sum(inputs, 0, float))
        for option in ("", ":rounding=stochastic")
    )
    assert chosen < 0.7 * named


def test_a_float_format_rounds_to_nearest_where_that_has_no_bias():
    x, zeros = normal(0), np.zeros(COUNT, np.float32)
    nearest = lpcoll.quantize(x, "e4m3")
    assert np.array_equal(lpcoll.simulate([x, zeros], "e4m3", "direct"), nearest)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("codec", CODECS)
def test_equal_calls_give_equal_bits_unless_random_rounding_is_named(codec, algorithm):
    inputs = [normal(0)] * 20
    first, later = (lpcoll.simulate(inputs, codec, algorithm, 10, call) for call in (0, 7))
    assert first.tobytes() == later.tobytes()


@pytest.mark.parametrize(
    ("codec", "lasting"),
    [
        ("adaptive:bits=4", 0),
        ("adaptive:bits=4:rounding=dither", 3),
        ("int4", 3),
        ("int8", 3),
        ("bf16", 3),
        ("e4m3", 3),
        ("nvfp4", 3),
    ],
)
def test_no_position_leans_the_same_way_in_every_step(codec, lasting):
    generator, errors = np.random.default_rng(0), []
    for step in range(100):
        inputs = generator.standard_normal((20, 2048), np.float32) + lasting * normal(0)[:2048]
        result = lpcoll.simulate(list(inputs), codec, "ring", call=step)
        errors.append(result - inputs.sum(0, float))
    # Independent errors would give 0.1.
    assert np.mean(errors, 0).std() / np.std(errors) < 0.12


@pytest.mark.parametrize("codec", ["int4", "e5m2", "mxfp4", "nvfp4"])
def test_error_feedback_takes_the_place_of_a_remedy(codec):
    x = np.where(np.arange(COUNT) % 16, np.float32(1.06), np.float32(1.9))
    feedback = [lpcoll.ErrorFeedback() for _ in range(2)]
    sums = [lpcoll.simulate([x, 0 * x], codec, "direct", feedback=feedback) for _ in range(50)]
    assert np.array_equal(sums[0], lpcoll.quantize(x, codec))
    assert slope(np.mean(sums, 0), x) == pytest.approx(1, abs=0.005)


def sum_with_feedback_on_one_rank(store, rank, size):
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        return [
            comm.allreduce(
                np.full(COUNT, 1.06 + rank, np.float32),
                codec="mxfp4",
                algorithm=algorithm,
                feedback=lpcoll.ErrorFeedback() if rank == 1 else None,
            ).tobytes()
            for algorithm in ALGORITHMS
        ]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks_get_the_same_bits_if_only_one_has_feedback(size):
    first, *others = run_ranks(sum_with_feedback_on_one_rank, size)
    assert others == [first] * (size - 1)


@pytest.mark.parametrize("size", [5, 6, 7, 8])
def test_a_ring_of_mxfp4_keeps_constants(size):
    for value in np.linspace(1, 2, 17, dtype=np.float32):
        result = lpcoll.simulate([np.full(COUNT, value)] * size, "mxfp4", "ring")
        assert result.mean() == pytest.approx(size * value, rel=0.012), value


def test_two_bits_on_a_long_ring_do_not_diverge():
    inputs = [normal(0)] * 256
    assert error(lpcoll.simulate(inputs, "adaptive:bits=2", "ring"), 256.0 * normal(0)) < 1.1


@pytest.mark.parametrize("bits", [3, 4, 7.5])
def test_adaptive_has_a_gain_of_1(bits):
    weights = (normal(0) / 50).astype(ml_dtypes.bfloat16).astype(np.float32)
    for x in (normal(0), weights, np.full(COUNT, 1.3, np.float32)):
        found = slope(lpcoll.quantize(x, f"adaptive:bits={bits}"), x.astype(float))
        assert found == pytest.approx(1, abs=0.1 / 2**bits)


@pytest.mark.parametrize(("size", "algorithm"), [(8, "ring"), (16, "tree"), (16, "direct")])
def test_8_bits_need_no_gain(size, algorithm):
    for value in np.linspace(1, 2, 50, dtype=np.float32):
        result = lpcoll.simulate([np.full(1024, value)] * size, "adaptive:bits=8", algorithm)
        assert result.mean() == pytest.approx(size * value, rel=0.02), value


CASES = [("adaptive:bits=4", "ring"), ("int4", "direct"), ("e4m3", "doubling"), ("int8", "tree")]


def long_signal():
    return np.tile(normal(0), 60) * np.linspace(1, 2, 60 * COUNT, dtype=np.float32)


def reduce_the_signal(store, rank, size):
    x, outcomes = long_signal(), []
    with lpcoll.Communicator.from_store(store, rank, size, threads=1 + rank % 2) as comm:
        for codec, algorithm in CASES:
            result = comm.allreduce(x.copy(), codec=codec, algorithm=algorithm)
            outcomes.append((result[::97].tobytes(), comm.stats().relative_error))
        at_root = comm.reduce(np.full(COUNT, 1.06, np.float32), 0, codec="mxfp4")
    return outcomes, at_root.mean()


def test_real_ranks_round_and_estimate_as_simulated():
    by_rank = run_ranks(reduce_the_signal, 5)
    assert by_rank[0][1] == pytest.approx(5 * 1.06, rel=0.02)
    assert all(outcomes == by_rank[0][0] for outcomes, _ in by_rank)
    for case, (bits, estimate) in zip(CASES, by_rank[0][0], strict=True):
        result, stats = lpcoll.simulate([long_signal()] * 5, *case, stats=True)
        assert bits == result[::97].tobytes()
        assert estimate == pytest.approx(stats.relative_error)
        assert 0.6 < estimate / error(result, 5.0 * long_signal()) < 1.5
