"""One collective of torch's, as calls of the core and the copies around them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lpcoll._communicator import Communicator
from lpcoll._request import Request
from lpcoll.torch._common.reductions import Fold
from lpcoll.torch._common.work import copy_into

Tensors = Sequence[Tensor]


class Operation:
    """Blocks if torch's options allow it, and otherwise gathers requests."""

    def __init__(self, comm: Communicator, opts: Any) -> None:
        self.comm = comm
        self.blocking = not getattr(opts, "asyncOp", True)
        self.requests: list[Request] = []
        self.afterwards: list[Callable[[], None]] = []

    def call(self, collective: str, *arguments: Any, **options: Any) -> None:
        """Run or start a collective of the core. The blocking form saves a change of thread."""
        if self.blocking:
            getattr(self.comm, collective)(*arguments, **options)
        else:
            self.requests.append(getattr(self.comm, f"i{collective}")(*arguments, **options))

    def move(self, collective: str, *arguments: Any, **options: Any) -> None:
        """Like `call`, for one that only moves data. That may be weights, so it is always exact."""
        self.call(collective, *map(movable, arguments), codec="exact", **options)

    def staging_for(self, outputs: Tensors, like: Tensor) -> Tensor:
        """Return one flat tensor, which is dealt out to `outputs` afterwards."""
        check_dtypes(outputs, like)
        flat = like.new_empty(sum(counts(outputs)))
        for output, part in zip(outputs, flat.split(counts(outputs)), strict=True):
            self.afterwards.append(functools.partial(copy_into, output, part))
        return flat

    def fold(self, collective: str, x: Tensor, output: Tensor | None, function: Fold) -> None:
        """Bring every rank's part here with `collective`, and combine them into `output`."""
        parts = x.new_empty(self.comm.size, (x if output is None else output).numel())
        self.move(collective, x, parts)
        if output is not None:
            self.afterwards.append(lambda: copy_into(output, functools.reduce(function, parts)))


def movable(argument: Any) -> Any:
    """The core has no 8-bit floats, but can move their bytes."""
    if isinstance(argument, Tensor) and argument.itemsize == 1 and argument.is_floating_point():
        return argument.view(torch.uint8)
    return argument


def counts(tensors: Tensors) -> list[int]:
    """Return the number of elements of each."""
    return [tensor.numel() for tensor in tensors]


def joined(tensors: Tensors) -> Tensor:
    """Return all elements, end to end."""
    check_dtypes(tensors, tensors[0])
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def check_dtypes(tensors: Tensors, like: Tensor) -> None:
    """Refuse what a copy would silently convert."""
    if any(tensor.dtype != like.dtype for tensor in tensors):
        raise TypeError(f"all tensors of the call must be {like.dtype}")


def check_counts(tensors: Tensors, like: Tensor) -> None:
    """Refuse uneven parts, which the core cannot see once they are joined."""
    if set(counts(tensors)) != {like.numel()}:
        raise ValueError(f"the list has {counts(tensors)} elements; each needs {like.numel()}")
