"""The types of array that the benchmark takes."""

import argparse
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpcoll.bench._flags import require, word


@dataclass(frozen=True)
class Dtype:
    """A floating-point type."""

    name: str
    itemsize: int
    roundoff: float  # the largest relative error of one rounding
    underflow: float  # the largest absolute error of one among the subnormal numbers
    aliases: tuple[str, ...]

    @property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's type. It has no bfloat16 of its own."""
        if self.name != "bfloat16":
            return np.dtype(self.name)
        ml_dtypes = require("ml_dtypes", "--dtype bfloat16", "ml_dtypes (`pip install ml_dtypes`)")
        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16

    @property
    def wide(self) -> "Dtype":
        """The type in which lpcoll adds such values."""
        return FLOAT32 if self.itemsize < FLOAT32.itemsize else self


FLOAT32 = Dtype("float32", 4, 2.0**-24, 2.0**-150, ("fp32", "f32", "float", "single"))
BFLOAT16 = Dtype("bfloat16", 2, 2.0**-8, 2.0**-134, ("bf16", "bfloat"))
FLOAT16 = Dtype("float16", 2, 2.0**-11, 2.0**-25, ("fp16", "f16", "half"))
FLOAT64 = Dtype("float64", 8, 2.0**-53, 0.0, ("fp64", "f64", "double"))
DTYPES = {dtype.name: dtype for dtype in (FLOAT32, BFLOAT16, FLOAT16, FLOAT64)}


def widened(values: NDArray[Any]) -> NDArray[Any]:
    """Return the same values in a type that NumPy computes with quickly."""
    return values.astype(np.float32) if values.itemsize < FLOAT32.itemsize else values


def add_dtype_flag(parser: argparse.ArgumentParser, of_what: str) -> None:
    """Add --dtype."""
    parser.add_argument(
        "--dtype",
        type=_parse_dtype,
        default=FLOAT32.name,
        metavar="NAME",
        help=f"of the {of_what}: one of {', '.join(DTYPES)} (%(default)s)",
    )


def _parse_dtype(text: str) -> Dtype:
    name = word(text).rpartition(".")[2]  # as in torch.bfloat16
    for dtype in DTYPES.values():
        if name in (dtype.name, *dtype.aliases):
            return dtype
    raise argparse.ArgumentTypeError(f"unknown dtype {text!r}: choose of {', '.join(DTYPES)}")
