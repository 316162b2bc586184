"""Data-parallel training as many ranks would do it, in one process."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from lpcoll._codec import Codec
from lpcoll._measures import new_measures
from lpcoll._precision.monitor import Monitor, Tracked, known
from lpcoll._precision.report import Report
from lpcoll._precision.setting import Auto, as_users_see, parse_setting
from lpcoll._precision.widths import first_codec
from lpcoll._simulate import simulate, simulate_measured
from lpcoll._stats import Stats
from lpcoll.torch._common.arguments import Parameters, checked_codec, checked_count, checked_tensors
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._common.residuals import Residuals
from lpcoll.torch._common.states import auto_field, check_state
from lpcoll.torch._common.stats import StepStats

_FORMAT_VERSION = 1


class EmulatedRanks:
    """Gives one model the gradients that `size` ranks would have after their all-reduce.

    Args:
        parameters: as for an optimizer. With `model.named_parameters()`, the report has names.
        size: the number of ranks, up to 1,024. Each takes the memory of one set of gradients.
        codec: for the gradients; it may be "auto".
        error_feedback: whether each rank adds what one step rounds away to the next.
        exact_below: parameters with fewer values stay exact.
        algorithm: the all-reduce's, as for `lpcoll.simulate`.
        hosts: which ranks share a host, as for `lpcoll.simulate`.
        accumulate: the precision of sums, as for `lpcoll.simulate`.
    """

    def __init__(
        self,
        parameters: Parameters,
        size: int,
        codec: str | Codec = "exact",
        error_feedback: bool = False,
        *,
        exact_below: int = 4096,
        algorithm: str = "auto",
        hosts: Sequence[Hashable] | int | None = None,
        accumulate: str = "wide",
    ) -> None:
        names = checked_tensors(parameters)
        self._parameters, self._names = [*names], [*names.values()]
        self._size = checked_count("size", size)
        if not self._size:
            raise ValueError("size is the number of ranks, so it must be 1 or more")
        self._codec = checked_codec(codec, error_feedback)
        self._exact_below = checked_count("exact_below", exact_below)
        self._options: dict[str, Any] = {
            "algorithm": algorithm,
            "hosts": hosts,
            "op": "avg",
            "accumulate": accumulate,
            "stats": True,
        }
        # This refuses bad options now.
        simulate([torch.zeros(1)] * size, first_codec(self._codec), **self._options)
        by_index = dict(enumerate(self._parameters))
        self._residuals = [Residuals(by_index, r, size) for r in range(size) if error_feedback]
        self._monitor = self._new_monitor()
        self._steps = 0
        self._stats = Stats("none", "none", 0, 0.0, 0.0, 0, 0)

    def _new_monitor(self) -> Monitor:
        monitor = Monitor(is_every_rank=True, error_feedback=bool(self._residuals))
        for name, parameter in zip(self._names, self._parameters, strict=True):
            monitor.track(Tracked(name, parameter.numel(), 8 * parameter.itemsize, self._size))
        return monitor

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
        monitor, measures = self._monitor, new_measures(len(gradients))
        monitor.abandon_step()
        codecs = [
            monitor.codec_for(index, EXACT if x.numel() < self._exact_below else self._codec)
            for index, x in zip(gradients, inputs[0], strict=True)
        ]
        feedback = [residuals.of(gradients) for residuals in self._residuals] or None
        means, self._stats = simulate_measured(
            measures, inputs, codecs, call=self._steps, feedback=feedback, **self._options
        )
        self._steps += 1
        monitor.record([*gradients], known(measures))
        if (previous := monitor.outgoing()) is not None:  # as late as real ranks would have it
            monitor.receive(known(previous))
        monitor.end_step()
        return list(means)

    def stats(self) -> StepStats:
        """Return the statistics of the latest step, in which bytes are the mean over the ranks."""
        return StepStats(**vars(self._stats), added_variance=self._monitor.added_variance())

    def report(self) -> Report:
        """Return each parameter's bits, error and added variance."""
        return self._monitor.report()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the step count, which seeds random rounding, residuals and widths."""
        residuals = [each.state_dict() for each in self._residuals]
        auto = self._monitor.save(0, self._size) if isinstance(self._codec, Auto) else None
        return {
            "version": _FORMAT_VERSION,
            **auto_field(auto),
            "steps": self._steps,
            "residuals": residuals,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` returned, in this or an earlier release."""
        check_state(state, _FORMAT_VERSION, "steps", "residuals")
        saved = dict(enumerate(state["residuals"]))
        self._steps, self._monitor, self._residuals = (
            checked_count("steps", state["steps"]),
            self._monitor.restored(state.get("auto"), 0, self._size),
            [each.restored(saved.get(rank)) for rank, each in enumerate(self._residuals)],
        )

    def __getstate__(self) -> dict[str, Any]:
        """Hold private objects as their states: a pickle would name their classes' paths."""
        return {
            **vars(self),
            "_codec": as_users_see(self._codec),
            "_monitor": self._monitor.save(0, self._size),
            "_residuals": [each.state_dict() for each in self._residuals],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_simulate" in state:  # old pickles hold the options in a partial function, and no names
            self._options = vars(self).pop("_simulate").keywords
            self._names = [*checked_tensors(self._parameters).values()]
        self._codec = parse_setting(self._codec)
        self._monitor = self._new_monitor().restored(state.get("_monitor"), 0, self._size)
        by_index = dict(enumerate(self._parameters))
        for rank, saved in enumerate(state["_residuals"]):
            if not isinstance(saved, Residuals):  # old pickles hold the objects themselves
                self._residuals[rank] = Residuals(by_index, rank, self._size).restored(saved)


def _dense(gradient: torch.Tensor | None, parameter: torch.Tensor) -> torch.Tensor:
    return (torch.zeros_like(parameter) if gradient is None else gradient.to_dense()).cpu()
