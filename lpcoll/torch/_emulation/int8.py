"""Matrix products on the integer units, refined by residual passes as in QuanTensor."""

import functools
import itertools
import math
import numbers
from typing import Any

import torch

_LARGEST_CODE = 127
_GAIN = 2 * _LARGEST_CODE  # a pass leaves half a step at most, which the next fills its range with
_MOST_REFINE = 7
# This many products fit an int32, also where x86 adds 128 to one operand to make it unsigned.
_MOST_TERMS = 65536
# CUDA needs more than 16 rows, and multiples of 8 for the other sizes. Tensor cores prefer 16.
_ALIGNMENT = 32


def int8_matmul(a: torch.Tensor, b: torch.Tensor, refine: int = 0) -> torch.Tensor:
    """Return about `a @ b`, from products of int8 values that are summed in int32.

    Each row of `a` and each column of `b` has a scale of its own, and one that holds an Inf or a
    NaN makes its row or column of the result NaN. Shapes broadcast as in `torch.matmul`. The
    gradients are those of `a @ b`, multiplied in the same way.

    Args:
        a: floats of shape (..., M, K) or (K,), on the CPU or a CUDA device.
        b: floats of shape (..., K, N) or (K,), on the same device.
        refine: how many more passes, from 0 to 7, quantize what is left over. Each gains 8 bits,
            up to the dtype's precision. It takes (refine + 1)² integer products.

    Raises:
        TypeError: an operand is not a dense tensor of floats, or `refine` is not an integer.
        ValueError: the shapes or devices do not suit, or `refine` is out of range.
    """
    _check(a, b, refine)
    dtype = torch.promote_types(a.dtype, b.dtype)
    left = (a if a.ndim > 1 else a[None]).to(dtype)
    right = (b if b.ndim > 1 else b[:, None]).to(dtype)
    product = _batched(left, right, int(refine))
    if a.ndim == 1:
        product = product.squeeze(-2)
    return product if b.ndim > 1 else product.squeeze(-1)


def _check(a: torch.Tensor, b: torch.Tensor, refine: int) -> None:
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    for name, x in (("a", a), ("b", b)):
        if not isinstance(x, torch.Tensor) or x.dtype not in floats:
            given = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
            raise TypeError(
                f"{name} must be a tensor of float16, bfloat16, float32 or float64, which "
                f"int8_matmul quantizes itself, not {given}"
            )
        if x.layout != torch.strided:
            raise TypeError(f"{name} must be dense, not {x.layout}: pass {name}.to_dense()")
    if not isinstance(refine, numbers.Integral) or isinstance(refine, bool):
        raise TypeError(f"refine must be an integer, not {type(refine).__name__}")
    if not 0 <= refine <= _MOST_REFINE:
        raise ValueError(f"refine must be from 0 to {_MOST_REFINE}, not {refine}")
    if a.device != b.device:
        raise ValueError(f"a and b must be on one device, not on {a.device} and {b.device}")
    batches = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if (
        0 in (a.ndim, b.ndim)
        or a.shape[-1] != b.shape[-min(b.ndim, 2)]
        or any(one != other and 1 not in (one, other) for one, other in batches)
    ):
        raise ValueError(
            f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied; they must be "
            "(..., M, K) and (..., K, N), with leading sizes that broadcast"
        )


def _batched(a: torch.Tensor, b: torch.Tensor, refine: int) -> torch.Tensor:
    if a.numel() == 0 or b.numel() == 0:
        return (a @ b).to(a.dtype)  # autocast would choose another
    if b.ndim == 2:
        return _Product.apply(a.flatten(0, -2), b, refine).unflatten(0, a.shape[:-1])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    lefts, rights = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    products = [_Product.apply(*pair, refine) for pair in zip(lefts, rights, strict=True)]
    return torch.stack(products).unflatten(0, batch)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, a: torch.Tensor, b: torch.Tensor, refine: int) -> torch.Tensor:
        context.save_for_backward(a, b)
        context.refine = refine
        return _multiply(a, b, refine)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b = context.saved_tensors
        needs_a, needs_b, _ = context.needs_input_grad
        return (
            _Product.apply(gradient, b.T, context.refine) if needs_a else None,
            _Product.apply(a.T, gradient, context.refine) if needs_b else None,
            None,
        )


def _multiply(a: torch.Tensor, b: torch.Tensor, refine: int) -> torch.Tensor:
    (lefts, left_roots), (rights, right_roots) = _split(a, refine), _split(b.T, refine)
    total = left_roots.new_zeros(len(a), b.shape[1])
    pairs = sorted(itertools.product(range(refine + 1), repeat=2), key=sum, reverse=True)
    for (i, j), start in itertools.product(pairs, range(0, len(b), _MOST_TERMS)):
        sums = _integer_product(*(x[:, start : start + _MOST_TERMS] for x in (lefts[i], rights[j])))
        total.add_(sums[: len(a), : b.shape[1]], alpha=_GAIN ** -(i + j))
    # A product of two steps may overflow or vanish where the result does not. Its root cannot.
    roots = left_roots * right_roots.T
    return total.mul_(roots).mul_(roots).to(a.dtype)


def _integer_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return `a @ b.T`, exactly. Both have K innermost, the layout that cuBLAS takes on any GPU."""
    if a.is_cpu and _cpu_saturates():  # then each pair gets one term, and a zero
        a, b = (torch.stack([x, torch.zeros_like(x)], -1).flatten(1) for x in (a, b))
    return torch._int_mm(a.contiguous(), b.contiguous().T)


@functools.cache
def _cpu_saturates() -> bool:
    """Without VNNI, oneDNN adds pairs of terms in 16 bits. ONEDNN_MAX_CPU_ISA can force that."""
    codes = torch.full((_ALIGNMENT, _ALIGNMENT), _LARGEST_CODE, dtype=torch.int8, device="cpu")
    return bool(torch._int_mm(codes, codes.T)[0, 0] != _ALIGNMENT * _LARGEST_CODE**2)


def _split(x: torch.Tensor, refine: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Return a matrix's int8 passes, padded with zeros, and the square root of each row's step."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    peaks = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    steps = (x / peaks).nan_to_num_(0).mul_(_LARGEST_CODE)
    padded = [size + -size % _ALIGNMENT for size in x.shape]
    passes = [x.new_zeros(padded, dtype=torch.int8) for _ in range(refine + 1)]
    for codes in passes[:-1]:
        whole = steps.round()
        codes[: len(x), : x.shape[1]] = whole
        steps.sub_(whole).mul_(_GAIN)
    passes[-1][: len(x), : x.shape[1]] = steps.round_()
    roots = peaks.abs().sqrt() / math.sqrt(_LARGEST_CODE)
    return passes, roots.where(roots.isfinite(), math.nan)
