"""Local SGD and DiLoCo: ranks train alone, and now and then agree on the weights."""

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._precision.report import Report
from lpcoll._precision.setting import is_lossless
from lpcoll.torch import _groups
from lpcoll.torch._common.arguments import (
    Parameters,
    check_options,
    checked_codec,
    checked_tensors,
    keywords_of,
)
from lpcoll.torch._common.measured import MeasuredSteps, default_codec
from lpcoll.torch._common.residuals import Residuals
from lpcoll.torch._common.states import auto_field, check_state
from lpcoll.torch._common.stats import StepStats

_FORMAT_VERSION = 1


class Averager:
    """Averages the ranks' weights by sending their differences from the last agreed ones.

    Creating one is collective, and gives every rank the first rank's weights.

    Args:
        parameters: as for an optimizer. Floating-point buffers may be among them. With
            `model.named_parameters()`, the report has names.
        codec: for the differences of tensors of 4,096 values or more; smaller ones stay exact.
            It may be "auto".
        error_feedback: whether to add what one round rounds away to the next.
        outer_optimizer: makes an optimizer for a list of tensors. Its gradient is the mean
            difference, as in DiLoCo. By default, and for buffers and frozen weights, the values
            become the ranks' mean.
        process_group: the ranks that take part; by default, all of the job.
        **options: keywords of `lpcoll.Communicator`.
    """

    def __init__(
        self,
        parameters: Parameters,
        codec: str | Codec = "exact",
        error_feedback: bool = True,
        *,
        outer_optimizer: Callable[[list[torch.Tensor]], torch.optim.Optimizer] | None = None,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        other_rendezvous = ["mpi_comm"] if process_group is None else []
        check_options(Averager, options, other_rendezvous + keywords_of(Communicator))
        names = checked_tensors(parameters)
        self._parameters, self._names = [*names], [*names.values()]
        setting = checked_codec(codec, error_feedback)
        codec = default_codec(setting)
        if outer_optimizer is not None and not callable(outer_optimizer):
            raise TypeError(
                "outer_optimizer must make an optimizer, as functools.partial(torch.optim.SGD, "
                f"lr=0.7) does; it cannot be a {type(outer_optimizer).__name__}"
            )
        # At least float32, so that updates too small for a 16-bit weight still add up.
        self._agreed = [
            p.detach().to("cpu", torch.promote_types(p.dtype, torch.float32), copy=True)
            for p in self._parameters
        ]
        # Buffers are only averaged: momentum would carry a running variance below zero.
        detached = not any(p.requires_grad for p in self._parameters)  # then none can be told apart
        self._stepped = [
            bool(outer_optimizer) and (p.requires_grad or detached) for p in self._parameters
        ]
        trained = list(itertools.compress(self._agreed, self._stepped))
        self._outer_optimizer = outer_optimizer(trained) if outer_optimizer else None
        comm = (
            Communicator(codec=codec, **options)
            if process_group is None
            else _groups.connect(process_group, self._parameters[0].device, codec=codec, **options)
        )
        self._rounds = MeasuredSteps(comm, setting, "avg", error_feedback)
        for name, agreed in zip(self._names, self._agreed, strict=True):
            self._rounds.track(name, agreed)
        self._communicator = comm
        self._residuals = None
        if error_feedback and not is_lossless(setting):
            self._residuals = Residuals(dict(enumerate(self._agreed)), comm.rank, comm.size)
        for agreed in self._agreed:
            comm.broadcast(agreed, codec="exact")
        self._adopt_agreed_weights()

    @property
    def outer_optimizer(self) -> torch.optim.Optimizer | None:
        """What `outer_optimizer` made, for a learning rate schedule."""
        return self._outer_optimizer

    def average(self) -> None:
        """Give all ranks the same new weights. Collective; if it fails, none has changed here."""
        # A 16-bit weight began the round as the agreed one rounded, which was no update.
        differences = [
            agreed.to(p.dtype).to(agreed.dtype) - p.detach().cpu()
            for agreed, p in zip(self._agreed, self._parameters, strict=True)
        ]
        feedback = self._residuals.of(range(len(differences))) if self._residuals else None
        self._rounds.abandon_step()
        self._rounds.run(dict(zip(self._names, differences, strict=True)), feedback)
        for agreed, difference, stepped in zip(
            self._agreed, differences, self._stepped, strict=True
        ):
            if stepped:
                agreed.grad = difference
            else:
                agreed.sub_(difference)
        if self._outer_optimizer:
            self._outer_optimizer.step()
            self._outer_optimizer.zero_grad()
        self._adopt_agreed_weights()
        self._rounds.end_step()

    def _adopt_agreed_weights(self) -> None:
        for parameter, agreed in zip(self._parameters, self._agreed, strict=True):
            parameter.detach().copy_(agreed)

    def stats(self) -> StepStats:
        """Return `Communicator.stats` for the latest round, and the added variance."""
        return self._rounds.stats()

    def report(self) -> Report:
        """Return the bits, error and added variance of each tensor's differences.

        This is not collective. A round's figures reach all ranks in the next round.
        """
        return self._rounds.report()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the agreed weights, the outer optimizer and this rank's residuals."""
        outer = self._outer_optimizer
        return {
            "version": _FORMAT_VERSION,
            **auto_field(self._rounds.save()),
            "weights": [agreed.clone() for agreed in self._agreed],
            "outer_optimizer": copy.deepcopy(outer.state_dict()) if outer else None,
            "residuals": self._residuals.state_dict() if self._residuals else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue, on every rank, from what `state_dict` returned in this or an earlier release.

        The model's own weights are left alone.
        """
        check_state(state, _FORMAT_VERSION, "weights", "outer_optimizer", "residuals")
        if [w.shape for w in state["weights"]] != [agreed.shape for agreed in self._agreed]:
            raise ValueError("the state is another model's: the shapes of its weights differ")
        residuals = self._residuals.restored(state["residuals"]) if self._residuals else None
        monitor = self._rounds.restored(state.get("auto"))
        if self._outer_optimizer and state["outer_optimizer"]:
            self._outer_optimizer.load_state_dict(copy.deepcopy(state["outer_optimizer"]))
        self._residuals, self._rounds.monitor = residuals, monitor
        for agreed, saved in zip(self._agreed, state["weights"], strict=True):
            agreed.copy_(saved)
