"""quantize, encode and decode, and the stored format."""

import hashlib
import json
import struct
import zlib

import ml_dtypes
import numpy as np
import pytest
from _lpcoll import ffi, lib
from harness import ROOT

from lpcoll import Codec, decode, encode, quantize

# Each has its format version as its suffix. Add to these, but never write them again.
GOLDEN = ROOT / "tests/data/payloads"
DIGESTS = json.loads((GOLDEN / "sha256.json").read_text())
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.complex64, np.complex128]


def sample(dtype, count=20011):
    real, imaginary = np.random.default_rng(0).standard_normal((2, count))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


@pytest.mark.parametrize("name", DIGESTS)
def test_golden_payloads_decode_to_the_same_bits(name):
    values = decode((GOLDEN / name).read_bytes())
    assert hashlib.sha256(values.tobytes()).hexdigest() == DIGESTS[name]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("codec", ["int8", "e5m6:scale=aps", "adaptive:bits=9:rounding=dither"])
def test_decode_gives_what_quantize_does(codec, dtype):
    x = sample(dtype)
    result, quantized = decode(encode(x, Codec(codec))), quantize(x, codec)
    assert result.dtype == quantized.dtype == dtype
    assert result.tobytes() == quantized.tobytes() != x.tobytes()
    assert np.abs(result.astype(complex) - x.astype(complex)).max() < 0.05


@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint64, bool])
def test_exact_keeps_every_bit(dtype):
    x = np.frombuffer(np.random.default_rng(1).bytes(4096), dtype)
    assert decode(encode(x, "exact")).tobytes() == quantize(x, "exact").tobytes() == x.tobytes()


def test_any_layout_is_taken_in_c_order():
    x = sample(np.float32, 6000).reshape(60, 100).T[::-1]
    expected = quantize(x.copy().ravel(), "int4").reshape(x.shape)
    assert np.array_equal(quantize(x, "int4"), expected)
    assert np.array_equal(quantize(x.astype(">f4"), "int4"), expected)
    out = np.zeros((60, 100), np.float32).T
    assert decode(bytearray(encode(x, "int4")), out) is out
    assert np.array_equal(out, expected)


def test_empty_and_zero_dimensional_arrays():
    assert quantize(np.empty((0, 3)), "int8").shape == (0, 3)
    assert decode(encode(np.empty(0), "adaptive:bits=4")).shape == (0,)
    assert quantize(np.array(1.5), "e4m3") == 1.5


def test_a_tensor_gives_a_tensor():
    torch = pytest.importorskip("torch")
    x = torch.linspace(-1, 1, 600).reshape(20, 30).bfloat16()
    result = quantize(x, "int4")
    assert (result.dtype, result.shape) == (x.dtype, x.shape)
    assert torch.equal(decode(encode(x, "int4"), torch.empty_like(x)), result)


def test_bad_arguments():
    payload = encode(sample(np.float32, 8), "int8")
    with pytest.raises(ValueError, match="needs a float or complex array, not int32"):
        quantize(np.ones(3, np.int32), "int8")
    with pytest.raises(TypeError, match="a codec is a string"):
        encode(np.ones(3), None)
    with pytest.raises(TypeError, match="a payload is contiguous bytes"):
        decode("text")
    with pytest.raises(ValueError, match="holds 8 elements of float32, but the output has 9 of"):
        decode(payload, np.empty(9, np.float32))
    with pytest.raises(ValueError, match="but the output has 8 of float64"):
        decode(payload, np.empty(8))
    with pytest.raises(ValueError, match="read-only"):
        decode(payload, np.frombuffer(bytes(32), np.float32))


def test_damage_is_refused_and_leaves_out_alone():
    payload, out = encode(sample(np.float32, 100), "adaptive:bits=4"), np.zeros(100, np.float32)
    flipped = [bytearray(payload) for _ in range(8 * len(payload))]
    for bit, damaged in enumerate(flipped):
        damaged[bit // 8] ^= 1 << bit % 8
    for damaged in [*flipped, *(payload[:end] for end in range(len(payload))), payload + b"\0"]:
        with pytest.raises(ValueError, match=r"truncated|corrupt|not a payload"):
            decode(damaged, out)
    assert not out.any()


def test_a_later_version_is_named():
    payload = bytearray(encode(np.ones(3), "exact"))
    payload[4] = 6
    with pytest.raises(ValueError, match=r"format version 6.*newer lpcoll"):
        decode(payload)


WIDE_CODECS = ["fp16", "int16", "e8m23", "bf16:refine=3", "int16:block=16:refine=2"]
WIDE_CODECS += ["adaptive:bits=12:refine=2", "adaptive:tol=1e-05", "adaptive:tol=1e-20"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("codec", WIDE_CODECS)
def test_no_payload_exceeds_exacts_by_more_than_headers(codec, dtype):
    for count in (1, 100, 20011):
        x = sample(dtype, count)
        x[1::9001] = np.nan
        tiles = -(-count * (2 if x.dtype.kind == "c" else 1) // 16384)
        bound = ffi.new("size_t *")
        assert lib.lpcoll_encode_bound(count, encode(x, "exact")[6], codec.encode(), bound) == 0
        payload = encode(x, codec)
        assert len(payload) <= bound[0] <= 36 + len(codec) + x.nbytes + 68 * tiles
        assert decode(payload).tobytes() == quantize(x, codec).tobytes()


def framed(version, dtype, codec, count, body):
    name = codec.encode()
    head = struct.pack("<4sHBBQQiI", b"LPCQ", version, dtype, len(name), count, len(body), 0, 0)
    return head + name + body + struct.pack("<I", zlib.crc32(head + name + body))


def test_only_a_tile_that_would_grow_is_plain():
    codec, x = "adaptive:tol=1e-05", np.append(np.zeros(16384), sample(float, 500)).astype("f2")
    zeros = encode(x[:16384], codec)
    coded = zeros[32 + len(codec) : -4]
    plain = struct.pack("<I", 1 << 24 | 1000) + quantize(x, codec)[16384:].tobytes()
    assert encode(x, codec) == framed(3, zeros[6], codec, x.size, coded + plain)


@pytest.mark.parametrize(
    ("codec", "dtype", "version"),
    [("int8", "f2", 1), ("int16", "f4", 1), ("int16", "f2", 2), ("adaptive:bits=4", "f4", 3)],
)
def test_a_payload_has_the_lowest_version_that_holds_it(codec, dtype, version):
    assert encode(sample(dtype), codec)[4] == version


@pytest.mark.parametrize(
    ("version", "tag", "size"), [(1, 1, 12), (2, 2, 12), (2, 1, 8), (2, 1, 16)]
)
def test_an_impossible_plain_tile_is_refused(version, tag, size):
    def payload(version, tag, size):
        return framed(version, 0, "int8", 3, struct.pack("<I", tag << 24 | size) + bytes(size))

    assert decode(payload(2, 1, 12)).tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="corrupt"):
        decode(payload(version, tag, size))


# A second decoder for the adaptive codec, which follows docs/payload-format.md and nothing else.


def read_stream(data, count, width):
    """Return the fields at the start of `data`, and the bytes after them."""
    size = -(-count * width // 8)
    number = int.from_bytes(data[:size], "little")
    assert number >> count * width == 0
    return [number >> i * width & 2**width - 1 for i in range(count)], data[size:]


def from_bits(bits):
    return np.uint32(bits).view(np.float32)


def dither(seed, count):
    key = 0
    for value in (seed, 0, 0):
        z = ((key ^ value) + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        key = ((z ^ z >> 31) + 2 * key) % 2**64
    z = (np.arange(count, dtype=np.uint32) + np.uint32(key % 2**32)) * np.uint32(0x9E3779B1)
    z = (z ^ z >> 16 ^ np.uint32(key >> 32)) * np.uint32(0x85EBCA6B)
    z = (z ^ z >> 13) * np.uint32(0xC2B2AE35)
    return ((z >> 8) / 2**24 - 0.5).astype(np.float32)


def rotate_back(y):
    for stride in (1, 2, 4, 8, 16):
        p, q = y.reshape(-1, 2, stride).transpose(1, 0, 2)
        y = np.stack([p + q, p - q], axis=1).ravel()
    return y * np.float32([(-1) ** (0x121D47B7 >> 31 - j & 1) / 32**0.5 for j in range(32)])


def decode_adaptive_pass(data, count, seed):
    """`seed` is None for rounding to nearest, and otherwise that of the dither."""
    limit, scales, widths = struct.unpack_from("<HHI", data)
    top, level, least_width = scales % 2**12, widths % 2**21, widths >> 28
    limit, dense = limit % 2**15, limit >> 15
    gain = np.float32(1 + (-1) ** (widths >> 27 & 1) * (widths >> 21 & 63) ** 2 / 2**14)
    symbols, data = read_stream(data[8:], -(-count // 32), scales >> 12)
    blocks = np.zeros((len(symbols), 32), np.float32)
    offsets = blocks.copy() if seed is None else dither(seed, blocks.size).reshape(-1, 32)
    for b, symbol in enumerate(symbols):
        if symbol < 2:
            blocks[b] = np.nan if symbol else 0
            continue
        rotated, depth = symbol % 2, symbol // 2 - 1
        width = min(max((level - 512 * depth - b) // 4096, least_width), 16)
        codes, data = read_stream(data, 32, width)
        middle = (2**width - 1) / 2 - (0.5 if not (rotated or dense) and width >= 4 else 0)
        reach = {1: 46, 2: 54, 3: 60, 4: 63}.get(width, 64) / 64
        factor = reach / (middle + 0.5) if seed is None else 1 / middle
        step = from_bits(top - depth << 20) * np.float32(factor) * gain
        y = (np.float32(codes) - np.float32(middle) + offsets[b]) * step
        blocks[b] = rotate_back(y) if rotated else y
    assert not data
    limit = from_bits(limit << 16 | 0xFFFF)
    return blocks.clip(-limit, limit).ravel()[:count]


@pytest.mark.parametrize("seed", [None, 77])
@pytest.mark.parametrize("bits", [2, 4.5, 12])
@pytest.mark.parametrize("values", ["dense", "with a zero", "alike"])
def test_the_specification_describes_the_payload(values, bits, seed):
    x = sample(np.float32, 3001) * np.geomspace(1e-3, 1, 3001, dtype=np.float32)
    if values == "alike":  # they round up, so that the gain is below 1
        x[:] = 1.01
    x[7] *= values != "with a zero"
    x[64:128], x[500] = 0, np.inf
    codec = Codec("adaptive", bits=bits, seed=seed, rounding="dither" if seed else None)
    payload = encode(x, codec)
    body = payload[32 + len(str(codec)) : -4]
    assert payload == framed(3, 0, str(codec), x.size, body)
    assert struct.unpack_from("<I", body) == (len(body) - 4,)
    assert decode_adaptive_pass(body[4:], x.size, seed).tobytes() == decode(payload).tobytes()
