"""Data-parallel training as many ranks would do it, in one process."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from lpcoll._codec import Codec
from lpcoll._simulate import simulate
from lpcoll._stats import Stats
from lpcoll.torch._common.arguments import checked_codec, checked_count, checked_tensors
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._common.residuals import Residuals
from lpcoll.torch._common.states import check_state

_FORMAT_VERSION = 1


class EmulatedRanks:
    """Gives one model the gradients that `size` ranks would have after their all-reduce.

    Args:
        parameters: as for an optimizer.
        size: the number of ranks, up to 1,024. Each takes the memory of one set of gradients.
        codec: for the gradients.
        error_feedback: whether each rank adds what one step rounds away to the next.
        exact_below: parameters with fewer values stay exact.
        algorithm: the all-reduce's, as for `lpcoll.simulate`.
        hosts: which ranks share a host, as for `lpcoll.simulate`.
        accumulate: the precision of sums, as for `lpcoll.simulate`.
    """

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        size: int,
        codec: str | Codec = "exact",
        error_feedback: bool = False,
        *,
        exact_below: int = 4096,
        algorithm: str = "auto",
        hosts: Sequence[Hashable] | int | None = None,
        accumulate: str = "wide",
    ) -> None:
        self._parameters = checked_tensors(parameters)
        self._size = checked_count("size", size)
        if not self._size:
            raise ValueError("size is the number of ranks, so it must be 1 or more")
        self._codec = checked_codec(codec, error_feedback)
        self._exact_below = checked_count("exact_below", exact_below)
        self._simulate = partial(
            simulate, algorithm=algorithm, hosts=hosts, op="avg", accumulate=accumulate, stats=True
        )
        self._simulate([torch.zeros(1)] * size, self._codec)  # refuses bad options now
        by_index = dict(enumerate(self._parameters))
        self._residuals = [Residuals(by_index, r, size) for r in range(size) if error_feedback]
        self._steps = 0
        self._stats = Stats("none", "none", 0, 0.0, 0.0, 0, 0)

    def backward(self, loss_of: Callable[[int], torch.Tensor]) -> torch.Tensor:
        """Differentiate `loss_of(rank)` for each rank, and add the reduced mean to each `.grad`.

        Args:
            loss_of: runs the forward pass on one rank's batch, and returns its loss.

        Returns:
            The mean loss, detached.
        """
        trained = {i: p for i, p in enumerate(self._parameters) if p.requires_grad}
        losses, by_rank = [], []
        for rank in range(self._size):
            loss = loss_of(rank)
            by_rank.append(torch.autograd.grad(loss, [*trained.values()], allow_unused=True))
            losses.append(loss.detach())

        # As under DDP, a parameter that no rank used keeps having no gradient.
        used = {
            index: gradients
            for index, gradients in zip(trained, zip(*by_rank, strict=True), strict=True)
            if any(gradient is not None for gradient in gradients)
        }
        for index, mean in zip(used, self._reduce(used), strict=True):
            parameter = trained[index]
            mean = mean.to(parameter.device)
            parameter.grad = mean if parameter.grad is None else parameter.grad.add_(mean)
        return torch.stack(losses).mean()

    def _reduce(self, gradients: Mapping[int, Sequence[torch.Tensor | None]]) -> list[torch.Tensor]:
        inputs = [
            [_dense(each[rank], self._parameters[index]) for index, each in gradients.items()]
            for rank in range(self._size)
        ]
        codecs = [EXACT if x.numel() < self._exact_below else self._codec for x in inputs[0]]
        feedback = [residuals.of(gradients) for residuals in self._residuals] or None
        means, self._stats = self._simulate(inputs, codecs, call=self._steps, feedback=feedback)
        self._steps += 1
        return list(means)

    def stats(self) -> Stats:
        """Return the statistics of the latest step, in which bytes are the mean over the ranks."""
        return self._stats

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the step count, which seeds random rounding, and of all residuals."""
        residuals = [each.state_dict() for each in self._residuals]
        return {"version": _FORMAT_VERSION, "steps": self._steps, "residuals": residuals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` returned, in this or an earlier release."""
        check_state(state, _FORMAT_VERSION, "steps", "residuals")
        saved = dict(enumerate(state["residuals"]))
        self._steps, self._residuals = (
            checked_count("steps", state["steps"]),
            [each.restored(saved.get(rank)) for rank, each in enumerate(self._residuals)],
        )

    def __getstate__(self) -> dict[str, Any]:
        """Hold the residuals as their states: a pickle would name their class by a private path."""
        return {**vars(self), "_residuals": [each.state_dict() for each in self._residuals]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        by_index = dict(enumerate(self._parameters))
        for rank, saved in enumerate(state["_residuals"]):
            if not isinstance(saved, Residuals):  # old pickles hold the objects themselves
                self._residuals[rank] = Residuals(by_index, rank, self._size).restored(saved)


def _dense(gradient: torch.Tensor | None, parameter: torch.Tensor) -> torch.Tensor:
    return (torch.zeros_like(parameter) if gradient is None else gradient.to_dense()).cpu()
