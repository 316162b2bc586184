"""The fixed formats, against ml_dtypes and against NumPy models of their definitions."""

import ml_dtypes
import numpy as np
import pytest

from lpcoll import encode, quantize

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def probes():
    """Return float32 values on, just above and just below every tie of the narrow formats."""
    ties = np.arange(0, 2**32, 2**12, dtype=np.uint64).astype(np.uint32)
    return np.concatenate([ties, ties[::5] + 1, ties[::5] - 1]).view(np.float32)


def spread(seed, rows=600, block=64):
    """Return blocks of heavy-tailed values, with magnitudes from 1e-30 to 1e30."""
    rng = np.random.default_rng(seed)
    values = rng.standard_t(2, (rows, block)) * 10 ** rng.uniform(-30, 30, (rows, 1))
    return values.astype(np.float32)


def cast(x, dtype):
    return x.astype(np.float32).astype(dtype).astype(np.float64)


def round_to(x, exponent_bits, mantissa_bits):
    """Round to an IEEE-like format in float64, with no upper limit."""
    binade = np.maximum(np.frexp(x)[1] - 1, 2 - 2 ** (exponent_bits - 1))
    step = np.ldexp(1.0, binade - mantissa_bits)
    return np.rint(x / step) * step


def largest_of(exponent_bits, mantissa_bits):
    return (2 - 2.0**-mantissa_bits) * 2.0 ** (2 ** (exponent_bits - 1) - 1)


def peaks(x):
    return np.abs(x.astype(np.float64)).max(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("e4m3", ml_dtypes.float8_e4m3fn),
        ("e5m2", ml_dtypes.float8_e5m2),
        ("e3m4", ml_dtypes.float8_e3m4),
        ("e5m10", np.float16),
        ("e8m7", ml_dtypes.bfloat16),
        ("e8m23", np.float32),
    ],
)
def test_a_plain_cast_matches_ml_dtypes(name, dtype):
    x = probes()
    result, expected = quantize(x, f"{name}:scale=none"), x.astype(dtype).astype(np.float32)
    expected[np.isnan(expected)] = np.nan
    assert np.array_equal(result.view(np.uint32), expected.view(np.uint32))


def test_bf16_is_a_cast_that_saturates():
    x = probes()
    largest = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
    expected = cast(np.where(np.isfinite(x), x.clip(-largest, largest), x), ml_dtypes.bfloat16)
    assert np.array_equal(quantize(x, "bf16"), expected, equal_nan=True)


@pytest.mark.parametrize("exponent_bits", range(2, 9))
def test_every_float_format_matches_its_definition(exponent_bits):
    x = spread(exponent_bits, rows=100)
    for mantissa_bits in set(range(24)) - ({3} if exponent_bits == 4 else set()):
        name, largest = (
            f"e{exponent_bits}m{mantissa_bits}",
            largest_of(exponent_bits, mantissa_bits),
        )
        plain = round_to(x.astype(np.float64), exponent_bits, mantissa_bits)
        plain = np.where(np.abs(plain) > largest, np.copysign(np.inf, plain), plain)
        assert np.array_equal(quantize(x, f"{name}:scale=none"), plain), name
        half_step = largest / (2 ** (mantissa_bits + 2) - 2)
        scale = 2 ** np.ceil(np.log2(peaks(x) / (largest + half_step))).clip(-127)
        scaled = round_to((x / scale).clip(-largest, largest), exponent_bits, mantissa_bits) * scale
        assert np.array_equal(quantize(x, name), scaled), name


@pytest.mark.parametrize("block", [16, 64, 1024])
def test_e4m3_is_e4m3fn_scaled_per_block(block):
    x = spread(1, rows=100, block=block)
    scale = 2 ** np.ceil(np.log2(peaks(x) / 464))  # up to here, values round to 448
    expected = cast(x / scale, ml_dtypes.float8_e4m3fn) * scale
    assert np.array_equal(quantize(x, f"e4m3:block={block}"), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "largest", "top_exponent"),
    [("mxfp8", ml_dtypes.float8_e4m3fn, 448, 8), ("mxfp4", ml_dtypes.float4_e2m1fn, 6, 2)],
)
def test_microscaling_follows_ocp(name, dtype, largest, top_exponent):
    x = spread(2, block=32)
    x[0] = np.linspace(-1e-39, 1e-40, 32)
    x[1] = np.linspace(-3.4e38, 1e38, 32)
    scale = 2 ** (np.floor(np.log2(peaks(x))) - top_exponent).clip(-127, 127)
    expected = cast((x / scale).clip(-largest, largest), dtype) * scale
    assert np.array_equal(quantize(x, name), expected.astype(np.float32))


@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
@pytest.mark.parametrize(("exponent_bits", "mantissa_bits"), [(5, 2), (4, 3), (3, 0)])
def test_aps_is_as_published(exponent_bits, mantissa_bits, magnitude):
    x = (np.random.default_rng(3).standard_t(2, 40000) * magnitude).astype(np.float32)
    exact = x.astype(np.float64)
    factor = 2 ** (2 ** (exponent_bits - 1) - 1 - np.ceil(np.log2(np.abs(exact).max())))
    expected = round_to(exact * factor, exponent_bits, mantissa_bits) / factor
    assert np.array_equal(quantize(x, f"e{exponent_bits}m{mantissa_bits}:scale=aps"), expected)


@pytest.mark.parametrize("width", range(2, 17))
def test_integers_are_within_half_a_step(width):
    x = spread(width)
    result = quantize(x, f"int{width}")
    step = peaks(x) / (2 ** (width - 1) - 1)
    assert np.all(np.abs(result.astype(np.float64) - x) <= 0.5 * step * 1.02)
    assert max(len(np.unique(block)) for block in result) < 2**width


@pytest.mark.parametrize(
    ("codec", "bits"),
    {
        "bf16": 16,
        "fp16": 16.125,
        "int8": 8.25,
        "int4": 4.25,
        "int3:block=128": 3.125,
        "int4:refine=1": 8.5,
        "e4m3": 8.125,
        "e7m13": 21.125,
        "e3m0:scale=aps": 4,
        "mxfp8": 8.25,
        "mxfp4": 4.25,
    }.items(),
)
def test_size(codec, bits):
    x = spread(4, rows=256)
    assert 8 * (len(encode(x, codec)) - len(encode(x[:128], codec))) == bits * x.size / 2


def test_each_refinement_pass_gains_its_bits_even_beyond_float32():
    x = np.random.default_rng(5).standard_normal(5000)
    errors = [np.linalg.norm(quantize(x, f"int8:refine={k}") - x) for k in range(5)]
    assert np.all(np.divide(errors[:-1], errors[1:]) > 200)
