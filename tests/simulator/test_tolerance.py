"""`adaptive:tol` keeps its bound through whole all-reduces."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hard_inputs import (
    alike_on_all_ranks,
    cancelling,
    heavy_tails,
    mixed_across_ranks,
    mixed_within_blocks,
    sparse,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ALGORITHMS, TILE, gaussians, norm

import lpcoll

KINDS = [
    heavy_tails,
    cancelling,
    mixed_within_blocks,
    mixed_across_ranks,
    alike_on_all_ranks,
    sparse,
]
LARGEST_VALUES = {np.float32: [1e-36, 1e-30, 1, 1e30, 1e37], np.float64: [1e-300, 1e-60, 1, 1e300]}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(KINDS),
    hosts=st.lists(st.integers(0, 3), min_size=1, max_size=9),
    count=st.sampled_from([1, 63, 500, 3000, TILE + 65]),
    number=st.sampled_from([(t, x) for t, values in LARGEST_VALUES.items() for x in values]),
    tolerance=st.sampled_from([0.9, 0.3, 1e-2, 1e-4, 1e-6, 1e-10]),
    op=st.sampled_from(["sum", "avg"]),
    rounding=st.sampled_from(["nearest", "stochastic", "dither"]),
    seed=st.integers(0, 1000),
)
def test_the_bound_holds(algorithm, kind, hosts, count, number, tolerance, op, rounding, seed):
    size, (dtype, largest) = len(hosts), number
    values = kind(np.random.default_rng(seed), (size, count))
    inputs = (values / (np.abs(values).max() or 1) * largest).astype(dtype)
    codec = lpcoll.Codec("adaptive", tol=tolerance, rounding=rounding)
    result = lpcoll.simulate(inputs, codec, algorithm, hosts, op=op)

    divisor = size if op == "avg" else 1
    exact = inputs.astype(np.float64).sum(axis=0) / divisor
    limits = np.finfo(dtype)
    norms = sum(norm(x) for x in inputs) / divisor
    exacts_own = size * (float(limits.eps) * norms + float(limits.smallest_subnormal) * count**0.5)
    assert norm(result - exact) <= tolerance * norms + exacts_own


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_tight_bound_on_float64_still_saves_bytes(algorithm):
    inputs = gaussians(4, dtype=np.float64)
    result, stats = lpcoll.simulate(inputs, "adaptive:tol=1e-10", algorithm, 4, stats=True)
    assert norm(result - inputs.sum(axis=0)) <= 1e-10 * sum(norm(x) for x in inputs)
    assert stats.bits_per_value < 40


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize(
    ("dtype", "sum_roundoff", "output_roundoff"),
    [
        (np.float64, 2**-53, 0),
        (np.float32, 2**-24, 0),
        (np.float16, 2**-24, 2**-11),
        (ml_dtypes.bfloat16, 2**-24, 2**-8),
    ],
)
def test_the_types_own_rounding_is_the_floor(dtype, sum_roundoff, output_roundoff, op, algorithm):
    size, tolerance = 5, 1e-20
    inputs = np.random.default_rng(0).uniform(1, 2, (size, 300)).astype(dtype)
    result = lpcoll.simulate(inputs, f"adaptive:tol={tolerance}", algorithm, 2, op=op)

    divisor = size if op == "avg" else 1
    wide = inputs.astype(np.float64)
    exact = [sum(map(Fraction, column)) / divisor for column in wide.T]
    error = norm(
        np.array([float(Fraction(float(a)) - b) for a, b in zip(result, exact, strict=True)])
    )
    norms = sum(norm(x) for x in wide) / divisor
    floor = size * sum_roundoff * norms + output_roundoff * norm(result.astype(np.float64))
    assert tolerance * norms < floor / 20 < error <= floor


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_quantizing_has_no_floor(dtype):
    x = np.random.default_rng(0).standard_normal(3000).astype(dtype)
    wide = x.astype(np.float64)
    # The nearest 16-bit value is no further from a decoded one than the input is.
    factor = 2 if x.itemsize == 2 else 1
    for tolerance in np.geomspace(0.1, 1e-18, 35):
        rounded = lpcoll.quantize(x, lpcoll.Codec("adaptive", tol=tolerance))
        assert norm(rounded.astype(np.float64) - wide) <= factor * tolerance * norm(wide)


def test_a_looser_bound_spends_fewer_bits():
    bits = [
        lpcoll.simulate(gaussians(4), f"adaptive:tol={tol}", stats=True)[1].bits_per_value
        for tol in (1e-1, 1e-2, 1e-3, 1e-4)
    ]
    assert np.diff(bits) == pytest.approx(np.log2(10), abs=0.5)
