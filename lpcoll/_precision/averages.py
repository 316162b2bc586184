"""Running averages of each array's error and variance, which only users see."""

from collections.abc import Mapping, Sequence

import numpy as np

from lpcoll._precision import widths
from lpcoll._precision.tracked import Use
from lpcoll._precision.variance import Sample

_MEMORY = 8  # steps
_HARMFUL_STEPS = 2  # in a row, before a gradient counts as destroyed
# The columns: three averages, the steps in them, and the latest steps that were harmful.
_ERROR, _MEAN, _VARIANCE, _STEPS, _HARMFUL = range(5)


class Averages:
    """Arrays are known by their indices. An array's averages start over when its codec is set."""

    def __init__(self) -> None:
        self._table = np.zeros((0, _HARMFUL + 1))
        self._uses: dict[int, Use] = {}  # with which each array's averages began

    @np.errstate(all="ignore")
    def add(self, uses: Mapping[int, Use], sample: Sample) -> dict[int, float]:
        """Take in a step, whose `sample` has an element for each of `uses`.

        Return the arrays that count as destroyed, with their relative errors in this step.
        """
        for index, use in uses.items():
            if not self._is_of(index, use):
                self.load(index, use, [0] * (_HARMFUL + 1))
        indices = np.fromiter(uses, np.intp)
        rows = self._table[indices]
        error = sample.input_error + sample.result_error
        figures = np.stack([error, sample.mean, sample.variance], axis=1)
        rows[:, _STEPS] = np.minimum(rows[:, _STEPS] + 1, _MEMORY)
        rows[:, :_STEPS] += (figures - rows[:, :_STEPS]) / rows[:, _STEPS, None]
        rows[:, _HARMFUL] = (rows[:, _HARMFUL] + 1) * sample.is_destroyed
        self._table[indices] = rows
        is_destroyed = rows[:, _HARMFUL] >= _HARMFUL_STEPS
        errors = np.sqrt(error / sample.mean)[is_destroyed]
        return dict(zip(indices[is_destroyed].tolist(), errors.tolist(), strict=True))

    @np.errstate(all="ignore")
    def of(self, uses: Mapping[int, Use]) -> tuple[list[float], list[float]]:
        """Return some arrays' relative errors, and their added variances."""
        is_known = np.array([self._is_of(index, use) for index, use in uses.items()], bool)
        rows = np.full((len(uses), _STEPS), np.nan)
        rows[is_known] = self._table[np.fromiter(uses, np.intp)[is_known], :_STEPS]
        error, mean, variance = rows.T
        figures = np.stack([np.sqrt(error / mean), error / variance])
        figures[:, (error == 0) | np.array([use.is_lossless for use in uses.values()], bool)] = 0
        errors, added_variances = figures.tolist()
        return errors, added_variances

    def save(self, index: int, use: Use) -> list[float] | None:
        """Return an array's averages, if it has any."""
        return self._table[index].tolist() if self._is_of(index, use) else None

    def load(self, index: int, use: Use, saved: Sequence[float]) -> None:
        """Take what `save` returned."""
        if index >= len(self._table):
            self._table = np.pad(self._table, ((0, index + 1), (0, 0)))
        self._table[index], self._uses[index] = saved, use

    def _is_of(self, index: int, use: Use) -> bool:
        """The averages go on through `auto`'s changes of width, but for the leap to the widest."""
        known = self._uses.get(index)
        return known is use or (
            known is not None
            and (known.setting is use.setting or known.setting == use.setting)
            and (known.choice == widths.WIDEST) == (use.choice == widths.WIDEST)
        )
