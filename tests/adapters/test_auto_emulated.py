"""Codec auto, the report and the warning, on emulated ranks, against float64 references."""

import json
import math
import pickle
import warnings
from statistics import fmean

import pytest

torch = pytest.importorskip("torch")

from stored_states import STATES, private_paths  # noqa: E402
from synthetic_gradients import VALUES, added_variance, gradient, relative_error  # noqa: E402

import lpcoll  # noqa: E402
from lpcoll._precision.monitor import Monitor  # noqa: E402
from lpcoll.torch import EmulatedRanks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error")


class Run:
    """One parameter, and its codec, bits, added variance and error in each step so far."""

    def __init__(self, codec="auto", size=4, **options):
        self.weights, self.size = torch.nn.Parameter(torch.zeros(VALUES)), size
        self.bias = torch.nn.Parameter(torch.zeros(8))
        named = [("weights", self.weights), ("bias", self.bias)]
        self.ranks = EmulatedRanks(named, size, codec, **options)
        self.codecs, self.bits, self.added, self.errors = [], [], [], []

    def step(self, inputs):
        self.weights.grad = None
        self.ranks.backward(lambda rank: self.weights @ inputs[rank] + rank * self.bias.sum())
        row = self.ranks.report()["weights"]
        self.codecs.append(row.codec)
        self.bits.append(row.bits)
        self.added.append(added_variance(inputs, self.weights.grad) if self.size > 1 else 0)
        self.errors.append(relative_error(inputs, self.weights.grad))
        return self.weights.grad

    def steps(self, count, scale=1.0, first=None, **shape):
        first = len(self.bits) if first is None else first
        for step in range(first, first + count):
            self.step([scale * gradient(step, rank, **shape) for rank in range(self.size)])
        return self


@pytest.mark.parametrize(
    ("codec", "budget", "size", "noise", "algorithm"),
    [
        ("auto", 0.02, 4, 1, "direct"),
        ("auto", 0.02, 2, 1, "direct"),
        ("auto", 0.02, 4, 1 / 16, "direct"),
        ("auto", 0.02, 16, 1, "ring"),
        ("auto", 0.02, 16, 1, "tree"),
        ("auto", 0.02, 6, 1, "doubling"),
        ("auto:noise=0.001", 0.001, 4, 1, "direct"),
        (" Auto : Noise = 10% ", 0.1, 4, 1, "direct"),
    ],
)
def test_auto_starts_wide_and_then_uses_most_of_its_budget(codec, budget, size, noise, algorithm):
    run = Run(codec, size, algorithm=algorithm).steps(22, noise=noise)
    assert run.bits[0] >= 8
    assert fmean(run.added) < budget
    assert 0.5 * budget < fmean(run.added[-4:]) < budget
    assert run.ranks.report()["weights"].added_variance == pytest.approx(run.added[-1], rel=0.35)


@pytest.mark.parametrize(("codec", "least"), [("auto", 3), ("auto:noise=0.05", 2)])
def test_small_rows_keep_two_bits_under_a_small_budget(codec, least):
    """One row holds nearly all of the variance, as a common token's does in an embedding."""
    noise = torch.full([VALUES], 0.001)
    noise[:128] = 1
    run = Run(codec).steps(20, noise=noise, signal=0)
    assert run.codecs[-1] == f"adaptive:bits={least}"


def test_with_many_ranks_the_result_gets_more_bits_than_the_inputs():
    run = Run(size=64, algorithm="direct").steps(8)
    options = dict(part.split("=") for part in run.codecs[-1].split(":")[1:])
    assert float(options["result_bits"]) > float(options["bits"])
    assert 0.01 < run.added[-1] < 0.02


@pytest.mark.parametrize("size", [4, 32])
def test_ranks_that_round_alike_keep_the_budget_too(size):
    """Most values are nearly the same on all ranks, like an output layer's for rare tokens."""
    run, noise = Run(size=size, algorithm="direct"), torch.full([VALUES], 0.001)
    noise[: VALUES // 16] = 1
    run.steps(8 if size > 4 else 40, noise=noise)
    assert 0.005 < fmean(run.added[6:]) < 0.02


@pytest.mark.parametrize("codec", ["auto", "int5"])
def test_the_error_that_is_fed_back_counts_too(codec):
    run = Run(codec, error_feedback=True).steps(24)
    assert run.ranks.report()[0].added_variance == pytest.approx(fmean(run.added[-8:]), rel=0.15)
    assert fmean(run.added[-8:]) < 0.02


def test_auto_follows_the_batch_size_and_widens_sooner_than_it_narrows():
    run = Run().steps(20).steps(12, noise=1 / 8).steps(12)
    small, large = run.bits[19], run.bits[31]
    assert small + 0.5 < large
    assert run.bits[22] > small
    assert max(run.added[23:]) < 0.02
    assert run.bits[35] >= large - 0.25
    assert run.bits[38] <= small + 0.5 < large


@pytest.mark.parametrize("noise", [lambda t: 0.1 if t % 10 == 9 else 1, lambda t: 0.975**t])
def test_spikes_and_trends_keep_the_budget_in_the_mean(noise):
    run = Run(size=2)
    for step in range(160):
        run.steps(1, noise=noise(step))
    assert 0.01 < fmean(run.added[-80:]) < 0.02


@pytest.mark.parametrize(("size", "share"), [(2, 4), (4, 8)])
def test_a_gradient_that_is_mostly_zeros_keeps_the_budget_in_the_mean(size, share):
    """Its bits go to the other values, so its error is far steeper in the width than predicted."""
    run = Run(size=size).steps(100, torch.arange(VALUES) < VALUES // share, noise=1 / 16)
    assert 0.01 < fmean(run.added) < 0.02


def test_steady_gradients_change_their_codec_rarely():
    assert len(set(Run().steps(50).codecs[18:])) == 1


def test_a_loss_scale_changes_no_choice():
    plain, scaled = Run().steps(12), Run()
    for exponent in (0, 16, 15, -40, 50, 3):
        scaled.steps(2, 2.0**exponent)
    assert scaled.codecs == plain.codecs


@pytest.mark.parametrize("value", [math.inf, math.nan, 0])
def test_steps_that_overflow_or_have_no_gradient_are_passed_over(value):
    run = Run().steps(20)
    before = run.ranks.report()
    for _ in range(4):
        inputs = [gradient(0, rank) * (value != 0) for rank in range(4)]
        inputs[1][5] = value
        run.weights.grad = None
        run.ranks.backward(lambda rank, x=inputs: run.weights @ x[rank] + run.bias.sum())
        assert run.weights.grad.isfinite().all() == (value == 0)
    assert run.ranks.report() == before


@pytest.mark.parametrize("noise", [0, 1e-6])
@pytest.mark.parametrize("size", [2, 16])
def test_ranks_with_the_same_data_get_the_widest_codec_until_they_differ(size, noise):
    run = Run(size=size).steps(10, noise=noise)
    assert max(run.errors) < 0.005
    assert set(run.codecs[2:]) == {"int16"}
    assert run.ranks.stats().added_variance < 0.02
    assert 0.005 < run.steps(12).added[-1] < 0.02


def test_one_rank_is_exact_under_auto_and_knows_no_variance_otherwise():
    run = Run(size=1).steps(3)
    assert (run.errors, run.ranks.stats().added_variance) == ([0] * 3, 0)
    run = Run("int4", size=1).steps(3)
    assert math.isnan(run.ranks.stats().added_variance)
    assert run.ranks.report()["weights"].error == pytest.approx(fmean(run.errors), rel=0.02)


@pytest.mark.parametrize(
    "codec",
    [
        "int8",
        "bf16",
        "e4m3",
        "adaptive:bits=3",
        "adaptive:bits=3:result_bits=6",
        "adaptive:bits=6:result_bits=3",
        "adaptive:tol=0.05",
        "int5:rounding=dither",
    ],
)
def test_the_report_has_the_true_figures_of_any_codec(codec):
    run = Run(codec, algorithm="direct").steps(4)
    weights, bias = run.ranks.report()
    assert weights.added_variance == pytest.approx(fmean(run.added), rel=0.1)
    assert weights.error == pytest.approx(fmean(run.errors), rel=0.05)
    assert weights.codec == str(lpcoll.Codec(codec))
    assert bias[:6] == ("bias", 8, "exact", 32, 0, 0)
    share = VALUES / (VALUES + 8)
    assert run.ranks.stats().added_variance == pytest.approx(share * weights.added_variance)
    if "tol" not in codec:
        assert weights.bits == pytest.approx(run.ranks.stats().bits_per_value, abs=0.1)


def test_stats_makes_no_report(monkeypatch):
    """Scripts log it in every step, and a row for each parameter takes milliseconds."""
    run = Run("int4").steps(3)
    expected = run.ranks.report().added_variance
    monkeypatch.delattr(Monitor, "report")
    assert run.ranks.stats().added_variance == expected > 0


def test_the_report_is_a_table():
    run = Run("int8")
    assert (len(run.ranks.report()), run.ranks.stats().added_variance) == (0, 0)
    report = run.steps(2).ranks.report()
    row = report[0]
    assert "weights" in report
    assert (report["weights"].name, len(report[:1])) == (row.name, 1)
    assert str(report) == repr(report)
    assert str(report).splitlines() == [
        "parameter  values   bits  error  added variance  codec",
        f"weights     8,192   8.25  {row.error:.2%}  {'<0.01%':>14}  int8",
        "bias            8  32.00  0.00%           0.00%  exact",
        f"total       8,200   8.27  {report.error:.2%}  {'<0.01%':>14}",
    ]
    assert pickle.loads(pickle.dumps(report)) == report
    assert private_paths([report, run.ranks.stats(), run.ranks]) == set()
    unnamed = EmulatedRanks([run.weights], 2)
    unnamed.backward(lambda rank: run.weights.sum())
    assert unnamed.report()[0].name == "parameter 0"


@pytest.mark.parametrize(
    ("codec", "scale", "size", "noise", "algorithm"),
    [
        ("e4m3:scale=none", 1e-5, 4, 1, "direct"),
        ("e4m3:scale=none", 1e-5, 4, 0, "direct"),
        ("e4m3:scale=none", 1e-5, 1, 1, "direct"),
        ("e4m3:scale=none", 4e-4, 4, 1, "direct"),  # which spares the largest values
        ("e5m2:scale=none", 1e-9, 16, 1, "ring"),
        ("adaptive:atol=0.2", 0.1, 4, 1, "direct"),
        ("int2:block=16384:rounding=stochastic", 1, 8, 1, "ring"),
    ],
)
def test_a_codec_that_destroys_a_gradient_is_named_once(codec, scale, size, noise, algorithm):
    run = Run(codec, size, algorithm=algorithm)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.steps(6, scale, noise=noise)
    assert min(run.errors) > 0.9
    (message,) = (str(each.message) for each in caught)
    assert f"{lpcoll.Codec(codec)} is destroying the gradient of weights" in message
    assert "more bits" in message
    assert run.ranks.report()["weights"].error > 0.8


@pytest.mark.parametrize("size", [2, 4, 16])
def test_underflow_is_named_whether_it_gives_zeros_or_noise(size):
    named = 0
    for exponent in range(-15, -2):
        run = Run("e4m3:scale=none", size, algorithm="direct")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.steps(3, 2.0**exponent, noise=1)
        if min(run.errors) > 0.9 or max(run.errors) < 0.75:
            assert len(caught) == (run.errors[0] > 0.9), (exponent, run.errors)
        named += len(caught)
    assert 0 < named < 13


def test_the_warning_has_the_error_of_now_and_not_that_of_the_healthy_steps_before():
    run = Run("e4m3:scale=none").steps(10)
    with pytest.warns(UserWarning, match="its error is 100% of that gradient"):
        run.steps(2, 1e-9)


def test_one_warning_lists_all_that_a_codec_destroys():
    weights = {f"p{i}": torch.nn.Parameter(torch.zeros(VALUES)) for i in range(7)}
    ranks = EmulatedRanks(weights.items(), 2, "fp16:scale=none")

    def loss(rank):
        scales = [1] + [1e-12] * 6
        return sum(s * w @ gradient(0, rank) for s, w in zip(scales, weights.values(), strict=True))

    ranks.backward(loss)
    with pytest.warns(UserWarning, match=r"of p1: .* The same goes for p2, p3, p4 and 2 more\."):
        ranks.backward(loss)
    ranks.backward(loss)


@pytest.mark.parametrize("codec", ["adaptive:bits=2", "int2", "int3:rounding=stochastic", "mxfp4"])
@pytest.mark.parametrize(("size", "noise"), [(1, 1), (2, 1), (4, 0), (16, 1)])
def test_a_coarse_codec_that_works_gives_no_warning(codec, size, noise):
    assert min(Run(codec, size, algorithm="direct").steps(3, noise=noise).errors) > 0.05


@pytest.mark.parametrize("error_feedback", [False, True])
@pytest.mark.parametrize("stop", [1, 4, 15])
def test_a_run_resumes_bit_for_bit(stop, error_feedback):
    run = Run(error_feedback=error_feedback).steps(stop)
    resumed = Run(error_feedback=error_feedback)
    resumed.ranks.load_state_dict(run.ranks.state_dict())
    copied = pickle.loads(pickle.dumps(run.ranks))
    assert copied.state_dict()["auto"] == run.ranks.state_dict()["auto"]
    for each in (run, resumed):
        each.steps(5, first=stop, noise=0.5)
    assert resumed.codecs == run.codecs[stop:]
    assert torch.equal(resumed.weights.grad, run.weights.grad)
    assert resumed.ranks.state_dict()["auto"] == run.ranks.state_dict()["auto"]


def test_a_stored_state_resumes_and_other_states_start_wide():
    stored = json.loads((STATES / "auto-v1.json").read_text())
    run = Run()
    run.ranks.load_state_dict(stored)
    assert run.ranks.state_dict() == stored
    assert run.steps(1).codecs == ["adaptive:bits=3.5"]

    for other, state in ((Run(size=3), stored), (Run(), Run("int4").steps(3).ranks.state_dict())):
        other.ranks.load_state_dict(state)
        assert other.steps(1).bits[0] >= 8


def test_a_bad_state_is_refused_and_changes_nothing():
    run = Run().steps(4)
    state = run.ranks.state_dict()
    for bad, message in (
        (state["auto"][:-9], "damaged"),
        ("[]", "damaged"),
        (7, "damaged"),
        (state["auto"].replace('"choice": ', '"choice": 999'), "damaged"),
        (state["auto"].replace('"version": 1', '"version": 2'), "upgrade lpcoll"),
    ):
        with pytest.raises(ValueError, match=message):
            run.ranks.load_state_dict(state | {"auto": bad, "steps": 9})
        assert run.ranks.state_dict() == state


@pytest.mark.parametrize(
    "options", ["noise=0", "noise=2", "noise=nan", "noise=-1", "noise", "bits=4", "", "noise=1:a=1"]
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(ValueError, match=r"0\.02"):
        Run(f"auto:{options}")


@pytest.mark.parametrize("codec", ["auto", "AUTO:noise=0.1"])
def test_where_auto_cannot_apply_the_error_says_where_it_does(codec):
    x = torch.ones(4)
    for use in (
        lambda: lpcoll.Codec(codec),
        lambda: lpcoll.quantize(x, codec),
        lambda: lpcoll.simulate([x, x], codec),
        lambda: lpcoll.torch.Quantizer(codec),
    ):
        with pytest.raises(ValueError, match=r"training adapters, such as lpcoll\.torch\.compress"):
            use()
