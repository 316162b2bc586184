"""Codec strings, lpcoll.Codec, and the choice of vector path."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpcoll
from lpcoll import Codec
from lpcoll._codec import Traits, reseeded, traits


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("exact", "exact"),
        ("int8:block=64:rounding=nearest:refine=0:seed=9", "int8"),
        ("int8:seed=7:rounding=dither:block=128", "int8:block=128:rounding=dither:seed=7"),
        ("e5m10:scale=block", "fp16"),
        ("mxfp4:block=32", "mxfp4"),
        ("e3m0:scale=aps", "e3m0:scale=aps"),
        ("adaptive:bits=4.50", "adaptive:bits=4.5"),
        ("adaptive:bits=1e1", "adaptive:bits=10"),
        ("adaptive:tol=1e-3", "adaptive:tol=0.001"),
        ("adaptive:tol=0.0000000001", "adaptive:tol=1e-10"),
        ("adaptive:refine=0:tol=0.1", "adaptive:tol=0.1"),
        ("adaptive:atol=1E2:refine=0", "adaptive:atol=100"),
        ("adaptive:atol=1e300", "adaptive:atol=1e+300"),
        ("NVFP4:seed=3", "nvfp4"),
        ("INT8", "int8"),
        (" int8\n", "int8"),
        ("Exact", "exact"),
        ("Adaptive:Bits=8", "adaptive:bits=8"),
        ("adaptive : tol = 1E-3 : Rounding = Dither", "adaptive:tol=0.001:rounding=dither"),
        ("bfloat16", "bf16"),
        ("Float16:block=32", "fp16:block=32"),
        ("half", "fp16"),
        ("E4M3:scale=APS", "e4m3:scale=aps"),
    ],
)
def test_canonical_string(text, canonical):
    assert str(Codec(text)) == canonical
    assert Codec(text) == Codec(canonical)


def test_the_longest_string_is_kept_whole():
    text = f"adaptive:tol=1.2345678901234567e-100:rounding=stochastic:seed={2**64 - 1}"
    assert str(Codec(text)) == text


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *[(name, "unknown") for name in ("", "int1", "int17", "int08", "int 8")],
        *[(name, "ambiguous: use e4m3.* or e5m2") for name in ("fp8", "FP8", "float8:block=32")],
        ("fp6", "ambiguous: use e2m3.* or e3m2"),
        ("float4", "ambiguous: use e2m1, or mxfp4"),
        *[(name, "e4m3:scale=none") for name in ("float8_e4m3fn", "fp8_e4m3", "e4m3fn")],
        ("float8_e5m2", "e5m2:scale=none"),
        ("float4_e2m1fn", "eXmY alone"),
        *[(name, "use exact") for name in ("None", "fp32", "float32")],
        ("int8:block=3 2", "power of two"),
        ("bf16:block=32", "bf16 does not take block="),
        *[(name, "unknown") for name in ("e1m2", "e9m2", "e4m24", "e4m", "int8\0", "\udc80")],
        ("int8:", "no option ''"),
        ("int8:size=3", "no option 'size'"),
        ("int8:block", "power of two"),
        ("int8:block=100", "power of two"),
        ("int8:block=0", "power of two"),
        ("int8:block=32:block=32", "twice"),
        ("int8:scale=aps", "does not take scale="),
        ("exact:seed=1", "does not take seed="),
        ("lossless:bits=4", "does not take bits="),
        ("int8:rounding=up", "nearest, stochastic or dither"),
        ("int8:seed=-1", "from 0 to 2"),
        (f"int8:seed={2**64}", "from 0 to 2"),
        ("e8m23:refine=2", "more bits than float64"),
        ("e5m2:scale=aps:block=32", "excludes block="),
        ("adaptive", "needs bits= or tol= or atol="),
        *[(f"adaptive:bits={bits}", "from 2 to 12") for bits in ("1.9", "13", "nan", "4,5", "")],
        *[(f"adaptive:tol={tol}", "above 0") for tol in ("0", "-1", "1", "inf")],
        ("adaptive:bits=4:tol=0.1", "excludes bits="),
        ("adaptive:tol=0.1:refine=1", "excludes bits= and refine="),
        *[(f"adaptive:atol={atol}", "finite number above 0") for atol in ("0", "-1", "1e999")],
        *[(f"adaptive:atol=1:{more}", "excludes bits= and") for more in ("bits=4", "refine=1")],
        ("adaptive:tol=0.1:atol=1", "adaptive with atol= does not take tol="),
        ("adaptive:atol=1:result_bits=4", "adaptive with atol= does not take result_bits="),
        ("int8:atol=1", "int8 does not take atol="),
        ("nvfp4:block=32", "nvfp4 does not take block="),
        ("int8" + ":" * 5000, "too long"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_string_gets_its_reason_and_the_valid_forms(text, reason):
    with pytest.raises(ValueError, match=reason) as caught:
        lpcoll.quantize(np.ones(3), text)
    for form in ("exact", "int2 to int16", "eXmY", "mxfp4", "adaptive:tol=T", "refine=K"):
        assert form in str(caught.value)


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(2, 12), st.floats(0, 1, exclude_min=True, exclude_max=True))
def test_numbers_survive_the_canonical_string(bits, tol):
    assert float(str(Codec("adaptive", bits=bits)).partition("=")[2]) == bits
    assert float(str(Codec("adaptive", tol=tol)).partition("=")[2]) == tol
    assert float(str(Codec("adaptive", atol=bits * 1e4)).partition("=")[2]) == bits * 1e4


def test_codec_is_an_immutable_value():
    codec = Codec("int4", block=np.int64(32), rounding="dither", seed=3, refine=1)
    same = Codec(Codec("int4:refine=1:rounding=dither:seed=3"), block=32)
    assert codec == same == pickle.loads(pickle.dumps(codec))
    assert len({codec, same, Codec("int4")}) == 2
    assert Codec("adaptive", bits=3, result_bits=5) == Codec("adaptive:bits=3:result_bits=5")
    assert repr(Codec("e5m2", scale="aps")) == "Codec('e5m2:scale=aps')"
    with pytest.raises(AttributeError):
        codec.block = 64


@pytest.mark.parametrize(
    ("name", "keywords"),
    [(None, {}), (b"int8", {}), ("adaptive", {"bits": "4"}), ("int8", {"refine": True})],
)
def test_codec_refuses_wrong_types(name, keywords):
    with pytest.raises(TypeError):
        Codec(name, **keywords)


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        ("exact", Traits(True, False, False, False, 0)),
        ("lossless", Traits(True, False, False, False, 0)),
        ("int8:rounding=dither", Traits(False, False, False, True, 7)),
        ("e5m2:scale=aps", Traits(False, False, True, False, 3)),
        ("adaptive:bits=4.5", Traits(False, False, False, False, 3)),
        ("adaptive:tol=0.1", Traits(False, True, False, False, 0)),
        ("adaptive:atol=5", Traits(False, True, False, False, 0)),
    ],
)
def test_the_core_describes_a_codec(codec, expected):
    assert traits(codec) == expected


def test_only_random_roundings_are_reseeded():
    dithered = Codec("int4:rounding=dither:seed=5:refine=1")
    assert reseeded(dithered, 3) == Codec("int4:rounding=dither:seed=6:refine=1")
    assert reseeded(Codec("int4"), 3) == Codec("int4")


def run_on_path(path):
    script = "import _lpcoll as c, lpcoll; lpcoll.Codec('int8'); "
    script += "print(c.ffi.string(c.lib.lp_vector_path()).decode())"
    environment = {**os.environ, "LPCOLL_VECTOR": path}
    return subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )


def test_the_environment_chooses_the_vector_path():
    assert run_on_path(" Scalar").stdout == "scalar\n"
    refusal = run_on_path("mmx").stderr
    assert "ValueError: LPCOLL_VECTOR is 'mmx'" in refusal
    assert "choose from: scalar" in refusal
