"""The agreed weights, and the outer optimizer that steps them."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lpcoll.torch._averager import weights
from lpcoll.torch._averager.state import State

MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]


class Outer:
    """This rank's copy of what all ranks hold alike.

    Attributes:
        weights: in host memory.
        is_stepped: for each, whether the optimizer has it. The others become the ranks' mean.
        rounds: that have ended.
    """

    def __init__(self, parameters: Sequence[Tensor], make_optimizer: MakeOptimizer | None) -> None:
        if make_optimizer is not None and not callable(make_optimizer):
            raise TypeError(
                "outer_optimizer must make an optimizer, as functools.partial(torch.optim.SGD, "
                f"lr=0.7) does; it cannot be a {type(make_optimizer).__name__}"
            )
        self.weights = [weights.host_copy(p) for p in parameters]
        # Buffers are only averaged: momentum would carry a running variance below zero.
        self.is_stepped = [
            bool(make_optimizer) and is_so for is_so in weights.are_trained(parameters)
        ]
        trained = list(itertools.compress(self.weights, self.is_stepped))
        self.optimizer = make_optimizer(trained) if make_optimizer else None
        self.rounds = 0

    def state(self) -> State:
        """Return the state for a round, which shares this object's tensors but for settings."""
        outer = self.optimizer.state_dict() if self.optimizer else None
        for group in outer["param_groups"] if outer else []:  # a scheduler fills a tensor in place
            group.update({key: x.clone() for key, x in group.items() if isinstance(x, Tensor)})
        return State(self.weights, outer, self.rounds)

    def advance(self, own: State, start: State, means: Mapping[int, Tensor]) -> None:
        """End a round that this rank began with `own`, and that counts from `start`.

        Its step has the settings of its start on every rank. What a schedule has changed since
        then applies to the next round.
        """
        changes = self._take_changes(own)
        if start is not own:
            self._adopt(start)
        if means:
            self._step(means)
        for group, changed in zip(self._groups(), changes, strict=True):
            group.update(changed)

    def _groups(self) -> list[dict[str, object]]:
        return self.optimizer.param_groups if self.optimizer else []

    def _take_changes(self, since: State) -> list[dict[str, object]]:
        """Put the optimizer's settings back, and return those that had changed in each group."""
        changes = []
        earlier = since.outer["param_groups"] if since.outer else []
        for group, old in zip(self._groups(), earlier, strict=True):
            keys = [
                key for key in old if key != "params" and not _is_same(group.get(key), old[key])
            ]
            changes.append({key: group[key] for key in keys if key in group})
            group.update({key: old[key] for key in changes[-1]})
        return changes

    def _adopt(self, state: State) -> None:
        if self.optimizer and state.outer:
            self.optimizer.load_state_dict(state.outer)
        for agreed, received in zip(self.weights, state.weights, strict=True):
            agreed.copy_(received)
        self.rounds = state.rounds

    def _step(self, means: Mapping[int, Tensor]) -> None:
        for index, mean in means.items():
            if self.is_stepped[index]:
                self.weights[index].grad = mean
            else:
                self.weights[index].sub_(mean)
        if self.optimizer:  # which passes over the other fragments, since they have no gradient
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.rounds += 1


def _is_same(setting: object, earlier: object) -> bool:
    if isinstance(setting, Tensor) and isinstance(earlier, Tensor):
        return bool(torch.equal(setting, earlier))
    return setting is earlier
