"""The benchmark's check accepts what lpcoll computes, and refuses what a bug would."""

import numpy as np
import pytest
from launcher import ROOT
from oracle import ALGORITHMS

import lpcoll
from lpcoll.bench import _check
from lpcoll.bench._check import Reference
from lpcoll.bench._collectives import COLLECTIVES, TILE, Place
from lpcoll.bench._dtypes import BFLOAT16, FLOAT16, FLOAT64
from lpcoll.bench._inputs import Gaussian, Recorded

SAMPLE = ROOT / "tests/data/distilgpt2-gradients.npy"
CODECS = [
    "exact",
    "bf16",
    "fp16",
    "int8",
    "int4",
    "int8:rounding=stochastic",
    "int4:refine=1",
    "e4m3",
    "e5m2",
    "e5m2:scale=aps",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "adaptive:bits=8",
    "adaptive:bits=4",
    "adaptive:tol=1e-3",
    "adaptive:atol=1e-3",
]


class Case:
    """The inputs of a job, and every rank's part of the check."""

    def __init__(self, inputs, ranks, count):
        self.rows = [inputs.values(rank, 0, count) for rank in range(ranks)]
        largest = float(np.abs(self.rows).max())
        expect = COLLECTIVES["allreduce"].expect
        self.references = [
            Reference(expect(inputs, Place(rank, ranks, count)), ranks, largest)
            for rank in range(ranks)
        ]

    def accepts(self, result, codec, algorithm):
        return all(part.judge(result, codec, algorithm).right for part in self.references)


@pytest.mark.parametrize("count", [2, 100, 2 * TILE + 5])
@pytest.mark.parametrize("ranks", [1, 3, 16])
@pytest.mark.parametrize("inputs", [Gaussian(), Recorded(str(SAMPLE))], ids=["gaussian", "real"])
def test_right_results_pass(inputs, ranks, count):
    case = Case(inputs, ranks, count)
    for codec in CODECS:
        for algorithm in ALGORITHMS:
            result = lpcoll.simulate(case.rows, codec, algorithm, hosts=min(ranks, 2))
            assert case.accepts(result, codec, algorithm), (codec, algorithm)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT64], ids=lambda dtype: dtype.name)
def test_right_results_of_other_types_pass(dtype):
    for inputs in (Gaussian(dtype), Recorded(str(SAMPLE), dtype)):
        case = Case(inputs, 5, TILE + 5)
        for codec in CODECS:
            for algorithm in ("direct", "ring"):
                result = lpcoll.simulate(case.rows, codec, algorithm)
                assert case.accepts(result, codec, algorithm), (inputs.name, codec, algorithm)


@pytest.mark.parametrize(
    ("dtype", "adder"), [(BFLOAT16, BFLOAT16.numpy), (FLOAT16, "float16"), (FLOAT64, "float32")]
)
def test_narrow_sums_pass_only_where_they_are_allowed(dtype, adder):
    case = Case(Gaussian(dtype), 64, TILE)
    result = sum(row.astype(adder) for row in case.rows).astype(dtype.numpy)
    assert not case.accepts(result, "exact", "ring")
    verdict = case.references[0].judge(result, "exact", None, wide_sums=False)
    assert verdict.right == (dtype != FLOAT64)


@pytest.mark.parametrize("codec", ["bf16", "e4m3", "mxfp8"])
def test_a_long_ring_of_equal_inputs_passes(codec, tmp_path):
    np.save(tmp_path / "row.npy", np.load(SAMPLE)[:1, :4096])
    case = Case(Recorded(str(tmp_path / "row.npy")), 64, 4096)
    assert case.accepts(lpcoll.simulate(case.rows, codec, "ring"), codec, "ring")


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("algorithm", ["direct", "ring"])
def test_one_bad_tile_fails(codec, algorithm):
    case = Case(Gaussian(), 4, 5 * TILE)
    right = lpcoll.simulate(case.rows, codec=codec, algorithm=algorithm).reshape(5, TILE)
    faults = {
        "lost": np.zeros(TILE),
        "misplaced": right[0],
        "not reduced": case.rows[0][-TILE:],
        "one NaN": np.append(right[-1, 1:], np.nan),
    }
    for name, tile in faults.items():
        wrong = np.append(right[:-1], tile).astype(np.float32)
        assert case.accepts(right.ravel(), codec, algorithm), name
        assert not case.accepts(wrong, codec, algorithm), name


@pytest.mark.parametrize("codec", ["exact", "bf16", "int8", "adaptive:bits=8"])
def test_one_missing_rank_of_64_fails(codec):
    case = Case(Gaussian(), 64, TILE)
    result = lpcoll.simulate(case.rows[1:], codec=codec, algorithm="direct")
    assert not case.accepts(result, codec, "direct")


def test_a_broken_codec_cannot_widen_its_own_limit(monkeypatch):
    case = Case(Gaussian(), 2, TILE)
    monkeypatch.setattr(lpcoll, "quantize", lambda values, codec: values / 2)
    monkeypatch.setattr(_check, "_gaussian_noise", _check._gaussian_noise.__wrapped__)
    assert not case.accepts(sum(case.rows) / 2, "int8", "direct")


def test_shares_cover_the_array_once():
    case = Case(Gaussian(), 3, 7 * TILE + 1)
    exact = np.sum(case.rows, axis=0, dtype=np.float64)
    verdicts = [part.judge(exact + 1, "exact", "ring") for part in case.references]
    assert sum(verdict.squared_error for verdict in verdicts) == pytest.approx(exact.size)
    assert sum(part.energy for part in case.references) == pytest.approx(exact @ exact)


def test_rows_and_values_of_a_file_repeat(tmp_path):
    np.save(tmp_path / "rows.npy", np.array([[1, 2, 3], [4, 5, 6]], np.float16))
    assert Recorded(str(tmp_path / "rows.npy")).values(3, 2, 7).tolist() == [6, 4, 5, 6, 4]
