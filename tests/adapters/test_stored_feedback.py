"""ErrorFeedback's stored sample, which needs no PyTorch."""

import pickle

import numpy as np
import pytest
from harness import ROOT

import lpcoll

SAMPLE = ROOT / "tests/data/states/error-feedback-v1.pickle"
REDUCED = ((np.arange(64) * 37 % 251 - 125) / 128).astype(np.float32)  # once, as int4


def test_the_state_and_the_pickled_object_pay_out_what_was_rounded_away():
    state, pickled = pickle.loads(SAMPLE.read_bytes())
    rounded_away = REDUCED - lpcoll.quantize(REDUCED, "int4")
    assert rounded_away.any()
    loaded = lpcoll.ErrorFeedback()
    loaded.load_state_dict(state)
    for each in (state, loaded.state_dict(), pickled.state_dict()):
        np.testing.assert_equal(each, {"version": 1, "residuals": [rounded_away]})
    for feedback in (loaded, pickled):
        paid = lpcoll.simulate([np.zeros(64, np.float32)], feedback=[feedback])
        np.testing.assert_array_equal(paid, rounded_away)
    with pytest.raises(ValueError, match=r"version 2.*upgrade lpcoll"):
        loaded.load_state_dict(state | {"version": 2})
