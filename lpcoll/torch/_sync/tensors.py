"""A model's tensors, under the names by which ranks and files match them."""

import re
import sys
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import torch

Model: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor]
Tensors = dict[str, torch.Tensor]

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
_DDP = "module."


def is_sharded(tensor: torch.Tensor) -> bool:
    """Tell without importing DTensor: if it has not been imported, there are none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def named_tensors(model: Model, *, to_write: bool = False) -> Tensors:
    """Return the tensors in the order of their names, which lack the prefixes of wrappers."""
    if isinstance(model, torch.nn.Module):
        state = model.state_dict(keep_vars=True)
        state = {name: x for name, x in state.items() if not name.endswith("_extra_state")}
    elif isinstance(model, Mapping):
        state = dict(model)
    else:
        raise TypeError(
            f"model must be a module or a dict of named tensors, not {type(model).__name__}"
        )
    if not state:
        raise ValueError("the model has no tensors")
    for name, tensor in state.items():
        _check(name, tensor)
    if to_write and isinstance(model, torch.nn.Module):
        _check_no_copies(model, state)
    tensors = dict(zip(plain_names(list(state)), state.values(), strict=True))
    return {name: tensors[name] for name in sorted(tensors)}


def plain_names(names: list[str]) -> list[str]:
    """Remove what DDP, `torch.compile` and activation checkpointing add."""
    plain = [_WRAPPERS.sub("", name) for name in names]
    while plain and all(name.startswith(_DDP) for name in plain):
        plain = [name.removeprefix(_DDP) for name in plain]
    first: dict[str, str] = {}
    for name, short in zip(names, plain, strict=True):
        if first.setdefault(short, name) != name:
            raise ValueError(f"{first[short]} and {name} are one name without wrappers' prefixes")
    return plain


def tied_names(tensors: Tensors) -> list[list[str]]:
    """Group the names that are the same view of the same memory."""
    groups: dict[Hashable, list[str]] = {}
    for name, x in tensors.items():
        # An empty shard has no address, and all of a trainer's ranks must find the same groups.
        place = id(x) if is_sharded(x) else (x.device, x.data_ptr(), x.stride())
        groups.setdefault((place, x.dtype, x.shape, x.is_conj(), x.is_neg()), []).append(name)
    return list(groups.values())


def _check(name: Any, x: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r}")
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_meta or torch.nn.parameter.is_lazy(x):
        raise ValueError(f"{name} has no values yet; materialize the model first")
    wraps_others = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if x.layout != torch.strided or x.is_quantized or x.is_nested:
        raise TypeError(f"{name} is sparse, nested or quantized; pass the dense tensors within it")
    if wraps_others and not is_sharded(x):
        raise TypeError(f"{name} is a {type(x).__name__}; pass the plain tensors within it")


def _check_no_copies(model: torch.nn.Module, state: Tensors) -> None:
    """A hook of `state_dict` may hand out a copy, and what is written there would be lost."""
    own = {id(x): x for x in (*model.parameters(), *model.buffers())}
    others = {name: x for name, x in state.items() if id(x) not in own and x.numel()}
    if not others:
        return
    storages = {x.untyped_storage().data_ptr() for x in own.values()}
    for name, x in others.items():
        if x.untyped_storage().data_ptr() not in storages:
            raise ValueError(
                f"state_dict() gives a copy of {name}, so it cannot be updated in place; pass a "
                "dict of the model's own tensors"
            )
