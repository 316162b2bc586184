"""`hvd.allreduce` with a codec."""

from collections.abc import Callable
from typing import Any

import horovod.torch as hvd
import torch

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll.horovod import _job
from lpcoll.torch._common.cuda import workplace
from lpcoll.torch._common.policy import EXACT

_communicators: dict[tuple[int, ...], Communicator] = {}


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = hvd.Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    *,
    codec: str | Codec = "exact",
) -> torch.Tensor:
    """As `hvd.allreduce`: return a new, differentiable tensor, by default the ranks' average.

    Args:
        tensor: this rank's input, which is left as it is.
        average: Horovod's older way to choose between `hvd.Average` and `hvd.Sum`.
        name: has no effect on matching: calls match in the order in which they are made.
        compression: Horovod's own, which is applied before the codec.
        op: `hvd.Average`, `Sum`, `Min`, `Max` or `Product`. `Adasum` is refused.
        prescale_factor: multiplies the input.
        postscale_factor: multiplies the result.
        process_set: the ranks that take part.
        codec: how the values travel.
    """
    _job.check_job()
    codec = Codec(codec)
    if not tensor.is_floating_point() and codec == EXACT:  # Horovod has an integer average
        scales = (prescale_factor, postscale_factor)
        return hvd.allreduce(tensor, average, name, compression, op, *scales, process_set)
    operation = _job.op_name(hvd.mpi_ops.handle_average_backwards_compatibility(op, average))
    if not process_set.included():
        raise ValueError(f"rank {hvd.rank()} is not in {process_set}, so it must not make the call")
    ranks = tuple(process_set.ranks)
    if ranks not in _communicators:
        _communicators[ranks] = _job.connect(process_set)

    def reduce(x: torch.Tensor) -> torch.Tensor:
        result = _scaled(x.to(workplace([x]), copy=True), prescale_factor)
        _communicators[ranks].allreduce(result, op=operation, codec=codec)
        return _scaled(result, postscale_factor).to(x.device)

    compressed, context = compression.compress(tensor)
    return compression.decompress(_Reduce.apply(compressed, reduce), context)


def _scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x if factor == 1 else x.mul_(factor)


class _Reduce(torch.autograd.Function):  # type: ignore[misc]
    """A reduction whose gradient is the same reduction of the gradients."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, reduce: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        context.reduce = reduce
        return reduce(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Reduce.apply(gradient, context.reduce), None
