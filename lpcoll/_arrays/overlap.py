"""Whether arrays share memory. The core checks dense arrays, but sees only copies of the others.

Nothing here reads an element, so the arrays may be the footprints of a GPU's.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_RUNS_PER_PAIR = 32  # sorting so many runs takes as long as testing one pair of arrays


class _Runs(NamedTuple):
    """An array's memory, as runs of adjacent bytes that are laid out along axes."""

    begin: int
    end: int
    run_bytes: int
    run_count: int
    axes: list[tuple[int, int]]  # (stride, length)
    values: NDArray[Any]

    def starts(self) -> NDArray[np.int64]:
        starts = np.array([self.begin], np.int64)
        for stride, length in self.axes:
            starts = np.add.outer(stride * np.arange(length), starts).ravel()
        return starts


def repeats_elements(values: NDArray[Any]) -> bool:
    """Tell whether two indices reach one element, as in a broadcast or a sliding window."""
    reach = values.itemsize
    for stride, length in _rising_axes(values):
        if stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def overlaps_in_part(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Tell whether two arrays share memory without being the same view of it."""
    same = a.ctypes.data == b.ctypes.data and (a.shape, a.strides) == (b.shape, b.strides)
    return not same and np.shares_memory(a, b)


def any_overlap(arrays: Iterable[NDArray[Any]]) -> bool:
    """Tell whether any two arrays, none of which repeats elements, share a byte.

    Arrays that lie apart cost one sort. Those that interleave, as the columns of a matrix do, cost
    at most a sort of their runs, of which there are no more than elements.
    """
    return any(map(_group_overlaps, _interleaved(_runs_of(x) for x in arrays if x.size)))


def _rising_axes(values: NDArray[Any]) -> list[tuple[int, int]]:
    axes = zip(values.strides, values.shape, strict=True)
    return sorted((abs(stride), length) for stride, length in axes if length > 1)


def _runs_of(values: NDArray[Any]) -> _Runs:
    begin = end = values.ctypes.data
    for stride, length in zip(values.strides, values.shape, strict=True):
        begin += min(stride, 0) * (length - 1)
        end += max(stride, 0) * (length - 1)
    run_bytes, axes = values.itemsize, _rising_axes(values)
    while axes and axes[0][0] == run_bytes:
        run_bytes *= axes.pop(0)[1]
    return _Runs(begin, end + values.itemsize, run_bytes, values.nbytes // run_bytes, axes, values)


def _interleaved(arrays: Iterable[_Runs]) -> Iterator[list[_Runs]]:
    """Divide arrays into groups whose ranges of addresses are apart."""
    group: list[_Runs] = []
    end = 0
    for array in sorted(arrays, key=lambda runs: runs.begin):
        if group and array.begin >= end:
            yield group
            group = []
        group.append(array)
        end = max(end, array.end)
    yield group


def _group_overlaps(group: list[_Runs]) -> bool:
    counts = [array.run_count for array in group]
    pairs = len(group) * (len(group) - 1) // 2
    if pairs * _RUNS_PER_PAIR <= sum(counts):
        return any(np.shares_memory(a.values, b.values) for a, b in combinations(group, 2))
    starts = np.concatenate([array.starts() for array in group])
    ends = starts + np.repeat([array.run_bytes for array in group], counts)
    starts.sort()
    ends.sort()
    return bool((starts[1:] < ends[:-1]).any())
