"""Measures added variance from the ranks' own gradients, without lpcoll's estimate of it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


class AddedVariance:
    """The added variance of each parameter, in the steps that are measured."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._sizes = torch.tensor([p.numel() for p in self._parameters])
        self._steps: list[Tensor] = []

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Surround every rank's backward pass, and the averaging that sets `.grad`."""
        seen: list[list[Tensor]] = [[] for _ in self._parameters]
        with ExitStack() as hooks:
            for parameter, gradients in zip(self._parameters, seen, strict=True):
                hooks.enter_context(parameter.register_hook(gradients.append))
            yield
        pairs = zip(self._parameters, seen, strict=True)
        self._steps.append(torch.stack([_added(p.grad, gradients) for p, gradients in pairs]))

    def summary(self) -> dict[str, float]:
        """Return means over all values and steps, and over the second half of the steps."""
        steps, weights = torch.stack(self._steps), self._sizes / self._sizes.sum()
        late = steps[len(steps) // 2 :].mean(0)
        return {
            "added_variance": float(steps.mean(0) @ weights),
            "late_added_variance": float(late @ weights),
            "late_worst_added_variance": float(late.max()),
        }


def _added(averaged: Tensor, gradients: list[Tensor]) -> Tensor:
    ranks = len(gradients)
    mean = sum(gradients) / ranks
    between_ranks = sum((each - mean).square().sum() for each in gradients) / (ranks - 1)
    return (averaged - mean).square().sum() / (between_ranks / ranks)
