"""The lossless codec, and differences from a base."""

import hashlib
import json
import struct
import tracemalloc
import zlib

import lossless_reader
import ml_dtypes
import numpy as np
import pytest
from _lpcoll import ffi, lib
from harness import ROOT

from lpcoll import decode, encode, quantize
from lpcoll._arrays import host
from lpcoll._arrays.dtypes import DTYPES
from lpcoll._codec import fingerprint
from lpcoll._errors import check

TILE = 16384
BF16 = ml_dtypes.bfloat16
GOLDEN = ROOT / "tests/data/payloads"
# Each difference, with the sample that holds its base. Add to these, but never write them again.
DIFFERENCES = json.loads((GOLDEN / "differences/index.json").read_text())
ALL_DTYPES = [
    np.dtype(getattr(ml_dtypes, name, name))
    for name in DTYPES
    if hasattr(ml_dtypes, name) or not name.startswith("float8")
]


def noise(dtype, count, seed=0):
    """Any bits at all."""
    data = np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).copy()


def typical(dtype, count, seed=0):
    real, imaginary = 9 * np.random.default_rng(seed).standard_normal((2, count))
    kind = np.dtype(dtype).kind
    if kind in "ub":
        real = np.abs(real) // 6
    return (real + 1j * imaginary if kind == "c" else real).astype(dtype)


def weights(count, seed=0):
    return 0.05 * np.random.default_rng(seed).standard_normal(count, np.float32)


def step(count, rate):
    """Return bf16 weights after and before their float32 originals move by about `rate`."""
    before = weights(count)
    return (before + weights(count, 1) * (rate / 0.05)).astype(BF16), before.astype(BF16)


def bits(x, **base):
    return 8 * len(encode(x, "lossless", **base)) / x.size


def run(function, payload, x):
    array = host.view(x)
    check(function(payload, len(payload), array.pointer(), x.size, array.dtype))


def check_payload(payload, x):
    run(lib.lp_payload_check, payload, x)


def arrays(dtype, count):
    """Yield values and their base, which between them take every form of the format."""
    x = typical(dtype, count)
    rows, changed = x.copy(), x.copy()
    rows.view(np.uint8)[x.nbytes // 9 : x.nbytes // 2] = 0
    changed[::37] = noise(dtype, len(changed[::37]))
    changed.view(np.uint8)[:: 23 * x.itemsize] ^= 1
    yield from [(x, None), (noise(dtype, count), None), (rows, None), (np.zeros_like(x), None)]
    yield from [(changed, x), (x, x.copy()), (x, noise(dtype, count))]


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_bit_comes_back(dtype):
    for count in (0, 1, 300, TILE + 77):
        for x, base in arrays(dtype, count):
            payload = encode(x, "lossless", base=base)
            result = decode(payload, base=base)
            assert result.dtype == dtype
            assert result.tobytes() == quantize(x, "lossless").tobytes() == x.tobytes()
            if base is not None:
                out = base.copy()
                assert decode(payload, out, base=out).tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_every_nan_and_both_zeros_are_kept_among_values_that_shrink(dtype):
    x = np.ones(64 * 2**16, dtype)
    x.view(np.uint16)[::64] = np.arange(2**16)
    for base in (None, np.ones_like(x)):
        payload = encode(x, "lossless", base=base)
        assert len(payload) < 0.9 * x.nbytes
        assert decode(payload, base=base).tobytes() == x.tobytes()


def test_the_specification_describes_the_payload():
    forms = set()
    for dtype in (BF16, np.complex64, np.float64, np.int32, np.uint16, bool):
        for x, base in arrays(dtype, TILE + 301):
            payload, earlier = encode(x, "lossless", base=base), base is not None and base.tobytes()
            assert lossless_reader.decode(payload, dtype, earlier or None, forms) == x.tobytes()
    assert forms == {
        *("bytes", "bit columns", "rice", "transform 0", "transform 1", "transform 2"),
        *("kind 0", "kind 1", "kind 2", "kind 3"),
    }


@pytest.mark.parametrize("name", DIFFERENCES)
def test_stored_differences_decode_to_the_same_bits(name):
    base = decode((GOLDEN / DIFFERENCES[name]["base"]).read_bytes())
    values = decode((GOLDEN / "differences" / name).read_bytes(), base=base)
    assert hashlib.sha256(values.tobytes()).hexdigest() == DIFFERENCES[name]["sha256"]


def test_sizes_of_whole_arrays():
    count = 4 * TILE
    gradients = np.load(ROOT / "tests/data/distilgpt2-gradients.npy")[0].astype(BF16)
    assert bits(gradients) <= 11.3
    assert bits(weights(count).astype(BF16)) < 10.9
    assert bits(weights(count)) < 26.9
    assert bits(weights(count).astype(BF16).astype(np.float32)) < 10.9
    assert bits(weights(count) > 0) < 1.02
    assert bits(typical(np.int64, count)) < 5.6  # the entropy is 5.2
    assert bits(np.maximum(weights(count), 0).astype(BF16)) < 7  # 1 for the zeros, and half of 10
    assert bits(np.full(count, np.pi)) < 0.03


@pytest.mark.parametrize("dtype", [np.uint8, BF16, np.float32, np.complex128])
def test_noise_grows_by_headers_alone(dtype):
    x = noise(dtype, 4 * TILE)
    for base in (None, noise(dtype, x.size, seed=1)):
        assert len(encode(x, "lossless", base=base)) <= 1.001 * len(encode(x, "exact"))


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.int32])
@pytest.mark.parametrize("width", [64, 576])
def test_rows_of_zeros_cost_next_to_nothing(dtype, width):
    x = np.zeros((2**20 // width, width), dtype)
    assert len(encode(x, "lossless")) <= 44 + 3 * 64
    x[::41] = typical(dtype, x[::41].size).reshape(-1, width)
    assert len(encode(x, "lossless")) - len(encode(x[::41], "lossless")) < 0.002 * x.nbytes


@pytest.mark.parametrize("rate", [1e-6, 1e-5, 1e-4])
def test_a_difference_is_near_its_entropy(rate):
    x, base = step(32 * TILE, rate)
    _, counts = np.unique(x.view(np.int16) - base.view(np.int16), return_counts=True)
    entropy = -(counts * np.log2(counts / x.size)).sum() / x.size
    assert bits(x, base=base) < 1.1 * entropy


def test_a_base_never_costs_more_than_its_fingerprint():
    x = weights(2 * TILE + 5).astype(BF16)
    half = np.where(np.arange(x.size) % 2, noise(BF16, x.size), x)
    for values in (x, half, np.zeros_like(x), np.ones_like(x)):
        for base in (-x, np.roll(x, 1), half, np.zeros_like(x), step(x.size, 0.03)[0]):
            assert len(encode(values, "lossless", base=base)) <= len(encode(values, "lossless")) + 8


def test_float32_weights_that_all_change_a_little_shrink():
    base = weights(TILE)
    assert bits(base + weights(TILE, 1) * np.float32(2e-5), base=base) < 15


def test_a_difference_is_applied_with_no_copy():
    x, base = step(64 * TILE, 1e-5)
    payload = encode(x, "lossless", base=base)
    tracemalloc.start()
    assert decode(payload, base, base=base) is base
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 20
    assert base.tobytes() == x.tobytes()


def test_a_payload_is_not_copied():
    x = noise(np.uint8, 5 << 20)
    tracemalloc.start()
    payload = encode(x, "lossless")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert type(payload) is bytes
    assert peak < 1.5 * x.nbytes
    assert np.array_equal(decode(payload), x)


def test_any_layout_is_taken_in_c_order():
    x, base = (values.astype(np.float32).reshape(60, 100) for values in step(6000, 1e-4))
    payload = encode(x.T, "lossless", base=base.T.astype(">f4"))
    assert payload == encode(x.T.copy(), "lossless", base=base.T.ravel())
    decode(payload, base.T, base=base.T)
    assert np.array_equal(base, x)


def test_tensors_are_updated_in_place():
    torch = pytest.importorskip("torch")
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        x = torch.linspace(-1, 1, 600).reshape(20, 30)
        x, base = x.to(dtype), (x + 0.002).to(dtype)
        assert decode(encode(x, "lossless", base=base), base, base=base) is base
        assert torch.equal(base.view(torch.uint8), x.view(torch.uint8))


def test_a_wrong_base_is_refused_before_anything_is_written():
    x, base = step(3 * TILE + 9, 1e-4)
    payload = encode(x, "lossless", base=base)
    last_bit = base.copy()
    last_bit.view(np.uint16)[-1] ^= 1
    for wrong in (x, last_bit, base[::-1], np.zeros_like(x)):
        out = wrong.copy()
        for call in (
            lambda out=out: decode(payload, out, base=out),
            lambda out=out: check_payload(payload, out),
        ):
            with pytest.raises(ValueError, match="from other values than this base's"):
                call()
        assert out.tobytes() == wrong.tobytes()
    out = base.copy()
    with pytest.raises(ValueError, match="is a difference; give the base"):
        decode(payload, out)
    assert out.tobytes() == base.tobytes()


def test_bad_arguments():
    x = weights(100)
    payload, both = encode(x, "lossless", base=x), np.append(x, x)
    for codec in ("int8", "exact"):
        with pytest.raises(ValueError, match=f"a base needs the codec 'lossless', not '{codec}'"):
            encode(x, codec, base=x)
    with pytest.raises(ValueError, match="a base needs the codec 'lossless', not 'int8'"):
        decode(encode(x, "int8"), base=x)
    with pytest.raises(ValueError, match="base has 99 elements of float32, but x has 100 of"):
        encode(x, "lossless", base=x[1:])
    with pytest.raises(ValueError, match="100 elements of int32, but the payload has 100 of float"):
        decode(payload, base=x.view(np.int32))
    with pytest.raises(TypeError, match="expected an array"):
        encode(x, "lossless", base=[1.0] * 100)
    with pytest.raises(ValueError, match="must equal the base or not overlap it"):
        decode(payload, both[1:101], base=both[:100])


@pytest.mark.parametrize("codec", ["lossless", "exact"])
def test_a_whole_payload_ignores_a_base(codec):
    x, out = weights(100), weights(100, 1)
    assert np.array_equal(decode(encode(x, codec), out, base=out), x)


def test_checking_and_applying_apart():
    x, base = step(2 * TILE, 1e-4)
    for payload in (encode(x, "lossless", base=base), encode(x, "lossless")):
        out = base.copy()
        check(lib.lp_payload_check(payload, len(payload), ffi.NULL, x.size, DTYPES["bfloat16"]))
        check_payload(payload, out)
        assert out.tobytes() == base.tobytes()
        run(lib.lp_payload_apply, payload, out)
        assert out.tobytes() == x.tobytes()
    with pytest.raises(ValueError, match="not 'int8'"):
        check_payload(encode(x, "int8"), x)


def framed(last_tile, base=None, version=4, codec=b"lossless"):
    """Return a payload of a tile of zeros and one of 5 values, as uint8."""
    body = bytes([2, 2, 0, len(last_tile), *last_tile])
    if base is not None:
        body = struct.pack("<Q", fingerprint(base)) + body
    fields = version, DTYPES["uint8"], len(codec), TILE + 5, len(body), 0, base is not None
    start = struct.pack("<4sHBBQQiI", b"LPCQ", *fields) + codec + body
    return start + struct.pack("<I", zlib.crc32(start))


MALFORMED = {
    "an unknown kind": [4],
    "too few values": [0, 1, 2, 3, 4],
    "an unknown transform": [1, 3, 0, 0, 7],
    "an unknown plane": [1, 0, 9, 0, *[0] * 8, 0b11111],
    "a byte after the planes": [1, 0, 0, 0, 7, 0],
    "too few unary numbers": [1, 0, 1, 7, 0b1111],
    "too many unary numbers": [1, 0, 1, 7, 0b111111],
    "a run beyond the tile": [2, 1, 0, 0b1001000, 0, 0, 0, 7],
    "a run with no values": [2, 1, 0, 0b11],
    "a change beyond the tile": [3, 1, 3, 0b11, 5],
    "a missing offset": [3, 1, 3, 0b11],
    "an offset of 64 bits": [3, 1, 0x80, 8, 0b11, *[0] * 8],
    "too many pairs": [3, 0x81, 0x80, 1, 0, 0xFF],
    "a varint of four bytes": [3, 0x80, 0x80, 0x80, 0],
}


@pytest.mark.parametrize("tile", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_last_tile_writes_nothing(tile):
    out = np.ones(TILE + 5, np.uint8)
    for call in (check_payload, lambda payload, out: decode(payload, out, base=out)):
        with pytest.raises(ValueError, match="a tile is malformed"):
            call(framed(tile, out), out)
    assert out.all()


def test_the_container_must_suit_its_tiles():
    base, change = np.ones(TILE + 5, np.uint8), [3, 1, 3, 0b11, 4]
    assert decode(framed(change, base), base=base)[-6:].tolist() == [0, 1, 1, 1, 1, 0]
    assert decode(framed([1, 0, 1, 7, 0b11111]))[-6:].tolist() == [0, 7, 7, 7, 7, 7]
    for payload in (framed(change), framed([2, 0], version=3), framed([2, 0], codec=b"exact")):
        with pytest.raises(ValueError, match="corrupt"):
            decode(payload, base=base)


@pytest.mark.parametrize("length", [0, 1, 127, 128, 16384, 40001])
def test_the_specification_describes_the_fingerprint(length):
    data = noise(np.uint8, length)
    assert fingerprint(data) == lossless_reader.fingerprint(data.tobytes())


@pytest.mark.parametrize("scale", [0, 1], ids=["zeros", "noise"])
def test_the_fingerprint_tells_near_arrays_apart(scale):
    x = noise(np.uint32, 96) * scale
    seen = [fingerprint(x[:end]) for end in range(x.size + 1)]
    # Any two bits of one lane, which no other lane can tell apart.
    flips = [(word, 1 << bit) for word in (0, 32, 64) for bit in range(32)]
    for i, first in enumerate(flips):
        for second in [*flips[:i], (0, 0)]:
            near = x.copy()
            for word, flip in (first, second):
                near[word] ^= flip
            seen.append(fingerprint(near))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("size", [2, 4, 128, 16384])
def test_the_fingerprint_depends_on_the_order(size):
    parts, seen = noise(np.uint8, 40 * size).reshape(40, size), set()
    for other in range(40):
        swapped = parts.copy()
        swapped[[0, other]] = parts[[other, 0]]
        seen.add(fingerprint(swapped))
    assert len(seen) == 40
