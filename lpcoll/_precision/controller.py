"""Chooses each parameter's widths from the errors and variances of earlier steps.

A rounding's *demand* is its added variance divided by its gain, 4 ** -bits. That depends little on
the width, so its running average predicts what other widths would add. Being measured, it covers
whatever the algorithm and the gradient's shape do to the error.
"""

import numpy as np
from numpy.typing import NDArray

from lpcoll._precision import widths
from lpcoll._precision.variance import Floats, Sample

Indices = NDArray[np.intp]

_MEMORY = 8  # steps, of the running average
# Widths are kept until they exceed the budget, and new ones aim below it, so that changes are rare.
_AIM = 0.85
# So many steps in a row, this far from the average, are a new phase. The average then starts over.
_RISE, _RISING_STEPS = 1.5, 2
_FALL, _FALLING_STEPS = 0.5, 4

# Pairs are for the rounding of inputs, and that of the result.
_STATE = np.dtype(
    [
        ("choice", np.intp),
        ("steps", np.intp),  # in the average, up to its memory
        ("demand", np.float64, 2),
        ("error", np.float64, 2),  # the latest, over its gain; it stands in at the widest
        ("streak", np.intp),  # the latest steps that were far above the average, or if < 0 below
        ("streak_demand", np.float64, 2),  # their sum
    ]
)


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
        self, indices: Indices, used: Indices, sample: Sample, budget: Floats, is_even: Floats
    ) -> None:
        """Learn from a step in which some arrays had the choices `used`, and choose again.

        Where `is_even`, the result is not rounded, so that a width of its own would gain nothing.
        """
        state = self._state[indices]
        is_adaptive = used != widths.WIDEST
        gains = _gains(used[is_adaptive])
        errors = np.stack([sample.input_error, sample.result_error], axis=1)
        state["error"][is_adaptive] = errors[is_adaptive] / gains
        _average(state, state["error"] / sample.variance[:, None])
        state["choice"] = _choose(state, used, budget, is_even)
        self._state[indices] = state

    def save(self, index: int) -> list[float]:
        """Return an array's state."""
        return [x for name in _STATE.names or () for x in self._state[name][index].ravel().tolist()]

    def load(self, index: int, saved: list[float]) -> None:
        """Take what `save` returned."""
        choice, steps, *demand, input_error, result_error, streak, streak_input, streak_result = (
            saved
        )
        if not (0 <= choice <= widths.WIDEST and np.isfinite(saved).all()):
            raise ValueError("a width or an average is out of range")
        errors, streak_demand = (input_error, result_error), (streak_input, streak_result)
        self._state[index] = choice, steps, demand, errors, streak, streak_demand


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


def _choose(state: NDArray[np.void], used: Indices, budget: Floats, is_even: Floats) -> Indices:
    current, demand = state["choice"], state["demand"] / budget[:, None]
    load = demand[:, :1] * widths.INPUT_GAIN + demand[:, 1:] * widths.RESULT_GAIN
    # Far from the measured width the prediction is poor, so one change at most halves it.
    least_bits = np.minimum(widths.BITS[current], widths.BITS[widths.START]) / 2
    fits = (load <= _AIM) & (widths.BITS >= least_bits[:, None])
    fits &= widths.IS_EVEN | (is_even[:, None] == 0)
    # The load only breaks ties: widths differ by a quarter of a bit or more.
    best = np.where(fits, widths.BITS + load / 8, np.inf).argmin(axis=1)
    must_widen = load[np.arange(len(current)), current] > 1
    may_narrow = (used == current) & (widths.BITS[best] < widths.BITS[current])
    return np.where(must_widen | may_narrow, best, current)
