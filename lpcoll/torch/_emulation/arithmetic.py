"""Matrix products as hardware with narrow operands and a narrow accumulator would make them."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from lpcoll._codec import Codec
from lpcoll.torch._emulation.quantizer import rounded


@dataclass(frozen=True)
class Arithmetic:
    """The formats of a layer. Its operands are stacks of passes, whose sum is the rounded value."""

    forward: Codec | None
    backward: Codec | None
    accumulator: Codec | None
    kahan: bool
    refine: int

    def operand(self, x: torch.Tensor) -> torch.Tensor:
        """Return the passes of an input or a weight. Gradients go through them unchanged."""
        return _Split.apply(x, self)

    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Multiply operands of shapes (passes, ..., M, K) and (passes, ..., K, N)."""
        return _Matmul.apply(a, b, self)

    def _passes(self, x: torch.Tensor, codec: Codec | None) -> torch.Tensor:
        left_over = x.to(torch.promote_types(x.dtype, torch.float32))
        if codec is None:
            return left_over.unsqueeze(0).clone()
        passes = []
        for _ in range(self.refine + 1):
            passes.append(rounded(left_over, codec))
            left_over = left_over - passes[-1]
        return torch.stack(passes)

    def _product(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if self.accumulator is None:
            with torch.autocast(a.device.type, enabled=False):
                return a.sum(0) @ b.sum(0)
        return sum(self._accumulate(*pair) for pair in itertools.product(a, b))

    def _accumulate(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Add the K products of each element one at a time, and round after every operation."""
        total = excess = a.new_zeros(*a.shape[:-1], b.shape[-1])
        for k in range(a.shape[-1]):
            term = rounded(a[..., k, None] * b[..., k, None, :], self.accumulator)
            if self.kahan:
                term = rounded(term - excess, self.accumulator)
            before, total = total, rounded(total + term, self.accumulator)
            if self.kahan:
                added = rounded(total - before, self.accumulator)
                excess = rounded(added - term, self.accumulator)
        return total


class _Split(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
        return arithmetic._passes(x, arithmetic.forward)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient[0], None  # all passes have the same


class _Matmul(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, a: torch.Tensor, b: torch.Tensor, arithmetic: Arithmetic
    ) -> torch.Tensor:
        context.save_for_backward(a, b)
        context.arithmetic = arithmetic
        return arithmetic._product(a, b)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b = context.saved_tensors
        arithmetic = context.arithmetic
        passes = arithmetic._passes(gradient, arithmetic.backward)
        needs_a, needs_b, _ = context.needs_input_grad
        return (
            arithmetic._product(passes, b.mT).expand_as(a) if needs_a else None,
            arithmetic._product(a.mT, passes).expand_as(b) if needs_b else None,
            None,
        )
