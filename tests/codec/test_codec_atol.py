"""`adaptive:atol` keeps its bound on every element of an array, in few bits."""

import io
import math
import struct
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import BFLOAT16, FLOATS, TILE, assert_same_bits

from lpcoll import Codec, decode, encode, quantize

ROUNDINGS = ["nearest", "stochastic", "dither"]


def largest_error(result, x):
    """Return it exactly: float64 finds the candidates, since its rounding keeps their order."""
    result, x = result.astype(np.float64), x.astype(np.float64)
    errors = np.abs(result - x)
    assert np.isfinite(errors).all()
    worst = np.flatnonzero(errors == errors.max())[:50]
    return max(abs(Fraction(result[i]) - Fraction(x[i])) for i in worst)


def bits(x, atol):
    return 8 * len(encode(x, Codec("adaptive", atol=atol))) / x.size


@st.composite
def arrays_and_bounds(draw):
    """Draw values from anywhere in a type's range, and a bound from far above them to far below."""
    dtype = draw(st.sampled_from(FLOATS))
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(draw(st.integers(0, 999)))
    count, run = draw(st.sampled_from([1, 45, 3000, TILE + 33])), draw(st.sampled_from([1, 100]))
    top = draw(st.integers(info.minexp - info.nmant, info.maxexp) | st.just(info.maxexp))
    exponents = top - rng.integers(0, draw(st.sampled_from([1, 8, 60, 2000])), count)
    values = 1 - rng.random(count) * draw(st.sampled_from([2, 2**-8, 2**-20, 0]))
    values *= rng.choice([-1, 1]) * (1 - float(info.epsneg))
    x = np.ldexp(values, exponents[np.arange(count) // run]).astype(dtype)
    exponent = np.clip(top + 3 - draw(st.integers(0, info.nmant + 8)), -1074, 1023)
    return x, math.ldexp(draw(st.sampled_from([1, 1.01, 1.5, 1.999])), int(exponent))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(arrays_and_bounds(), st.sampled_from(ROUNDINGS))
def test_no_error_exceeds_the_bound(case, rounding):
    x, atol = case
    codec = Codec("adaptive", atol=atol, rounding=rounding)
    result = quantize(x, codec)
    assert largest_error(result, x) <= atol
    assert_same_bits(decode(encode(x, codec)), result)


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16])
def test_every_16_bit_value_rounds_back_within_the_bound(dtype):
    info = ml_dtypes.finfo(dtype)
    x = np.arange(np.array(info.max).view(np.uint16) + 1, dtype=np.uint16).view(dtype)
    for atol in np.geomspace(float(info.smallest_subnormal) / 3, 3 * float(info.max), 60):
        assert largest_error(quantize(x, Codec("adaptive", atol=atol)), x) <= atol


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_the_bound_is_on_a_complex_errors_magnitude(dtype):
    real, imaginary = np.random.default_rng(0).standard_normal((2, 5000))
    x = (real + 1j * imaginary).astype(dtype)
    assert 0.009 < np.abs(quantize(x, "adaptive:atol=0.01") - x).max() <= 0.01


@pytest.mark.parametrize(
    ("dtype", "magnitude", "share"),
    [
        *[(np.float64, magnitude, 1e-12) for magnitude in (1e-280, 1, 1e300)],
        *[(np.float32, magnitude, 1e-4) for magnitude in (1e-36, 1, 1e36)],
        (np.float32, 1, 0.1),
        (np.float16, 1, 0.01),
    ],
)
def test_it_spends_about_the_bits_of_range_over_bound(dtype, magnitude, share):
    x = (np.random.default_rng(1).uniform(0, 1, 2 * TILE) * magnitude).astype(dtype)
    assert bits(x, share * magnitude) < 1.03 * math.log2(1 / share)


def test_bits_follow_each_blocks_range_and_not_its_magnitude():
    noise = np.random.default_rng(2).uniform(-1, 1, 2 * TILE)
    assert bits(1e6 + noise, 1e-3) < bits(noise, 1e-3) + 0.1
    assert bits(np.full(2 * TILE, 273.15), 1e-9) < 0.05
    assert bits(noise, 1) < 0.05
    noise[::1000] = 100
    assert bits(noise, 1) < 0.4


@pytest.mark.parametrize("odd", [np.nan, -np.inf, 9.97e36])
def test_a_value_that_suits_no_grid_makes_only_its_block_exact(odd):
    x = np.random.default_rng(3).standard_normal(TILE).astype(np.float32)
    usual = bits(x, 1e-3)
    x[40] = odd
    result = quantize(x, "adaptive:atol=1e-3")
    assert_same_bits(result[32:64], x[32:64])
    assert largest_error(np.delete(result, 40), np.delete(x, 40)) <= 1e-3
    assert bits(x, 1e-3) < usual + 0.15


def test_a_bound_below_the_types_precision_costs_no_more_than_exact():
    x = np.random.default_rng(4).standard_normal(TILE)
    assert_same_bits(quantize(x, "adaptive:atol=1e-30"), x)
    assert bits(x, 1e-30) < 64.05


@pytest.mark.parametrize("rounding", ROUNDINGS[1:])
def test_random_rounding_is_unbiased_even_below_the_bound(rounding):
    x = np.append(np.full(TILE, 0.3), np.zeros(64))
    result = quantize(x, Codec("adaptive", atol=1, rounding=rounding))
    assert result[:TILE].mean() == pytest.approx(0.3, abs=0.02)
    assert not result[TILE:].any()


def decode_by_the_specification(tile, count):
    """Follow docs/payload-format.md, for a float64 tile under `nearest`."""
    source = io.BytesIO(tile)

    def stream(length, width):
        packed = int.from_bytes(source.read(-(-length * width // 8)), "little")
        return np.array([packed >> i * width & 2**width - 1 for i in range(length)], np.int64)

    def column(length):
        least, width = struct.unpack("<qB", source.read(9))
        return (least + stream(length, width)).tolist()

    kind, step = struct.unpack("<Bd", source.read(9))
    symbols = column(-(-count // 32))
    bases, blocks = iter(column(sum(symbol >= 2 for symbol in symbols))), []
    for symbol in symbols:
        if symbol < 2:
            blocks.append(np.frombuffer(source.read(256)) if symbol else np.zeros(32))
            continue
        width, codes = symbol - 2, np.zeros(32, np.int64)
        for done in range(0, width, 16):
            codes += stream(32, min(width - done, 16)) << done
        blocks.append((next(bases) + codes) * step)
    assert (kind, source.read()) == (1, b"")
    return np.concatenate(blocks)[:count]


def test_the_specification_describes_the_payload():
    codec = "adaptive:atol=0.5"
    x = np.random.default_rng(5).standard_normal(1800) * 2.0 ** (np.arange(1800) // 32 - 4)
    x[96:128] = -77
    tile = encode(x, codec)[32 + len(codec) + 4 : -4]
    assert_same_bits(decode_by_the_specification(tile, x.size), quantize(x, codec))
