"""`adaptive:atol` keeps its bound on every element through whole all-reduces."""

import math

import ml_dtypes
import numpy as np
import pytest
from hard_inputs import alike_on_all_ranks, cancelling, heavy_tails, mixed_across_ranks, sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ALGORITHMS, BFLOAT16, assert_within_atol, gaussians

import lpcoll

LARGEST_VALUES = {
    np.float16: [1e-4, 1, 3000],
    BFLOAT16: [1e-30, 1, 1e37],
    np.float32: [1e-36, 1, 1e37],
    np.float64: [1e-300, 1, 1e300],
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from([heavy_tails, cancelling, mixed_across_ranks, alike_on_all_ranks, sparse]),
    hosts=st.lists(st.integers(0, 3), min_size=1, max_size=9),
    count=st.sampled_from([1, 63, 3000]),
    number=st.sampled_from([(t, x) for t, values in LARGEST_VALUES.items() for x in values]),
    share=st.sampled_from([3, 0.1, 1e-3, 1e-6, 1e-13]),
    op=st.sampled_from(["sum", "avg"]),
    rounding=st.sampled_from(["nearest", "stochastic", "dither"]),
    seed=st.integers(0, 1000),
)
def test_the_bound_holds(algorithm, kind, hosts, count, number, share, op, rounding, seed):
    dtype, largest = number
    values = kind(np.random.default_rng(seed), (len(hosts), count))
    inputs = (values / (np.abs(values).max() or 1) * largest).astype(dtype)
    codec = lpcoll.Codec("adaptive", atol=share * largest, rounding=rounding)
    result = lpcoll.simulate(inputs, codec, algorithm, hosts, op=op)
    assert_within_atol(result, inputs, share * largest, op)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize(("size", "ranks_per_host"), [(2, 1), (3, 1), (4, 2), (8, 1), (21, 2)])
def test_errors_that_line_up_come_close_to_the_bound(algorithm, op, size, ranks_per_host):
    inputs = np.tile(np.linspace(0, 40, 20_000), (size, 1))
    hosts = [rank // ranks_per_host for rank in range(size)]
    result = lpcoll.simulate(inputs, "adaptive:atol=0.1", algorithm, hosts, op=op)
    assert 0.04 < np.abs(result - inputs[0] * (size if op == "sum" else 1)).max() <= 0.1


@pytest.mark.parametrize("size", [2, 16])
def test_each_doubling_of_the_ranks_costs_about_a_bit(size):
    inputs = gaussians(size, 16384)
    _, stats = lpcoll.simulate(inputs, "adaptive:atol=1e-3", "direct", stats=True)
    alone = 8 * len(lpcoll.encode(inputs[0], "adaptive:atol=1e-3")) / inputs[0].size
    assert stats.bits_per_value < alone + 1.3 + 0.75 * math.log2(size)


def test_the_allowed_error_does_not_overflow_float16():
    inputs = np.tile(np.linspace(16000, 16376, 1000), (4, 1)).astype(np.float16)
    assert inputs.sum(0, dtype=float).max() == ml_dtypes.finfo(np.float16).max
    for atol in (300, 1000, 3000):
        assert_within_atol(lpcoll.simulate(inputs, f"adaptive:atol={atol}", "direct"), inputs, atol)
    assert np.isposinf(lpcoll.simulate(2 * inputs, "adaptive:atol=1000", "direct")).all()
