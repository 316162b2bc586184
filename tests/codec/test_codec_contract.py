"""What every lossy codec promises, and what `adaptive` adds."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lpcoll import encode, quantize

FORMATS = ["bf16", "fp16", "int2", "int4", "int8", "int16", "e4m3", "e5m2", "e2m0", "e8m3", "e7m19"]
FORMATS += ["mxfp8", "mxfp4", "nvfp4", "e5m2:scale=aps", "e3m0:scale=aps", "int4:refine=1"]
FORMATS += ["adaptive:bits=2", "adaptive:bits=4.5", "adaptive:bits=8", "adaptive:tol=0.01"]
RANDOM = [f"{name}:rounding={mode}" for name in FORMATS for mode in ("stochastic", "dither")]
every_codec = pytest.mark.parametrize("codec", FORMATS + RANDOM)
seeded = settings(derandomize=True, deadline=None, database=None)


def gaussian(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count).astype(np.float32)


def gradient_like(count, seed=0):
    """Return heavy-tailed values in rows of 256, whose magnitudes differ."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(rng.lognormal(0, 1, -(-count // 256)), 256)[:count]
    return (rng.standard_t(4, count) * rows).astype(np.float32)


def error(result, x):
    x = x.astype(np.float64)
    peak = np.abs(x).max()
    return np.linalg.norm((result - x) / peak) / np.linalg.norm(x / peak) if peak else result.any()


@every_codec
def test_zero_and_non_finite_blocks_keep_to_themselves(codec):
    x = gaussian(20001)
    x[640:704] = 0
    clean_error = error(quantize(x, codec), x)
    positions = [5, 1000, 17000, 20000]
    x[positions] = np.inf, np.nan, -np.inf, np.nan
    result = quantize(x, codec)
    others = ~np.isin(np.arange(x.size) // 64, np.array(positions) // 64)
    assert not np.isfinite(result[positions]).any()
    assert not result[640:704].any()
    assert error(result[others], x[others]) <= 1.1 * clean_error
    assert not quantize(np.zeros(100), codec).any()


@every_codec
def test_accuracy_does_not_depend_on_magnitude(codec):
    x = gradient_like(8192)
    at_one = error(quantize(x, codec), x)
    for factor in np.float32([2.0**-100, 2.0**100]):
        assert error(quantize(x * factor, codec), x * factor) == pytest.approx(at_one, rel=0.05)


@every_codec
def test_large_values_stay_finite(codec):
    x = gaussian(8192)
    shapes = np.concatenate([np.sign(x), x.clip(-1, 1), x / np.abs(x).max(), np.ones(99), x > 2])
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32):
        half = (shapes * float(ml_dtypes.finfo(dtype).max / 2)).astype(dtype)
        assert np.isfinite(quantize(half, codec).astype(np.float32)).all(), dtype
    if "refine" not in codec:
        whole = shapes.astype(np.float32) * np.finfo(np.float32).max
        assert np.isfinite(quantize(whole, codec)).all()


# APS is left out: a ring keeps one shift for all its hops, where quantize chooses a new one.
@pytest.mark.parametrize("codec", [codec for codec in FORMATS if "aps" not in codec])
def test_encoding_again_and_again_does_not_inflate(codec):
    x = result = quantize(gradient_like(4096), codec)
    jitter = np.random.default_rng(1).uniform(0.99, 1.01, 50).astype(np.float32)
    for factor in jitter:
        result = quantize(result * factor, codec) / factor
    assert np.linalg.norm(result) < 1.02 * np.linalg.norm(x)


@pytest.mark.parametrize("codec", RANDOM)
def test_random_rounding_is_unbiased_and_repeatable(codec):
    # The constant and the values near powers of two sit where a grid's step changes.
    x = np.concatenate([gradient_like(1024), np.full(256, 3.3), 4 - gaussian(768) ** 2 / 20])
    x = x.astype(np.float32)
    results = [quantize(x, f"{codec}:seed={seed}") for seed in range(200)]
    one = np.sqrt(np.mean([error(result, x) ** 2 for result in results]))
    assert error(np.mean(results, axis=0, dtype=np.float64), x) < one / 10
    assert np.array_equal(results[7], quantize(x, f"{codec}:seed=7"))


@pytest.mark.parametrize("name", ["int4", "e4m3", "adaptive:bits=6"])
def test_dither_is_nearly_as_accurate_as_nearest(name):
    x = gaussian(20000)
    assert error(quantize(x, f"{name}:rounding=dither"), x) < 1.1 * error(quantize(x, name), x)


@pytest.mark.parametrize("bits", [4, 8])
def test_adaptive_against_the_fixed_format(bits):
    for x, most in ((gaussian(50000), 1.05), (gradient_like(50000), 0.5)):
        fixed = error(quantize(x, f"int{bits}"), x)
        assert error(quantize(x, f"adaptive:bits={bits}"), x) < most * fixed


def test_small_blocks_keep_half_the_bits():
    x = gaussian(16384) * np.float32(1e10)
    x[-1024:] *= np.float32(1e-30)
    small_error = error(quantize(x, "adaptive:bits=8")[-1024:], x[-1024:])
    assert small_error < error(quantize(x[-1024:], "int4"), x[-1024:])


@seeded
@given(st.floats(2, 12), st.integers(256, 40000), st.integers(0, 99))
def test_adaptive_fills_its_budget_and_no_more(bits, count, seed):
    codec = f"adaptive:bits={bits}"
    count -= count % 16384 if count % 16384 < 256 else 0
    x, tiles = gradient_like(count, seed), -(-count // 16384)
    size = len(encode(x, codec)) - len(encode(x[:0], codec)) - 4 * tiles
    assert bits * count / 8 - 5 * tiles < size <= bits * count / 8


@st.composite
def hard_arrays(draw):
    """Draw heavy tails under magnitudes that span up to the type's range, and add any values."""
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    info, rng = np.finfo(dtype), np.random.default_rng(draw(st.integers(0, 999)))
    count, run = draw(st.integers(1, 20000)), draw(st.sampled_from([1, 32, 1000]))
    top = draw(st.integers(info.minexp - info.nmant, info.maxexp - 1))
    exponents = top - rng.integers(0, draw(st.sampled_from([1, 8, 60, 2000])), count)
    values = rng.standard_t(draw(st.sampled_from([1, 3, 30])), count)
    values *= rng.random(count) < draw(st.sampled_from([0.02, 1]))
    x = np.ldexp(values / (1 + np.abs(values).max()), exponents[np.arange(count) // run]).astype(
        dtype
    )
    finite = {"allow_nan": False, "allow_infinity": False}
    return np.concatenate([x, draw(arrays(dtype, st.sampled_from([0, 0, 40]), elements=finite))])


@settings(seeded, max_examples=200)
@given(hard_arrays(), st.floats(-16, -0.01), st.sampled_from(["nearest", "stochastic", "dither"]))
def test_tol_is_never_exceeded(x, exponent, rounding):
    tol = 10**exponent
    assert error(quantize(x, f"adaptive:tol={tol}:rounding={rounding}"), x) <= tol


@pytest.mark.parametrize("magnitude", [1e-290, 1, 1e300])
@pytest.mark.parametrize("tol", [0.1, 1e-3, 1e-10])
def test_tol_spends_few_more_bits_than_it_must(tol, magnitude):
    x = np.random.default_rng(2).standard_normal(32768) * magnitude
    bits = 8 * len(encode(x, f"adaptive:tol={tol}")) / x.size
    assert bits < 1.5 - np.log2(tol)  # no code for Gaussian data gets below -log2(tol)
