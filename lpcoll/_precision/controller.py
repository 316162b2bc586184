"""Chooses each parameter's widths from the errors and variances of earlier steps.

A rounding's *demand* is its added variance divided by its gain, 4 ** -bits. That depends little on
the width, so its running average predicts what other widths would add. Being measured, it covers
whatever the algorithm and the gradient's shape do to the error.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpcoll._precision import widths
from lpcoll._precision.variance import Floats, Mask, Sample

Indices = NDArray[np.intp]

_MEMORY = 8  # steps, of the running average
# Widths are kept until they exceed the budget, and new ones aim below it, so that changes are rare.
_AIM = 0.85
# So many steps in a row, this far from the average, are a new phase. The average then starts over.
_RISE, _RISING_STEPS = 1.5, 2
_FALL, _FALLING_STEPS = 0.6, 4
# A change has the process group's exchange planned anew, so small ones wait and are made together.
_REVIEW_STEPS = 16
_URGENT_LOAD, _URGENT_BITS = 1.15, 0.5
# Spikes and trends outrun any average. What they add beyond nearly the budget is a debt, in steps'
# budgets, and so much of it halves the budget until it is repaid.
_DEBT_FROM, _HALVING_DEBT, _MOST_DEBT = 0.9, 24, 168
# Below these bits, small blocks get a single one. They add little to a tensor's variance, but Adam
# scales them up, as in an embedding's rare rows. So it takes the budget that 3 bits usually need.
_LEAST_BITS, _BUDGET_FOR_FEWER = 3, 0.05
_IN_DOUBT = 2.0**-12  # a variance that is too small to measure may be far smaller

# Pairs are for the rounding of inputs, and that of the result.
_STATE = np.dtype(
    [
        ("choice", np.intp),
        ("age", np.intp),  # the steps so far
        ("steps", np.intp),  # in the average, up to its memory
        ("demand", np.float64, 2),
        ("error", np.float64, 2),  # the latest, over its gain; it stands in at the widest
        ("debt", np.float64),
        ("streak", np.intp),  # the latest steps that were far above the average, or if < 0 below
        ("streak_demand", np.float64, 2),  # their sum
    ]
)
_FIELDS = _STATE.names or ()


class Controller:
    """The widths of some arrays, which are known by their indices."""

    def __init__(self) -> None:
        self._state = np.zeros(0, _STATE)

    def restart(self, index: int) -> None:
        """Start an array wide, new or not."""
        if index >= len(self._state):
            self._state = np.concatenate([self._state, np.zeros(index + 1, _STATE)])
        self._state[index] = 0
        self._state["choice"][index] = widths.START

    def choice(self, index: int) -> int:
        """Return an array's index in `widths`."""
        return int(self._state["choice"][index])

    def update(
        self, indices: Indices, used: Indices, sample: Sample, budget: Floats, rounds_result: Mask
    ) -> None:
        """Learn from a step in which some arrays had the choices `used`, and choose again.

        A result that is not rounded gets no width of its own.
        """
        state = self._state[indices]
        is_adaptive = used != widths.WIDEST
        gains = _gains(used[is_adaptive])
        errors = np.stack([sample.input_error, sample.result_error], axis=1)
        state["error"][is_adaptive] = errors[is_adaptive] / gains
        variance = sample.variance * np.where(sample.differ, 1, _IN_DOUBT)
        _average(state, state["error"] / variance[:, None])
        load = np.where(sample.differ, (errors[:, 0] + errors[:, 1]) / variance / budget, 0)
        state["debt"] = np.clip(
            state["debt"] + np.minimum(load, _HALVING_DEBT) - _DEBT_FROM, 0, _MOST_DEBT
        )
        budget = budget / (1 + state["debt"] / _HALVING_DEBT)
        state["age"] += 1
        state["choice"] = _choose(state, used, budget, rounds_result)
        self._state[indices] = state

    def save(self, index: int) -> dict[str, Any]:
        """Return an array's state."""
        return {field: self._state[field][index].tolist() for field in _FIELDS}

    def load(self, index: int, saved: Mapping[str, Any]) -> None:
        """Take what `save` returned, or raise ValueError."""
        self.restart(index)
        for field in _FIELDS:
            self._state[field][index] = saved[field]
        if not 0 <= self.choice(index) <= widths.WIDEST or saved["steps"] < 0:
            raise ValueError("a width or a count is out of range")


def _gains(choices: Indices) -> Floats:
    return np.stack([widths.INPUT_GAIN[choices], widths.RESULT_GAIN[choices]], axis=1)


def _average(state: NDArray[np.void], demand: Floats) -> None:
    new, old = demand[:, 0] + demand[:, 1], state["demand"][:, 0] + state["demand"][:, 1]
    side = (new > _RISE * old).astype(np.intp) - (new < _FALL * old)
    side[state["steps"] == 0] = 0
    goes_on = side * state["streak"] > 0
    streak = np.where(goes_on, state["streak"], 0) + side
    streak_demand = np.where(goes_on[:, None], state["streak_demand"], 0) + demand

    steps = np.minimum(state["steps"] + 1, _MEMORY)
    average = state["demand"] + (demand - state["demand"]) / steps[:, None]
    is_new = (streak >= _RISING_STEPS) | (streak <= -_FALLING_STEPS)
    steps[is_new] = abs(streak[is_new])
    average[is_new] = streak_demand[is_new] / steps[is_new, None]
    streak[is_new] = 0
    state["steps"], state["demand"] = steps, average
    state["streak"], state["streak_demand"] = streak, streak_demand


def _choose(state: NDArray[np.void], used: Indices, budget: Floats, rounds_result: Mask) -> Indices:
    current, demand = state["choice"], state["demand"] / budget[:, None]
    load = demand[:, :1] * widths.INPUT_GAIN + demand[:, 1:] * widths.RESULT_GAIN
    # Far from the measured width the prediction is poor, so one change at most halves it.
    least_bits = np.minimum(widths.BITS[current], widths.BITS[widths.START]) / 2
    fits = (load <= _AIM) & (least_bits[:, None] <= widths.BITS)
    fits &= widths.IS_EVEN | rounds_result[:, None]
    fits &= (widths.LESSER_BITS >= _LEAST_BITS) | (budget[:, None] >= _BUDGET_FOR_FEWER)
    # The load only breaks ties: widths differ by a quarter of a bit or more.
    best = np.where(fits, widths.BITS + load / 8, np.inf).argmin(axis=1)
    best[~fits.any(axis=1)] = widths.WIDEST  # a demand that is not finite
    is_review = state["age"] % _REVIEW_STEPS == 0
    must_widen = load[np.arange(len(current)), current] > np.where(is_review, 1, _URGENT_LOAD)
    saving = widths.BITS[current] - widths.BITS[best]
    may_narrow = (used == current) & np.where(is_review, saving > 0, saving >= _URGENT_BITS)
    return np.where(must_widen | may_narrow, best, current)
