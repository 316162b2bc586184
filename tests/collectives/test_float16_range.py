"""float16 sums at the top of their range."""

import numpy as np
import pytest

import lpcoll

COARSE = ["int2", "e2m0", "e3m0:scale=aps", "adaptive:bits=2:rounding=dither"]


@pytest.mark.parametrize("algorithm", ["direct", "ring", "doubling"])
@pytest.mark.parametrize("codec", COARSE)
def test_coarse_rounding_does_not_overflow_a_sum_of_half_the_maximum(codec, algorithm):
    shares = np.random.default_rng(0).dirichlet([0.5] * 8, size=20_000).T
    inputs = (32_700 * shares).astype(np.float16)
    inputs[3, 0] = np.inf
    result = lpcoll.simulate(list(inputs), codec, algorithm)
    assert not np.isfinite(result[0])
    assert np.isfinite(result[64:]).all()


@pytest.mark.parametrize("codec", ["exact", "bf16", "int8", "adaptive:bits=8"])
def test_a_real_overflow_shows_under_finer_codecs(codec):
    inputs = [np.full(1000, 40_000, np.float16)] * 2
    assert np.isinf(lpcoll.simulate(inputs, codec)).all()


def test_a_large_overflow_shows_under_coarse_codecs_too():
    inputs = [np.full(1000, 60_000, np.float16)] * 4
    assert np.isinf(lpcoll.simulate(inputs, "int4")).all()
