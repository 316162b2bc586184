"""Errors of simulated all-reduces, against a float64 sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import lpcoll
from lpcoll.bench._check import energy, relative_error
from lpcoll.bench._inputs import Floats, Inputs, Recorded

# Ranks whose variance is a smaller share of their mean's square differ only by float32's rounding.
_LEAST_SPREAD = 1e-10


@dataclass(frozen=True)
class Accuracy:
    """One codec and algorithm at one number of ranks. The fields are the keys of the JSON file."""

    codec: str
    algorithm: str
    ranks: int
    bits_per_value: float
    error: float
    estimate: float
    worst_tensor: str | None
    worst_tensor_error: float | None
    added_variance: float | None
    worst_variance_tensor: str | None
    worst_added_variance: float | None


class Simulation:
    """The first `count` values of `ranks` inputs, and their true sum.

    With `separate`, each of `tensors` is an array of its own. Otherwise all are one flat array, as
    in a gradient bucket.
    """

    def __init__(
        self,
        inputs: Inputs,
        ranks: int,
        count: int,
        tensors: Sequence[tuple[str, slice]] = (),
        separate: bool = False,
    ) -> None:
        self.rows = [inputs.values(rank, 0, count) for rank in range(ranks)]
        self.sum = np.zeros(count)
        for row in self.rows:
            self.sum += row
        self._names = [name for name, _ in tensors]
        self._places = [place for _, place in tensors] or [slice(None)]
        self._separate = separate
        self._energies = [energy(self.sum[place]) for place in self._places]
        # Rows that repeat are no independent samples, and say nothing of the noise.
        self._sampled = ranks > 1 and not (isinstance(inputs, Recorded) and ranks > inputs.rows)

    @cached_property
    def noises(self) -> list[float]:
        """The variance that sampling puts in each tensor of the sum, from how the ranks differ."""
        if not self._sampled:
            return [0.0] * len(self._places)
        ranks = len(self.rows)
        mean = self.sum / ranks
        noises = [
            sum(energy(row[place] - mean[place]) for row in self.rows) * ranks / (ranks - 1)
            for place in self._places
        ]
        return [
            noise if noise * ranks > _LEAST_SPREAD * total else 0.0
            for noise, total in zip(noises, self._energies, strict=True)
        ]

    def reduce(self, codec: str, algorithm: str, **options: Any) -> tuple[Floats, lpcoll.Stats]:
        """Return what lpcoll.simulate makes of the rows, as one array."""
        options |= {"codec": codec, "algorithm": algorithm, "stats": True}
        if not self._separate:
            result, stats = lpcoll.simulate(self.rows, **options)
            return result, stats
        lists = [[row[place] for place in self._places] for row in self.rows]
        results, stats = lpcoll.simulate(lists, **options)
        return np.concatenate(results), stats

    def measure(self, codec: str, algorithm: str, **options: Any) -> Accuracy:
        """Reduce the rows, and compare with their true sum."""
        result, stats = self.reduce(codec, algorithm, **options)
        squared_errors = [energy(result[place] - self.sum[place]) for place in self._places]
        # A tensor without a gradient has no relative error.
        per_tensor = [
            (relative_error(squared_error, total), name)
            for name, squared_error, total in zip(
                self._names, squared_errors, self._energies, strict=False
            )
            if total > 0
        ]
        worst_error, worst_name = max(per_tensor, default=(None, None))
        added = {
            index: relative_error(squared_errors[index], noise) ** 2
            for index, noise in enumerate(self.noises)
            if noise > 0
        }
        # As in stats(), tensors count by their sizes, since Adam scales small gradients up.
        sizes = [self.sum[self._places[index]].size for index in added]
        mean_added = float(np.average([*added.values()], weights=sizes)) if added else None
        named = [(added[i], name) for i, name in enumerate(self._names) if i in added]
        most_added, most_added_name = max(named, default=(None, None))
        return Accuracy(
            codec=codec,
            algorithm=algorithm,
            ranks=len(self.rows),
            bits_per_value=stats.bits_per_value,
            error=relative_error(sum(squared_errors), sum(self._energies)),
            estimate=stats.relative_error,
            worst_tensor=worst_name,
            worst_tensor_error=worst_error,
            added_variance=mean_added,
            worst_variance_tensor=most_added_name,
            worst_added_variance=most_added,
        )
