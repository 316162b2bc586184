"""Linear and convolution layers that compute in any format."""

import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from lpcoll._codec import Codec
from lpcoll.torch._common.arguments import checked_count
from lpcoll.torch._emulation.arithmetic import Arithmetic
from lpcoll.torch._emulation.quantizer import optional_codec


def emulate(
    model: nn.Module,
    forward: str | Codec | None = None,
    backward: str | Codec | None = None,
    *,
    accumulator: str | Codec | None = None,
    kahan: bool = False,
    refine: int = 0,
) -> nn.Module:
    """Make a Linear or Conv layer, or all those in a model, compute in narrow formats.

    The model is changed in place and returned; its parameters and `state_dict` stay as they are.
    A later call replaces the formats of the layers that it reaches.

    Args:
        model: a layer, or a model that has such layers.
        forward: the codec of inputs and weights; None leaves them as they are.
        backward: the codec of the gradient of a layer's output.
        accumulator: the codec of every product and partial sum, such as "e5m10:scale=none".
        kahan: compensate the accumulator's rounding by Kahan's method, in its own format.
        refine: further passes for each operand, each of which rounds what is still left over.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if kahan and accumulator is None:
        raise ValueError("kahan needs an accumulator, such as accumulator='e5m10:scale=none'")
    arithmetic = Arithmetic(
        optional_codec(forward),
        optional_codec(backward),
        optional_codec(accumulator),
        kahan,
        checked_count("refine", refine),
    )
    layers = [m for m in model.modules() if type(m) in _EMULATED or isinstance(m, _Emulated)]
    if not layers:
        raise ValueError(
            f"this {type(model).__name__} has no Linear, Conv1d, Conv2d or Conv3d layer; "
            "put a Quantizer around other layers"
        )
    for layer in layers:
        if not isinstance(layer, _Emulated):
            layer.__class__ = _EMULATED[type(layer)]
            layer.register_forward_pre_hook(_prevent_fusion)
        layer._arithmetic = arithmetic
    _warn_of_subclasses(model)
    return model


def _warn_of_subclasses(model: nn.Module) -> None:
    skipped = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, tuple(_EMULATED)) and not isinstance(layer, _Emulated)
    ]
    if skipped:
        warnings.warn(
            "subclasses of Linear and Conv, such as MultiheadAttention's projection, keep their "
            f"own arithmetic: {', '.join(skipped)}",
            stacklevel=3,
        )


def _prevent_fusion(*_: object) -> None:
    """In inference, TransformerEncoderLayer bypasses its Linear layers unless they have hooks."""


class _Emulated(nn.Module):  # type: ignore[misc]
    _arithmetic: Arithmetic

    def __getstate__(self) -> dict[str, Any]:
        """Leave out all that a pickle would name by a private path."""
        hooks = self._forward_pre_hooks.items()
        return {
            **super().__getstate__(),
            "_arithmetic": dict(vars(self._arithmetic)),
            "_forward_pre_hooks": OrderedDict(
                (key, None if hook is _prevent_fusion else hook) for key, hook in hooks
            ),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state["_arithmetic"], dict):  # old pickles hold the object itself
            self._arithmetic = Arithmetic(**state["_arithmetic"])
        hooks = self._forward_pre_hooks
        hooks.update({key: _prevent_fusion for key, hook in hooks.items() if hook is None})

    def extra_repr(self) -> str:
        formats = (f"{key}={value}" for key, value in vars(self._arithmetic).items() if value)
        return ", ".join([super().extra_repr(), *formats])

    def _multiply(self, rows: torch.Tensor, groups: int) -> torch.Tensor:
        """Turn passes of shape (passes, M, groups · K) into the output, of shape (M, N)."""
        weight = self._arithmetic.operand(self.weight).flatten(2).unflatten(1, (groups, -1))
        rows = rows.unflatten(2, (groups, -1)).transpose(1, 2)
        output = self._arithmetic.matmul(rows, weight.mT).transpose(0, 1).flatten(1)
        return output if self.bias is None else output + self.bias


class EmulatedLinear(_Emulated, nn.Linear):  # type: ignore[misc]
    """What `emulate` makes of a Linear layer."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Take and return what Linear does."""
        rows = self._arithmetic.operand(input.unsqueeze(0).flatten(0, -2))
        output = self._multiply(rows, groups=1)
        return output.reshape(*input.shape[:-1], self.out_features).to(input.dtype)


class _EmulatedConv(_Emulated):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Take and return what Conv does, as one product of its patches with the weight."""
        axes = len(self.kernel_size)
        if input.dim() == axes + 1:
            return self.forward(input.unsqueeze(0)).squeeze(0)
        passes = self._arithmetic.operand(input)
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        patches = nn.functional.pad(
            passes.flatten(0, 1), self._reversed_padding_repeated_twice, mode
        )
        geometry = zip(self.kernel_size, self.stride, self.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(geometry, start=2):
            patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        positions = patches.shape[2 : 2 + axes]
        rows = patches.movedim(1, 1 + axes).flatten(1 + axes).flatten(0, axes)
        output = self._multiply(rows.unflatten(0, (len(passes), -1)), self.groups)
        output = output.reshape(len(input), *positions, self.out_channels)
        return output.movedim(-1, 1).contiguous().to(input.dtype)


class EmulatedConv1d(_EmulatedConv, nn.Conv1d):  # type: ignore[misc]
    """What `emulate` makes of a Conv1d layer."""


class EmulatedConv2d(_EmulatedConv, nn.Conv2d):  # type: ignore[misc]
    """What `emulate` makes of a Conv2d layer."""


class EmulatedConv3d(_EmulatedConv, nn.Conv3d):  # type: ignore[misc]
    """What `emulate` makes of a Conv3d layer."""


_EMULATED = {
    nn.Linear: EmulatedLinear,
    nn.Conv1d: EmulatedConv1d,
    nn.Conv2d: EmulatedConv2d,
    nn.Conv3d: EmulatedConv3d,
}
