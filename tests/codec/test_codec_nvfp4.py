"""`nvfp4`, against NVIDIA's recipe in NumPy and ml_dtypes."""

import struct
import zlib

import ml_dtypes
import numpy as np
import pytest
from oracle import TILE, assert_same_bits

from lpcoll import decode, encode, quantize, simulate

E2M1, E4M3, F32 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, np.float32
LARGEST = np.finfo(F32).max


def recipe(x):
    """Return the elements, the blocks' scales and the global scale. All arithmetic is float32."""
    blocks = np.pad(x.astype(F32), (0, -x.size % 16)).reshape(-1, 16)
    peaks = np.abs(blocks).max(1, keepdims=True)
    with np.errstate(divide="ignore", over="ignore"):
        factor = min(F32(6 * 448) / peaks.max(), LARGEST)
        scales = np.minimum(peaks / F32(6) * factor, F32(448)).astype(E4M3)
        global_scale = F32(1) / factor
        inverses = np.minimum(F32(1) / (scales.astype(F32) * global_scale), LARGEST)
        return (blocks * inverses).clip(-6, 6).astype(E2M1), scales, global_scale


def reference(x):
    elements, scales, global_scale = recipe(x)
    values = elements.astype(F32) * (scales.astype(F32) * global_scale)
    return values.ravel()[: x.size].astype(x.dtype)


def sample(count, octaves=24):
    """Return blocks of heavy tails. By default, their scales cover all of E4M3, and underflow."""
    rng = np.random.default_rng(count)
    exponents = rng.uniform(-octaves, 0, count)[np.arange(count) // 16]
    return (rng.standard_t(4, count) * 2**exponents).astype(F32)


@pytest.mark.parametrize("count", [1, 17, 1000, 3 * TILE + 7])
@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [
        *[(F32, magnitude) for magnitude in (1e-38, 1e-30, 1, 1e30)],
        *[(dtype, 100) for dtype in (np.float16, ml_dtypes.bfloat16, np.float64)],
    ],
)
def test_an_array_has_nvidias_values(dtype, magnitude, count):
    x = (sample(count) * magnitude).astype(dtype)
    x[32:48] = 0
    assert_same_bits(quantize(x, "nvfp4"), reference(x))
    assert_same_bits(decode(encode(x, "nvfp4")), reference(x))


def test_ties_go_to_even_codes():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    x = F32([6 * 448, *[0] * 15, *ties, *np.negative(ties), 6 * 17, *[0] * 15, 6 * 19])
    even = [0, 1, 1, 2, 2, 4, 4, 6]
    expected = [6 * 448, *[0] * 15, *even, *np.negative(even), 6 * 16, *[0] * 15, 6 * 20]
    assert quantize(x, "nvfp4").tolist() == expected


def test_a_tile_holds_nvidias_bytes():
    x = sample(1008, octaves=8)
    elements, scales, global_scale = recipe(x)
    codes = elements.view(np.uint8).ravel()
    tile = (codes[::2] | codes[1::2] << 4).tobytes() + scales.tobytes() + global_scale.tobytes()
    assert encode(x, "nvfp4")[32 + len("nvfp4") + 4 : -4] == tile


@pytest.mark.parametrize(("dtype", "bad"), [(F32, np.inf), (F32, np.nan), (np.float64, 1e50)])
def test_what_is_not_finite_in_float32_has_no_say_in_the_global_scale(dtype, bad):
    x = sample(2 * TILE).astype(dtype)
    x[20] = 0
    expected = reference(x)
    x[20], expected[16:32] = bad, np.nan
    assert_same_bits(quantize(x, "nvfp4"), expected)


def test_in_a_collective_each_tile_has_its_own_global_scale():
    x = sample(2 * TILE, octaves=3) * np.repeat(F32([1, 1e-9]), TILE)
    expected = np.concatenate([reference(tile) for tile in x.reshape(2, TILE)])
    assert_same_bits(simulate([x], "nvfp4", "direct"), expected)
    assert expected[TILE:].any()
    assert not quantize(x, "nvfp4")[TILE:].any()


def test_a_later_pass_scales_what_is_left_by_itself():
    x = sample(TILE)
    first = reference(x)
    assert_same_bits(quantize(x, "nvfp4:refine=1"), first + reference(x - first))


def test_random_rounding_keeps_the_mean_of_blocks_far_below_the_largest():
    x = np.append(F32(1e7), np.ones(TILE - 1, F32))
    assert quantize(x, "nvfp4:rounding=stochastic")[16:].mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("scale", [0, -1, 1e37, np.inf, np.nan])
def test_an_impossible_global_scale_is_refused(scale):
    payload = encode(sample(100), "nvfp4")[:-8] + struct.pack("<f", scale)
    with pytest.raises(ValueError, match="a tile is malformed"):
        decode(payload + struct.pack("<I", zlib.crc32(payload)))
