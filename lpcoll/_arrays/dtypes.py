"""The core's dtypes, by name and as NumPy stores them."""

from typing import Any

import numpy as np
from _lpcoll import lib

REDUCIBLE = (
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
)
FLOAT8 = (
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e5m3fnu", "float8_e8m0fnu"),
)
DTYPES: dict[str, int] = {
    name: getattr(lib, f"LPCOLL_{name.upper()}") for name in REDUCIBLE + FLOAT8
}
DTYPE_NAMES = {code: name for name, code in DTYPES.items()}

STORED_AS = {"bfloat16": "uint16", **dict.fromkeys(FLOAT8, "uint8")}
"""The types that NumPy lacks without ml_dtypes, and the integers that hold their bits."""


def dtype_code(name: str) -> int:
    """Return the core's code for a dtype's name."""
    if name not in DTYPES:
        raise TypeError(
            f"arrays of {name} are not supported; use one of {', '.join(REDUCIBLE)}, or, only to "
            "move it, a float8 type"
        )
    return DTYPES[name]


def storage_dtype(dtype: int) -> np.dtype[Any]:
    """Return the type of NumPy's own that holds one of the core's dtypes."""
    name = DTYPE_NAMES[dtype]
    return np.dtype(STORED_AS.get(name, name))


def numpy_dtype(dtype: int) -> np.dtype[Any]:
    """Return the NumPy type that a user expects for one of the core's dtypes."""
    name = DTYPE_NAMES[dtype]
    if name not in STORED_AS:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(f"a NumPy array of {name} needs the ml_dtypes package") from None
    extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return extension
