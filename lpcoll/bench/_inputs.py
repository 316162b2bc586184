"""The ranks' inputs. Any rank can make any part of another's, so none is ever sent."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lpcoll.bench import _gradients
from lpcoll.bench._dtypes import FLOAT32, Dtype, widened
from lpcoll.bench._flags import UsageError

Floats = NDArray[Any]  # of a Dtype

TENSORS_FORMAT = 1


class Inputs(Protocol):
    """An endless array for each rank."""

    name: str

    def values(self, rank: int, start: int, stop: int) -> Floats:
        """Return a new array with a part of one rank's input."""


class Gaussian:
    """Independent standard normal values, the same in every run."""

    name = "Gaussian"
    _RUN = 4096  # each run of values has a seed of its own, so that a part costs only its length

    def __init__(self, dtype: Dtype = FLOAT32) -> None:
        self._type = dtype.numpy

    def values(self, rank: int, start: int, stop: int) -> Floats:
        first = start // self._RUN
        runs = np.empty((-(-stop // self._RUN) - first, self._RUN), np.float32)
        for index, run in enumerate(runs, first):
            np.random.default_rng([rank, index]).standard_normal(dtype=np.float32, out=run)
        skipped = first * self._RUN
        return runs.ravel()[start - skipped : stop - skipped].astype(self._type, copy=False)


class Recorded:
    """Saved gradients, a row a rank. Rows repeat for more ranks, and values for longer arrays."""

    def __init__(
        self, paths: str | Sequence[str], dtype: Dtype = FLOAT32, stacked: bool | None = None
    ) -> None:
        names = [paths] if isinstance(paths, str) else paths
        self.name = ",".join(names)
        self._type = dtype.numpy
        gradients = _gradients.read(_gradients.files_of(names), stacked)
        self._array, self.tensors, self.notes = gradients.rows, gradients.tensors, gradients.notes
        self.rows: int = self._array.shape[0]
        self.count: int = self._array.shape[1]

    def values(self, rank: int, start: int, stop: int) -> Floats:
        row = self._array[rank % self.rows]
        part = row[start:stop] if stop <= self.count else row[np.arange(start, stop) % self.count]
        with np.errstate(over="ignore"):
            values = np.array(part, self._type)
        finite = np.isfinite(widened(values))
        if not finite.all():
            index = (start + finite.argmin()) % self.count
            tensor = "".join(f", in {n}" for n, at in self.tensors if at.start <= index < at.stop)
            raise UsageError(
                f"row {rank % self.rows} of {self.name} holds an Inf, a NaN or a value beyond "
                f"{self._type.name}{tensor}: errors can only be measured on finite inputs"
            )
        return values


def read_tensors(path: str, count: int) -> list[tuple[str, slice]]:
    """Return the name and place of each tensor in a row of `count` values."""
    try:
        document = json.loads(Path(path).read_bytes())
        version = _whole_number(document["format"], "the format")
        if version != TENSORS_FORMAT:
            raise UsageError(
                f"{path} has format version {version}, and this release reads version "
                f"{TENSORS_FORMAT}{'; upgrade lpcoll' * (version > TENSORS_FORMAT)}"
            )
        names = [str(tensor["name"]) for tensor in document["tensors"]]
        counts = [_whole_number(t["count"], f"{t['name']}'s count") for t in document["tensors"]]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        example = {"format": TENSORS_FORMAT, "tensors": [{"name": "weight", "count": count}]}
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(f"{path} must be JSON such as {json.dumps(example)} ({cause})") from None
    if sum(counts) != count:
        raise UsageError(f"the tensors of {path} have {sum(counts)} values, and a row has {count}")
    edges = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [(name, slice(*edge)) for name, edge in zip(names, edges, strict=True)]


def _whole_number(value: object, what: str) -> int:
    """np.prod of an empty shape is 1.0, so a count may have a point."""
    digits = str(value).removesuffix(".0")
    if not digits.isdecimal():
        raise ValueError(f"{what} is {json.dumps(value)}, not a whole number")
    return int(digits)
