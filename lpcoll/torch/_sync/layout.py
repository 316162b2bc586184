"""The names, shapes and dtypes of a set of tensors, and how two such layouts differ."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch

from lpcoll.torch._sync.tensors import Tensors, plain_names

Dtypes: TypeAlias = torch.dtype | Mapping[str, torch.dtype] | None

_MOST_LISTED = 50


class Spec(NamedTuple):
    """What two tensors of one name must share."""

    dtype: str  # as torch names it
    shape: tuple[int, ...]


Layout = dict[str, Spec]


def layout_of(tensors: Tensors) -> Layout:
    """Return each tensor's dtype and shape."""
    return {name: Spec(_name_of(x.dtype), tuple(x.shape)) for name, x in tensors.items()}


def narrowed(layout: Layout, dtypes: Dtypes) -> Layout:
    """Return the layout with the dtypes that `WeightSync` was told to round float32 to."""
    if dtypes is None:
        return layout
    if not isinstance(dtypes, Mapping):
        rounded = _narrow_name(dtypes)
        return {
            name: spec._replace(dtype=rounded) if spec.dtype == "float32" else spec
            for name, spec in layout.items()
        }
    result = dict(layout)
    for name, dtype in dtypes.items():
        name = name if name in layout else plain_names([name])[0]
        if name not in layout:
            raise ValueError(f"dtype names {name}, which is not among the model's tensors")
        if _name_of(dtype) != layout[name].dtype:
            if layout[name].dtype != "float32":
                raise ValueError(f"only float32 is rounded, and {name} is {layout[name].dtype}")
            result[name] = layout[name]._replace(dtype=_narrow_name(dtype))
    return result


def as_held(layout: Layout, held: Layout) -> Layout:
    """Return the root's layout, with bfloat16 for the float32 tensors that a worker holds so."""
    return {
        name: held[name]
        if spec.dtype == "float32" and held.get(name) == Spec("bfloat16", spec.shape)
        else spec
        for name, spec in layout.items()
    }


def differences(ours: Layout, here: str, theirs: Layout, there: str) -> list[str]:
    """Return a line for each mismatch. `here` and `there` are places, such as "on rank 1"."""
    lines = [f"{name} is {here}, but not {there}" for name in ours if name not in theirs]
    lines += [f"{name} is {there}, but not {here}" for name in theirs if name not in ours]
    for name, spec in ours.items():
        other = theirs.get(name, spec)
        if other.shape != spec.shape:
            lines.append(f"{name} is {list(spec.shape)} {here}, but {list(other.shape)} {there}")
        if other.dtype != spec.dtype:
            lines.append(f"{name} is {spec.dtype} {here}, but {other.dtype} {there}")
    return lines


def mismatch(lines: list[str]) -> str:
    """Return the text of the error that lists them."""
    shown = lines[:_MOST_LISTED]
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown)} more")
    return "\n  ".join(["the tensors do not match:", *shown])


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _narrow_name(dtype: object) -> str:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, or a dict of them by name, not {dtype!r}")
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"float32 can be rounded to bfloat16 or float16, but not to {dtype}")
    return _name_of(dtype)
