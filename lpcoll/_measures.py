"""Sums of squares that a call gives for each lossy array: see native/call/measures.h."""

from typing import Any

import numpy as np
from _lpcoll import ffi
from numpy.typing import NDArray

Measures = NDArray[np.float64]
"""A row for each array, with these columns."""
INPUT, PARTIAL_ERROR, RESULT_ERROR, RESULT = _COLUMNS = range(4)


def new_measures(arrays: int) -> Measures:
    """Return zeros, for a call to add to."""
    return np.zeros((arrays, len(_COLUMNS)))


def pointer_to(measures: Measures, arrays: int) -> Any:
    """Return them as the core takes them."""
    if measures.shape != (arrays, len(_COLUMNS)):
        raise ValueError(f"measures of shape {measures.shape} do not suit {arrays} arrays")
    return ffi.from_buffer("struct lp_measures[]", measures, require_writable=True)
