"""The core's dtypes, by name and as NumPy stores them."""

from typing import Any

import numpy as np
from _lpcoll import lib

DTYPES: dict[str, int] = {
    name: getattr(lib, f"LPCOLL_{name.upper()}")
    for name in (
        *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
    )
}
DTYPE_NAMES = {code: name for name, code in DTYPES.items()}


def dtype_code(name: str) -> int:
    """Return the core's code for a dtype's name."""
    if name not in DTYPES:
        raise TypeError(f"arrays of {name} are not supported; use one of {', '.join(DTYPES)}")
    return DTYPES[name]


def storage_dtype(dtype: int) -> np.dtype[Any]:
    """Return the NumPy type that holds one of the core's dtypes: for bfloat16, uint16."""
    return np.dtype("uint16" if dtype == lib.LPCOLL_BFLOAT16 else DTYPE_NAMES[dtype])


def numpy_dtype(dtype: int) -> np.dtype[Any]:
    """Return the NumPy type that a user expects for one of the core's dtypes."""
    if dtype != lib.LPCOLL_BFLOAT16:
        return storage_dtype(dtype)
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("a NumPy array of bfloat16 needs the ml_dtypes package") from None
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16
