"""Rounding tensors to a format, in forward and in backward."""

from typing import Any

import torch

from lpcoll._codec import Codec, quantize, reseeded, traits
from lpcoll.torch._common.cuda import workplace


def optional_codec(codec: str | Codec | None) -> Codec | None:
    """Check a codec now, and not in the middle of training."""
    return None if codec is None else Codec(codec)


def rounded(x: torch.Tensor, codec: Codec | None) -> torch.Tensor:
    """Return a new tensor: `x` in the format of `codec`. Autograd does not see through it."""
    if codec is None:
        return x.clone()
    return quantize(x.detach().to(workplace([x])), _with_new_seed(codec)).to(x.device)


def _with_new_seed(codec: Codec) -> Codec:
    """Random rounding is unbiased only with new numbers each time. Like dropout, use torch's."""
    if not traits(codec).is_random:
        return codec
    return reseeded(codec, int(torch.randint(2**31, (), device="cpu")))


class _Round(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, forward: Codec | None, backward: Codec | None
    ) -> torch.Tensor:
        context.codec = backward
        return rounded(x, forward)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Round.apply(gradient, context.codec, None), None, None


class Quantizer(torch.nn.Module):  # type: ignore[misc]
    """Rounds its input to `forward`, and the gradient that passes back through it to `backward`.

    The gradient of rounding is taken to be 1.

    Args:
        forward: the codec of the input; None leaves it as it is.
        backward: the codec of the gradient; None leaves it as it is.
    """

    def __init__(
        self, forward: str | Codec | None = None, backward: str | Codec | None = None
    ) -> None:
        super().__init__()
        self._forward, self._backward = optional_codec(forward), optional_codec(backward)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return `x` rounded."""
        return _Round.apply(x, self._forward, self._backward)

    def extra_repr(self) -> str:
        """Name the formats when the model is printed."""
        return f"forward={self._forward}, backward={self._backward}"
