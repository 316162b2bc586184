"""One round's communication. It changes neither the model nor the agreed state."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lpcoll._communicator import Communicator
from lpcoll._errors import Error
from lpcoll._feedback import ErrorFeedback
from lpcoll._stats import Stats
from lpcoll.torch._averager import check, transfer, weights
from lpcoll.torch._averager.check import CREATING, Settings, Status
from lpcoll.torch._averager.state import State, hash_of
from lpcoll.torch._common.measured import MeasuredSteps
from lpcoll.torch._common.residuals import Residuals


@dataclass
class Job:
    """What an averager's rounds have in common.

    Attributes:
        names: of the tensors.
        parts: the indices of the tensors that each `part` averages.
        is_elastic: if so, a failed attempt is made again, and must leave the residuals.
        site: for `Status`.
        has_trained: the same.
        is_newcomer: the same.
    """

    settings: Settings
    names: list[str]
    parts: Mapping[int, list[int]]
    steps: MeasuredSteps
    residuals: Residuals | None
    is_elastic: bool
    site: int
    is_newcomer: bool
    has_trained: bool = False


class Round:
    """Attempts at one round, and the outcome of the latest.

    Attributes:
        own: this rank's state at the start.
        values: by index, the local weights whose progress this rank has come to send.
        state: the one that counts: `own`, or another rank's.
        means: by index, the mean difference of the tensors that were averaged.
        has_sent: whether the progress in `values` is part of those.
        feedback: the residuals that the round leaves.
        statuses: those of all ranks.
        stats: of the all-reduce, if there was one.
    """

    def __init__(self, job: Job, part: int, own: State, values: dict[int, Tensor]) -> None:
        self._job, self._part = job, part
        self.own, self.values, self.state = own, values, own
        self._base = own.weights  # from which the model has come to `values`
        self.means: dict[int, Tensor] = {}
        self.has_sent = False
        self.feedback: dict[int, ErrorFeedback] = {}
        self.statuses: list[Status] = []
        self.stats: Stats | None = None

    def attempt(self, comm: Communicator) -> None:
        """Check that all ranks start alike, repair those that do not, and average. Collective."""
        job = self._job
        if job.is_elastic:
            self._check_finite()
        self.statuses, source = check.compare(comm, job.settings, self._status())
        if len({each.digest for each in self.statuses}) > 1:
            self.state = transfer.share(comm, source, self.state)
            self._base = weights.base_of(self.values, self.own.weights, self.state.weights)
        job.steps.move_to(comm, restart=len({each.history for each in self.statuses}) > 1)
        part = self.statuses[source].part
        if part != CREATING:
            self._average(comm, part)

    def origins(self) -> dict[int, Tensor]:
        """Return, for each tensor that the round changes, where its unsent progress begins."""
        own, sent = self.own.weights, self.values if self.has_sent else {}
        repaired = (i for i, agreed in enumerate(self.state.weights) if agreed is not own[i])
        changed = {*repaired, *self.means}
        return {i: sent[i] if i in sent else self._base[i].clone() for i in changed}

    def _check_finite(self) -> None:
        """A rank that has diverged leaves, since it would ruin the agreed state of all."""
        for i, values in self.values.items():
            if not values.isfinite().all():
                raise Error(
                    f"this rank no longer takes part in averaging: its {self._job.names[i]} holds "
                    "NaN or infinity\nThe agreed weights in state_dict() are intact. If the others "
                    "go on, make a new Averager with Communicator.join(address)"
                )

    def _status(self) -> Status:
        job, state = self._job, self.state
        return Status(
            part=self._part,
            is_newcomer=job.is_newcomer,
            has_trained=job.has_trained,
            rounds=state.rounds,
            digest=hash_of(state.manifest),
            history=job.steps.monitor.digest(),
            site=job.site,
        )

    def _average(self, comm: Communicator, part: int) -> None:
        """A rank that came with another fragment sends zeros. So does a newcomer, uncounted."""
        job, indices = self._job, self._job.parts[part]
        self.has_sent = part == self._part
        agreed = self._base
        self.means = {}  # an earlier attempt's memory is free first
        for i in indices:
            self.means[i] = (
                weights.progress(agreed[i], self.values[i])
                if self.has_sent
                else torch.zeros_like(agreed[i])
            )
        feedback = job.residuals.of(indices) if job.residuals else None
        if feedback and job.is_elastic:
            feedback = copy.deepcopy(feedback)
            self.feedback = dict(zip(indices, feedback, strict=True))

        # The call's number if there were no checks and failures, but a broadcast of each tensor.
        nonce = len(agreed) + self.state.rounds + 1
        job.steps.abandon_step()
        job.steps.run({job.names[i]: mean for i, mean in self.means.items()}, feedback, nonce)
        self.stats = comm.stats()
        members = sum(not each.is_newcomer for each in self.statuses)
        if members < comm.size:
            for mean in self.means.values():
                mean.mul_(comm.size / members)
