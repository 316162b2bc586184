"""The model's side: this rank's weights, or its shards of them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def mesh_of(tensor: Tensor) -> Any:
    """Return a DTensor's mesh, or None. If DTensor has not been imported, there are none."""
    module = sys.modules.get("torch.distributed.tensor")
    return tensor.device_mesh if module and isinstance(tensor, module.DTensor) else None


def local(parameter: Any) -> Tensor:
    """Return the memory that this rank holds. FSDP2 may move it, so it is not to be kept."""
    values: Tensor = parameter.detach()
    return values if mesh_of(parameter) is None else parameter.detach().to_local()


def host_copy(parameter: Tensor) -> Tensor:
    """Return a copy in at least float32, in which updates too small for 16 bits still add up."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return local(parameter).to("cpu", dtype, copy=True)


def are_trained(parameters: Sequence[Tensor]) -> list[bool]:
    """Tell trained weights from buffers and frozen ones. If all are detached, all count."""
    detached = not any(p.requires_grad for p in parameters)
    return [p.requires_grad or detached for p in parameters]


def place(parameter: Any) -> tuple[Any, ...]:
    """Return what is equal on ranks that hold the same part of the same tensor."""
    cuts = []
    if (mesh := mesh_of(parameter)) is not None:
        axes = zip(parameter.placements, mesh.get_coordinate(), mesh.shape, strict=True)
        cuts = [(cut.dim, at, of) for cut, at, of in axes if of > 1 and not cut.is_replicate()]
    return tuple(parameter.shape), cuts


def progress(agreed: Tensor, values: Tensor) -> Tensor:
    """Return the outer gradient: `agreed` less the `values` that training has made of it."""
    # A 16-bit weight began the round as the agreed one rounded, which was no update.
    return agreed.to(values.dtype).to(agreed.dtype) - values


def base_of(values: Mapping[int, Tensor], own: list[Tensor], theirs: list[Tensor]) -> list[Tensor]:
    """Tell from which agreed weights training has made the `values`: `own`, or clearly `theirs`.

    The latter if a rank has loaded the model of one checkpoint and not its averager. The way from
    `own` is then no progress of this round, and sending it would apply it a second time.
    """

    def squared_distance(agreed: list[Tensor]) -> float:
        return sum(float(progress(agreed[i], x).norm()) ** 2 for i, x in values.items())

    return theirs if 4 * squared_distance(theirs) < squared_distance(own) else own


def rebase(parameter: Tensor, old: Tensor, new: Tensor) -> None:
    """Give a parameter the values `new`, plus what training has added to it since it was `old`."""
    values = local(parameter)
    old, new = (x.to(values.device, values.dtype).to(new.dtype) for x in (old, new))
    values.copy_(new + (values - old))


def fragments_of(parameters: Sequence[Tensor], count: int) -> list[list[int]]:
    """Deal the tensors' indices out to fragments of about equal size, the largest first."""
    fragments: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    for index in sorted(range(len(parameters)), key=lambda i: -parameters[i].numel()):
        smallest = sizes.index(min(sizes))
        fragments[smallest].append(index)
        sizes[smallest] += max(parameters[index].numel(), 1)
    return [sorted(fragment) for fragment in fragments]
