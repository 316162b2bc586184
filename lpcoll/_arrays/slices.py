"""Slices that lie apart, as in torch's lists of tensors, for the core to use without a copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from _lpcoll import ffi

from lpcoll._arrays.plain import read_tensor


class Slices(NamedTuple):
    """Stands for an array of a collective: one tensor for each rank, or one that is a slice."""

    pointers: Any
    counts: Sequence[int]
    dtype: int
    storages: Sequence[object]


def slices_of(tensors: Sequence[Any]) -> Slices | None:
    """Return None unless they are all plain torch tensors of one dtype."""
    plain = [*filter(None, map(read_tensor, tensors))]
    if not plain or len(plain) < len(tensors):
        return None
    addresses, counts, dtypes, storages = zip(*plain, strict=True)
    if len(set(dtypes)) > 1:
        return None
    pointers = ffi.new("void *[]", [ffi.cast("void *", address) for address in addresses])
    return Slices(pointers, counts, dtypes[0], storages)
