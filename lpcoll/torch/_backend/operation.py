"""One collective of torch's, as calls of the core and the copies around them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lpcoll._arrays.slices import slices_of
from lpcoll._communicator import Communicator
from lpcoll._request import Request
from lpcoll.torch._common.reductions import Fold, core_op
from lpcoll.torch._common.work import copy_into

Tensors = Sequence[Tensor]


class Operation:
    """Makes its calls at once if it is `blocking`, and otherwise gathers their requests.

    The communicator's codec applies if it is `lossy`. The core then keeps small arrays, integers,
    float8 and ops other than sums exact.
    """

    def __init__(self, comm: Communicator, blocking: bool, lossy: bool) -> None:
        self.comm = comm
        self.blocking = blocking
        self.codec = None if lossy else "exact"
        self.requests: list[Request] = []
        self.afterwards: list[Callable[[], None]] = []

    def call(self, collective: str, *arguments: Any, **options: Any) -> None:
        """Run or start a call of the core that computes nothing."""
        self._submit(collective, map(_float4_as_bytes, arguments), options)

    def move(self, collective: str, *arguments: Any, **options: Any) -> None:
        """Like `call`, for a collective that takes a codec."""
        self.call(collective, *arguments, codec=self.codec, **options)

    def reduce(self, collective: str, *arguments: Any, op: Any, **options: Any) -> None:
        """Run or start a reduction by one of torch's ops."""
        self._submit(collective, arguments, {"op": core_op(op), "codec": self.codec, **options})

    def try_unstaged(
        self, collective: str, inputs: Tensors, outputs: Tensors, **options: Any
    ) -> bool:
        """Make a call on lists of tensors as they lie, and return whether the core took it."""
        x, out = slices_of(inputs), slices_of(outputs)
        if not (x and out):
            return False
        try:
            self._submit(collective, (x, out), options)
        except ValueError:  # tensors that overlap may do once they are staged; other faults recur
            return False
        return True

    def _submit(self, collective: str, arguments: Iterable[Any], options: dict[str, Any]) -> None:
        if self.blocking:  # which saves a change of thread
            getattr(self.comm, collective)(*arguments, **options)
        else:
            self.requests.append(getattr(self.comm, f"i{collective}")(*arguments, **options))

    def copy_afterwards(self, target: Tensor, source: Tensor) -> None:
        """Copy once the calls have finished."""
        self.afterwards.append(functools.partial(copy_into, target, source))

    def one_per_rank(self, entries: Sequence[Any]) -> list[Any]:
        """Refuse a list of any other length."""
        if len(entries) != self.comm.size:
            raise ValueError(
                f"the list has {len(entries)} entries; give one for each of {self.comm.size} ranks"
            )
        return list(entries)

    def staging_for(self, outputs: Tensors, like: Tensor) -> Tensor:
        """Return one flat tensor, which is dealt out to `outputs` afterwards."""
        check_dtypes(outputs, like)
        flat = like.new_empty(sum(counts(outputs)))
        for output, part in zip(outputs, flat.split(counts(outputs)), strict=True):
            self.copy_afterwards(output, part)
        return flat

    def fold(self, collective: str, x: Tensor, output: Tensor | None, function: Fold) -> None:
        """Bring every rank's part here with `collective`, and combine them into `output`."""
        parts = x.new_empty(self.comm.size, (x if output is None else output).numel())
        self.move(collective, x, parts)
        if output is not None:
            self.afterwards.append(lambda: copy_into(output, functools.reduce(function, parts)))


def _float4_as_bytes(argument: Any) -> Any:
    """The core has no dtype for pairs of 4-bit floats."""
    if isinstance(argument, Tensor) and argument.dtype is torch.float4_e2m1fn_x2:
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
