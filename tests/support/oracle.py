"""Inputs that differ by rank, and what their all-reduce should be, worked out by NumPy alone."""

import functools

import ml_dtypes
import numpy as np

ALGORITHMS = ("ring", "tree", "direct", "doubling", "hierarchical")

# One of each family and option, with a bound on the relative error of rounding Gaussians once.
CODECS = {
    "exact": 1e-7,
    "bf16": 2e-3,
    "fp16": 3e-4,
    "int8": 7e-3,
    "int5:block=16": 0.05,
    "int4:rounding=stochastic:seed=7": 0.17,
    "int4:rounding=dither": 0.14,
    "int4:refine=1": 0.01,
    "e4m3": 0.03,
    "e5m2:scale=aps": 0.06,
    "e5m2:scale=none": 0.06,
    "mxfp8": 0.035,
    "mxfp4": 0.13,
    "nvfp4": 0.1,
    "adaptive:bits=4.5": 0.1,
    "adaptive:tol=1e-3": 1e-3,
}
# In chains of over three roundings these round at random, or a shared signal would shrink.
AT_RANDOM = {"mxfp4": 0.135, "nvfp4": 0.125}
SCALED_CODECS = tuple(codec for codec in CODECS if "scale=none" not in codec)

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = (np.dtype("float32"), np.dtype("float64"), np.dtype("float16"), BFLOAT16)

TILE = 16384
SEVERAL_TILES = 2 * TILE + 1000


@functools.lru_cache(maxsize=4)
def _gaussians(size, count, seed):
    return np.random.default_rng([seed, count]).standard_normal((size, count))


def gaussians(size, count=SEVERAL_TILES, dtype=np.float32, scale=1.0, seed=0):
    """Return a new array with a row for each rank."""
    return (_gaussians(size, count, seed) * scale).astype(dtype)


def whole_numbers(size, count, dtype=np.float32):
    """Like `gaussians`, but sums are exact in any order."""
    return np.random.default_rng(count).integers(-1000, 1000, (size, count), np.int16).astype(dtype)


def norm(x):
    """The 2-norm in float64, safe at any magnitude."""
    x = np.asarray(x, np.float64)
    largest = np.abs(x).max(initial=0)
    return float(largest * np.sqrt(np.square(x / largest).sum())) if largest else 0.0


def relative_error(result, inputs, op="sum"):
    exact = np.asarray(inputs, np.float64).sum(axis=0) / (len(inputs) if op == "avg" else 1)
    return norm(np.asarray(result, np.float64) - exact) / norm(exact)


def error_bound(codec, size, dtype=np.float32):
    """For Gaussians under any algorithm: no value is rounded more than `size` times."""
    one = AT_RANDOM.get(codec, CODECS[codec]) if size > 3 else CODECS[codec]
    return one * size**0.5 + float(ml_dtypes.finfo(dtype).eps) / 2


def assert_within_atol(result, inputs, atol, op="sum"):
    """Every element of a reduction is within `atol`, beyond the roundings that `exact` has too."""
    own = ml_dtypes.finfo(result.dtype)
    sums = np.finfo(np.float32) if own.bits == 16 else own
    size, divisor = len(inputs), len(inputs) if op == "avg" else 1
    values = inputs.astype(np.complex128)  # whose sums round too, hence the whole eps
    exact = values.sum(axis=0) / divisor
    floor = size * float(sums.eps) * np.abs(values).sum(axis=0) / divisor
    floor += float(own.eps) / 2 * np.abs(exact) + size * float(own.smallest_subnormal)
    assert np.all(np.abs(result.astype(np.complex128) - exact) <= atol + floor)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = actual.tobytes() == expected.tobytes()
    assert same, f"the bits differ; the values do at {np.flatnonzero(actual != expected)}"
