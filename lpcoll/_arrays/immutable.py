"""Arrays that must not be written, though the protocol that describes them may not say so.

DLPack before 1.0 has no flag for it, and is all that some libraries offer for bfloat16.
"""

import sys
from typing import Any

import numpy as np
from _lpcoll import lib

from lpcoll._arrays.cuda.producers import is_cupy_array
from lpcoll._arrays.host import is_torch_tensor

_IMMUTABLE_TYPES = (("jax", "Array"), ("tensorflow", "Tensor"))
_INTERFACES = ("__array_interface__", "__cuda_array_interface__")


def is_immutable(x: Any) -> bool:
    """Tell whether `x` is read-only by its type, or by any other protocol that it has."""
    is_read_directly = isinstance(x, np.ndarray) or is_torch_tensor(x) or is_cupy_array(x)
    if is_read_directly or not hasattr(x, "__dlpack__"):
        return False
    for module, name in _IMMUTABLE_TYPES:
        if isinstance(x, getattr(sys.modules.get(module), name, ())):
            return True
    for name in _INTERFACES:
        data = (getattr(x, name, None) or {}).get("data")
        if isinstance(data, tuple):
            return bool(data[1])
    if hasattr(x, "__array__") and x.__dlpack_device__()[0] == lib.DL_CPU:
        try:
            return not np.asarray(x).flags.writeable
        except (TypeError, ValueError, RuntimeError):  # as for a dtype that NumPy lacks
            return False
    return False
