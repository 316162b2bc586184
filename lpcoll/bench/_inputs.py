"""The ranks' inputs. Any rank can make any part of another's, so none is ever sent."""

import itertools
import json
import operator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lpcoll.bench._dtypes import FLOAT32, Dtype, widened
from lpcoll.bench._flags import UsageError

Floats = NDArray[Any]  # of a Dtype

TENSORS_FORMAT = 1
_WANTED = "a .npy file of floats with shape [ranks, n]"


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
    """The rows of a .npy file. Rows repeat for more ranks, and values for longer arrays."""

    def __init__(self, path: str, dtype: Dtype = FLOAT32) -> None:
        self.name = path
        self._type = dtype.numpy
        self._array = _open(path)
        self.rows: int = self._array.shape[0]
        self.count: int = self._array.shape[1]

    def values(self, rank: int, start: int, stop: int) -> Floats:
        row = self._array[rank % self.rows]
        part = row[start:stop] if stop <= self.count else row[np.arange(start, stop) % self.count]
        with np.errstate(over="ignore"):
            values = np.array(part, self._type)
        if not np.isfinite(widened(values)).all():
            raise UsageError(
                f"row {rank % self.rows} of {self.name} holds an Inf, a NaN or a value beyond "
                f"{self._type.name}: errors can only be measured on finite inputs"
            )
        return values


def _open(path: str) -> NDArray[np.floating]:
    try:
        array: NDArray[np.floating] = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError) as error:
        raise UsageError(f"{path} is not {_WANTED} ({error})") from None
    if array.dtype.kind != "f" or array.ndim != 2 or array.size == 0:
        hint = ": use x[None] to give every rank the same row" if array.ndim == 1 else ""
        found = f"{array.dtype} with shape {list(array.shape)}"
        raise UsageError(f"{path} holds {found}, and must be {_WANTED}{hint}")
    return array


def read_tensors(path: str, count: int) -> list[tuple[str, slice]]:
    """Return the name and place of each tensor in a row of `count` values."""
    try:
        document = json.loads(Path(path).read_bytes())
        version = document["format"]
        if version > TENSORS_FORMAT:
            raise UsageError(
                f"{path} has format version {version}, and this release reads version "
                f"{TENSORS_FORMAT}; upgrade lpcoll"
            )
        names = [str(tensor["name"]) for tensor in document["tensors"]]
        counts = [operator.index(tensor["count"]) for tensor in document["tensors"]]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        version = None
    if version != TENSORS_FORMAT or min(counts, default=0) < 0:
        example = {"format": TENSORS_FORMAT, "tensors": [{"name": "weight", "count": count}]}
        raise UsageError(f"{path} must be JSON such as {json.dumps(example)}")
    if sum(counts) != count:
        raise UsageError(f"the tensors of {path} have {sum(counts)} values, and a row has {count}")
    edges = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [(name, slice(*edge)) for name, edge in zip(names, edges, strict=True)]
