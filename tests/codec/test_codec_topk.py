"""`topk` against a selection by sorting, and against its specification."""

import struct
import zlib

import ml_dtypes
import numpy as np
import pytest
import topk_reader
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from lpcoll import Codec, decode, encode, quantize

SPARSELOCO = "topk:density=0.0156:bits=2"
LARGEST = np.finfo(np.float32).max


def sample(kind, count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(count)
    kinds = {
        "gaussian": lambda: x,
        "heavy tails": lambda: x * rng.lognormal(0, 2, count),
        "ties": lambda: rng.integers(-2, 3, count),
        "few nonzero": lambda: x * (rng.random(count) < 0.003),
        "rising": lambda: np.arange(count),
        "large columns": lambda: x * np.where(np.arange(count) % 256 < 3, 100, 1),
        "large rows": lambda: x * np.where(np.arange(count) // 256 % 16 == 15, 100, 1),
    }
    return kinds[kind]().astype(np.float32)


KINDS = ["gaussian", "heavy tails", "ties", "few nonzero", "rising", "large columns", "large rows"]


def largest(x, density, block=4096):
    """Return `x` with only the largest of each block, and of equal ones the earliest."""
    kept = np.zeros_like(x)
    for first in range(0, x.size, block):
        values = x[first : first + block]
        order = np.argsort(-np.abs(values), kind="stable")
        chosen = first + order[: topk_reader.most_kept(density, values.size)]
        kept[chosen] = x[chosen]
    return kept


def error(result, x):
    x = x.astype(np.float64)
    return np.linalg.norm(result - x) / np.linalg.norm(x)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.sampled_from(KINDS),
    st.integers(1, 300) | st.integers(1, 40000),
    st.sampled_from([1e-9, 0.001, 0.0156, 0.0624, 0.07, 0.5, 1]),
    st.sampled_from([16, 256, 4096, 16384]),
)
def test_it_keeps_what_a_sort_would(kind, count, density, block):
    x = sample(kind, count, count)
    result = quantize(x, Codec("topk", density=density, bits=32, block=block))
    assert np.array_equal(result, largest(x, density, block))


@pytest.mark.parametrize(("count", "kept"), [(1, 1), (96, 1), (97, 2), (4096, 64), (4097, 65)])
def test_a_short_block_keeps_its_share_and_at_least_one(count, kept):
    assert np.count_nonzero(quantize(sample("gaussian", count), SPARSELOCO)) == kept


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bits", [1, 2, 5, 16, 32])
def test_the_specification_describes_the_payload(kind, bits):
    x = sample(kind, 20001)
    x[4096:8192], x[9000] = 0, np.inf
    for options in ("density=0.0156", "density=1e-5:block=16384", "density=0.2:block=512"):
        payload = encode(x, f"topk:{options}:bits={bits}")
        assert topk_reader.read(payload).tobytes() == decode(payload).tobytes()


def test_the_specification_describes_the_stored_sample():
    payload = (ROOT / "tests/data/payloads/topk-density-0.0156-bits-2.v5").read_bytes()
    assert topk_reader.read(payload).tobytes() == decode(payload).tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_sparselocos_setting_takes_at_most_018_bits(kind):
    x = sample(kind, 1 << 17)
    assert 8 * len(encode(x, SPARSELOCO)) <= 0.18 * x.size


@pytest.mark.parametrize("kind", ["gaussian", "heavy tails"])
def test_each_bit_lowers_the_error_of_the_kept_values(kind):
    x = sample(kind, 1 << 16)
    kept = largest(x, 0.0156)
    results = [quantize(x, f"topk:density=0.0156:bits={bits}") for bits in (1, 2, 3, 4, 8, 16)]
    errors = [error(result, kept) for result in results]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] < 1
    assert errors[-1] < 1e-4
    assert np.array_equal(np.sign(results[1]), np.sign(kept))


def test_two_bits_are_about_as_good_as_the_best_two_levels():
    x = sample("gaussian", 1 << 16)
    kept, least = largest(x, 0.0156), 0
    for block in kept.reshape(-1, 4096):
        sizes = np.sort(np.abs(block[block != 0]))
        least += min(i * sizes[:i].var() + (64 - i) * sizes[i:].var() for i in range(1, 64))
    assert least <= np.sum((quantize(x, SPARSELOCO) - kept) ** 2) < 1.15 * least


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("codec", [SPARSELOCO, "topk:density=0.5:bits=32"])
def test_a_value_that_is_not_finite_spoils_only_its_block(codec, bad):
    x = sample("gaussian", 3 * 4096 + 1500)
    expected = quantize(x, codec)
    x[[5000, -1]] = bad
    expected[4096:8192] = expected[3 * 4096 :] = np.nan
    assert np.array_equal(quantize(x, codec), expected, equal_nan=True)


@pytest.mark.parametrize("bits", [1, 2, 8, 16])
def test_any_magnitude(bits):
    x, codec = sample("gaussian", 8192), f"topk:bits={bits}"
    for factor in np.float32([2.0**-100, 2.0**100]):
        assert np.array_equal(quantize(x * factor, codec), quantize(x, codec) * factor)
    assert np.isfinite(quantize(x / np.abs(x).max() * LARGEST, codec)).all()
    assert quantize(np.float32([0, -0.0] * 99), codec).tobytes() == bytes(8 * 99)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_other_dtypes_go_through_float32(dtype):
    real = np.float32 if dtype == np.complex64 else dtype
    x = sample("gaussian", 20000).astype(real)
    expected = quantize(x.astype(np.float32), SPARSELOCO).astype(real).tobytes()
    assert quantize(x.view(dtype), SPARSELOCO).tobytes() == expected
    assert decode(encode(x.view(dtype), SPARSELOCO)).tobytes() == expected


@pytest.mark.parametrize(
    ("codec", "canonical"),
    [
        (Codec("topk"), "topk:density=0.015625:bits=2"),
        (Codec(" TopK: bits = 2 : density=1.56e-2:decay=1:block=4096"), SPARSELOCO),
        (Codec("topk", density=0.0156, bits=2, decay=0.95), SPARSELOCO + ":decay=0.95"),
        (Codec("topk", density=1, block=64), "topk:density=1:bits=2:block=64"),
    ],
)
def test_canonical_strings(codec, canonical):
    assert str(codec) == canonical


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *((f"topk:density={d}", "density must be a number above 0") for d in (0, 1.56, "1%", "")),
        *((f"topk:bits={b}", "bits must be an integer from 1 to 16, or 32") for b in (0, 2.5, 17)),
        *((f"topk:decay={f}", "decay must be a number above 0") for f in (0, 1.1, "nan")),
        ("top-k", "write it as topk:density="),
        ("SparseLoCo", "codec is topk:density=0.0156:bits=2:decay=0.95"),
        ("topk:k=64", "there is no option 'k'.*topk:density=D:bits=B"),
        ("topk:refine=1", "topk does not take refine="),
        ("int8:decay=0.9", "int8 does not take decay="),
    ],
)
def test_a_bad_string_gets_its_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        Codec(text)


def payload_of(fields, version=5):
    """Return one of 100 float32 values, of which 3 may be kept, with these (number, width)."""
    stream = "".join(f"{number:0{width}b}"[::-1] for number, width in fields)
    tile = int(stream[::-1], 2).to_bytes(-(-len(stream) // 8), "little")
    name, body = b"topk:density=0.03:bits=2", struct.pack("<I", len(tile)) + tile
    head = struct.pack("<4sHBBQQiI", b"LPCQ", version, 0, len(name), 100, len(body), 0, 0)
    return head + name + body + struct.pack("<I", zlib.crc32(head + name + body))


def test_an_impossible_block_is_refused():
    def block(kept=1, base=0x3F80, gap=99):
        values = [(1, 1), (gap, 7), (0b11, 2)] * kept
        return [(7, 4), (kept - 1, 7), (base, 16), (0x4000, 16), *values]

    assert decode(payload_of(block())).tolist() == [0] * 99 + [-3]
    assert decode(payload_of(block(kept=3, gap=0))).tolist() == [-3] * 3 + [0] * 97
    for fields in (
        *(block(gap=100), block(kept=4, gap=0), block(base=0x7FC0), block(base=0xBF80)),
        *(block()[:-3], [*block()[:-3], (0, 200)], [*block(), (0, 8)]),
    ):
        with pytest.raises(ValueError, match="corrupt"):
            decode(payload_of(fields))
    for version in (3, 4):
        with pytest.raises(ValueError, match="its version does not suit its codec"):
            decode(payload_of(block(), version))
