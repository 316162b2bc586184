"""bench/compare_release.py: its statistics, and that its ranks run. Nothing here judges a time."""

import os
import runpy
import sys
from types import SimpleNamespace

import pytest
from harness import ROOT

SCRIPT = ROOT / "bench/compare_release.py"
compare = SimpleNamespace(**runpy.run_path(SCRIPT))


# The ranks that bound a median's 95% interval, from the binomial distribution.
@pytest.mark.parametrize(
    ("count", "low", "high"), [(6, 1, 6), (10, 2, 9), (20, 6, 15), (100, 40, 61)]
)
def test_interval_of_the_median(count, low, high):
    assert compare.median_with_interval(range(count, 0, -1)) == ((count + 1) / 2, low, high)


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([0.9, 1.0, 1.02] * 4, "ok"),
        ([1.0] * 11 + [5.0], "ok"),
        ([1.0, 1.02, 1.04] * 4, "unclear"),
        ([1.04] * 11 + [0.2], "slower"),
    ],
)
def test_verdict(ratios, verdict):
    case = compare.Case("shm", "8B", "exact")
    trials = {case: [compare.Times(old, old * ratio) for old, ratio in enumerate(ratios, 1)]}
    assert compare.report(trials) == [verdict]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each rank needs a processor")
def test_a_trial_times_both_builds():
    cases = [compare.Case("shm", "8B", "exact"), compare.Case("tcp", "1MiB", "int8")]
    times = compare.run_trial(sys.executable, sys.executable, cases)
    assert list(times) == cases
    assert all(seconds > 0 for pair in times.values() for seconds in pair)
