"""Keeps meshes apart whose groups differ in what they round.

torch compares meshes by their ranks and names alone, and DTensor caches the mesh of an operator's
result. So a tensor on an exact mesh would move to an equal one that is lossy, or the reverse.
"""

import functools
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from lpcoll.torch._backend.options import lossy_collectives

_equal_to_torch = dist.DeviceMesh.__eq__


def compare_meshes_by_codec() -> None:
    """Only a process that has a group with a codec needs this."""
    dist.DeviceMesh.__eq__ = _equal


@functools.wraps(_equal_to_torch)
def _equal(mesh: Any, other: Any) -> bool:
    if mesh is other or not _equal_to_torch(mesh, other):
        return mesh is other
    # A mesh has no groups on a rank outside it.
    groups = (getattr(each, "_dim_group_names", ()) for each in (mesh, other))
    return all(a == b or _rounding(a) == _rounding(b) for a, b in zip(*groups, strict=False))


def _rounding(group_name: str) -> tuple[Any, frozenset[str]] | None:
    try:
        options = getattr(c10d._resolve_process_group(group_name), "pg_options", {})
    except RuntimeError:  # it was destroyed
        return None
    return (options["codec"], lossy_collectives(options)) if "codec" in options else None
