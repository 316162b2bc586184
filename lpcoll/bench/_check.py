"""Judge a result against a float64 sum that no collective took part in.

Each rank judges its own share of the array, so that the work is spread. The error is held to a
limit tile by tile, because a few wrong values would vanish in the norm of a long array.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import lpcoll
from lpcoll._codec import traits
from lpcoll.bench._collectives import TILE, Expectation
from lpcoll.bench._dtypes import DTYPES, FLOAT32, FLOAT64, Dtype, widened
from lpcoll.bench._inputs import Floats, Gaussian

Doubles = NDArray[np.float64]

_BLOCK = 4 * TILE  # so that temporary arrays stay in the cache


@dataclass(frozen=True)
class Verdict:
    """How one rank's share of a result fared."""

    squared_error: float
    right: bool


class Reference:
    """The true values of the part that one of `size` ranks checks, and how far a result may be.

    `largest` is the largest magnitude in any rank's input.
    """

    def __init__(self, expected: Expectation, size: int, largest: float) -> None:
        self._share = expected.part
        self._inputs = [widened(values) for values in expected.terms]
        self._dtype = DTYPES[expected.terms[0].dtype.name] if expected.terms else FLOAT32
        self._size = size
        self._largest = largest
        self._sum: Floats = self._inputs[0] if self._inputs else np.zeros(0)
        if len(self._inputs) > 1:
            self._sum = self._sum.astype(np.float64)
            for values in self._inputs[1:]:
                self._sum += values
        self._sum_energy = _tile_energy(self._sum)
        self._lengths = np.diff([*range(0, self._sum.size, TILE), self._sum.size])
        self._noise: dict[str, Doubles] = {}
        self._judged: dict[bool, tuple[Floats, Verdict]] = {}
        self.energy = float(self._sum_energy.sum())

    @functools.cached_property
    def _input_energy(self) -> Doubles:
        return sum(map(_tile_energy, self._inputs), np.zeros_like(self._sum_energy))

    @functools.cached_property
    def _magnitudes(self) -> Doubles:
        return np.sqrt(_tile_energy_of(_sum_of_magnitudes, *self._inputs))

    def judge(
        self, result: Floats, codec: str, algorithm: str | None, wide_sums: bool = True
    ) -> Verdict:
        """Compare this rank's share of `result` with the true sum.

        Without `wide_sums`, every partial sum may have been rounded to the array's own type.
        """
        share = result[self._share]
        if not traits(codec).lossless:
            return self._judge(share, codec, algorithm, wide_sums)
        # Exact results mostly repeat bit for bit, and comparing is much quicker than judging.
        latest = self._judged.get(wide_sums)
        if latest is None or not _same_bits(share, latest[0]):
            latest = share.copy(), self._judge(share, codec, algorithm, wide_sums)
            self._judged[wide_sums] = latest
        return latest[1]

    def _judge(self, share: Floats, codec: str, algorithm: str | None, wide_sums: bool) -> Verdict:
        squared_errors = _tile_energy_of(_difference, share, self._sum)
        adder = self._dtype.wide if wide_sums else self._dtype
        lossy = not traits(codec).lossless and bool(self._inputs)
        limits = self._addition_limit(adder)
        if lossy:
            limits = limits + self._codec_limit(codec, algorithm)
        if adder != self._dtype and (lossy or len(self._inputs) > 1):
            limits = limits + self._rounding_limit(self._dtype, np.sqrt(self._sum_energy) + limits)
        return Verdict(float(squared_errors.sum()), bool((np.sqrt(squared_errors) <= limits).all()))

    def _addition_limit(self, adder: Dtype) -> Doubles:
        """Return the worst that additions can do, in any order. The reference makes them too."""
        additions = len(self._inputs) - 1
        if additions < 1:
            return np.zeros_like(self._sum_energy)
        return additions * (adder.roundoff + FLOAT64.roundoff) * self._magnitudes

    def _rounding_limit(self, dtype: Dtype, norms: Doubles) -> Doubles:
        """Return the worst that one rounding can do to tiles with these norms."""
        return np.asarray(dtype.roundoff * norms + dtype.underflow * np.sqrt(self._lengths))

    def _codec_limit(self, codec: str, algorithm: str | None) -> Doubles:
        """Return each tile's expected error times a margin. Roundings add up in quadrature."""
        if codec not in self._noise:
            self._noise[codec] = self._measure_noise(codec)
        rounded = np.maximum(self._input_energy, self._sum_energy)
        margin = 2.5 + 8 / np.sqrt(self._lengths)  # a few values stray further from the average
        expected = np.sqrt(self._roundings(algorithm) * self._noise[codec] * rounded)
        return np.asarray(margin * expected)

    def _roundings(self, algorithm: str | None) -> float | Doubles:
        """Return how many independent roundings of the whole sum an algorithm's amount to."""
        if algorithm in ("direct", "hierarchical", "flat") or len(self._inputs) == 1:
            return 2
        if algorithm in ("tree", "doubling"):
            return math.log2(self._size) + 2
        # A chain is the worst order. Where the ranks' values are alike, its errors line up too.
        growth = self._sum_energy / np.maximum(self._input_energy, np.finfo(float).tiny)
        likeness = np.maximum(growth - 1, 0) / self._size
        return np.asarray(self._size / 2 + 2 + likeness * (self._size / 2) ** 2)

    def _measure_noise(self, codec: str) -> Doubles:
        """Return each tile's squared relative error of one rounding, made here with no network."""
        typical = _gaussian_noise(codec)
        if not typical <= _ceiling(codec) ** 2:
            return np.zeros_like(self._sum_energy)  # a broken codec may not set its own limit
        of_inputs = sum(self._rounding_energy(values, codec) for values in self._inputs)
        of_sum = self._rounding_energy(self._sum.astype(self._dtype.wide.numpy), codec)
        with np.errstate(invalid="ignore", divide="ignore"):
            measured = np.fmax(of_inputs / self._input_energy, of_sum / self._sum_energy)
        return np.asarray(np.fmax(np.nan_to_num(measured, posinf=0), typical))

    def _rounding_energy(self, values: Floats, codec: str) -> Doubles:
        padded = values
        if traits(codec).has_prepass:
            # Its one scale leaves room for the sum of every rank's largest value.
            padded = np.append(values, values.dtype.type(self._size * self._largest))
        rounded = lpcoll.quantize(padded, codec)[: values.size]
        return _tile_energy_of(_difference, rounded, values)


def energy(values: NDArray[np.floating]) -> float:
    """Return the sum of the squares, in float64."""
    return float(_tile_energy(values).sum())


def relative_error(squared_error: float, exact_energy: float) -> float:
    """Return |error| / |exact| from their squares. A NaN in the result counts as infinite."""
    if math.isnan(squared_error) or exact_energy == 0:
        return 0.0 if squared_error == 0 else math.inf
    return math.sqrt(squared_error / exact_energy)


def _same_bits(one: Floats, other: Floats) -> bool:
    bits = f"u{one.itemsize}"
    return one.dtype == other.dtype and np.array_equal(one.view(bits), other.view(bits))


def _tile_energy(values: Floats) -> Doubles:
    return _tile_energy_of(lambda block: block, values)


def _tile_energy_of(function: Callable[..., Floats], *arrays: Floats) -> Doubles:
    """Return each tile's sum of the squares of an elementwise function of the arrays."""
    energies = [np.zeros(0)]
    for start in range(0, arrays[0].size, _BLOCK):
        values = function(*(array[start : start + _BLOCK] for array in arrays))
        # Not a dot product: BLAS would leave threads spinning while the next case is timed.
        squares = np.square(values, dtype=np.float64)
        energies.append(np.add.reduceat(squares, np.arange(0, values.size, TILE)))
    return np.concatenate(energies)


def _difference(one: Floats, other: Floats) -> Doubles:
    return np.asarray(np.subtract(widened(one), other, dtype=np.float64))


def _sum_of_magnitudes(*arrays: Floats) -> Doubles:
    return sum(map(np.abs, arrays), np.zeros(arrays[0].size))


@functools.cache
def _gaussian_noise(codec: str) -> float:
    values = Gaussian().values(0, 0, TILE).clip(-3, 3)  # within the range of every plain cast
    errors = lpcoll.quantize(values, codec) - values
    return energy(errors) / energy(values)


def _ceiling(codec: str) -> float:
    """Return more than any sound rounding of Gaussian values loses, from the format alone."""
    return min(1.5, 2.0 ** (2 - traits(codec).significant_bits))
