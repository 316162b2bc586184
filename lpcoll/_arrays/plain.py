"""Tells the shortcut in binding/ which arrays are plain: on the host, and usable as they lie."""

import sys
from typing import Any

import numpy as np

from lpcoll._arrays.dlpack import has_memory
from lpcoll._arrays.dtypes import DTYPES
from lpcoll._arrays.host import NUMPY_DTYPES

_COMPLEX = (DTYPES["complex64"], DTYPES["complex128"])

# Of torch, once a tensor has shown that it is there.
_strided: object = None
_tensor_types: set[type] = set()
_tensor_dtypes: dict[object, int] = {}


def read_dtype(dtype: np.dtype[Any]) -> int | None:
    """Return the core's code for a dtype of NumPy's or ml_dtypes', if arrays of it can be plain."""
    if dtype in NUMPY_DTYPES:
        return NUMPY_DTYPES[dtype]
    return DTYPES.get(dtype.name) if dtype.isnative else None


def read_tensor(x: Any) -> tuple[int, int, int, object] | None:
    """Return the address, count, dtype and storage of `x`, if it is a plain torch tensor."""
    if type(x) not in _tensor_types and not _learn_tensor_type(type(x)):
        return None
    dtype = _tensor_dtypes.get(x.dtype)
    if dtype is None or not x.is_cpu or x.layout is not _strided or x.is_nested:
        return None
    if not x.is_contiguous() or x.is_neg() or (dtype in _COMPLEX and x.is_conj()):
        return None
    address, count = x.data_ptr(), x.numel()
    if count and not has_memory(x, address, count):
        return None
    return address, count, dtype, x.untyped_storage()


def _learn_tensor_type(kind: type) -> bool:
    """A subclass may have any behaviour, so it is not plain."""
    global _strided
    if kind.__name__ not in ("Tensor", "Parameter") or not (torch := sys.modules.get("torch")):
        return False
    if kind not in (torch.Tensor, torch.nn.Parameter):
        return False
    _strided = torch.strided
    _tensor_dtypes.update(
        {getattr(torch, name): code for name, code in DTYPES.items() if hasattr(torch, name)}
    )
    _tensor_types.add(kind)
    return True
