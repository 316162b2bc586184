"""The public class: it starts rounds, and applies their results to the model."""

import copy
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._errors import Error, MismatchError
from lpcoll._precision.report import Report
from lpcoll._precision.setting import Setting, is_lossless, sparsifies
from lpcoll.torch import _groups
from lpcoll.torch._averager import weights
from lpcoll.torch._averager.check import CREATING, WHOLE, Settings
from lpcoll.torch._averager.members import ElasticMembers, Members
from lpcoll.torch._averager.outer import Outer
from lpcoll.torch._averager.round import Job, Round
from lpcoll.torch._averager.site import Site
from lpcoll.torch._averager.state import hash_of
from lpcoll.torch._common import background
from lpcoll.torch._common.arguments import (
    Parameters,
    check_options,
    checked_codec,
    checked_count,
    checked_tensors,
    keywords_of,
)
from lpcoll.torch._common.measured import MeasuredSteps, default_codec
from lpcoll.torch._common.residuals import Residuals
from lpcoll.torch._common.states import auto_field, check_state
from lpcoll.torch._common.stats import StepStats

_FORMAT_VERSION = 1
_ROUNDS_VERSION = 1  # of the field "rounds"

_logger = logging.getLogger("lpcoll")


class Averager:
    """Averages the ranks' weights by sending their differences from the last agreed ones.

    Creating one is collective, and gives every rank the first rank's weights, unless it has them
    already. Every round checks that the ranks start from the same agreed weights and outer
    optimizer state. One that differs gets those of the ranks with the most rounds behind them.

    Args:
        parameters: as for an optimizer. Floating-point buffers may be among them. With
            `model.named_parameters()`, the report has names. Under FSDP2, the ranks that take part
            are those that hold the same shard.
        codec: for the differences of tensors of 4,096 values or more; smaller ones stay exact,
            but for trained ones under "topk". It may be "auto".
        error_feedback: whether to add what one round rounds away to the next.
        outer_optimizer: makes an optimizer for a list of tensors. Its gradient is the mean
            difference, as in DiLoCo. By default, and for buffers and frozen weights, the values
            become the ranks' mean.
        process_group: the ranks that take part; by default, all of the job.
        communicator: the same, with no need of `torch.distributed`. One from `Communicator.join`
            enters a running elastic job, and gets its weights and outer optimizer state.
        elastic: whether to go on without ranks that are lost, or later than the communicator's
            timeout, and to admit those that wait to join. The averager then owns the communicator.
        fragments: into how many parts of about equal size `start` divides the tensors.
        **options: keywords of `lpcoll.Communicator`, if no `communicator` is given.
    """

    def __init__(
        self,
        parameters: Parameters,
        codec: str | Codec = "exact",
        error_feedback: bool = True,
        *,
        outer_optimizer: Callable[[list[torch.Tensor]], torch.optim.Optimizer] | None = None,
        process_group: dist.ProcessGroup | None = None,
        communicator: Communicator | None = None,
        elastic: bool = False,
        fragments: int = 1,
        **options: Any,
    ) -> None:
        other_rendezvous = ["mpi_comm"] if process_group is None else []
        check_options(Averager, options, other_rendezvous + keywords_of(Communicator))
        names = checked_tensors(parameters)
        self._parameters = [*names]
        setting = checked_codec(codec, error_feedback)
        self._fragments = _checked_fragments(fragments, len(names))
        self._outer = Outer(self._parameters, outer_optimizer)
        self._site = Site(self._parameters)
        # Only these states have the field: see `auto_field`.
        self._stores_rounds = elastic or self._fragments > 1 or communicator is not None
        self._owns_communicator = elastic or communicator is None
        self._pending: tuple[Round, Future[None]] | None = None
        self._is_closed = False

        comm = _connect(communicator, process_group, self._parameters[0].device, setting, options)
        self._job = self._new_job(comm, [*names.values()], setting, error_feedback, bool(elastic))
        self._members = ElasticMembers(comm) if elastic else Members(comm)
        if elastic:  # its thread would otherwise keep a rank in the job that nobody can reach
            weakref.finalize(self, self._members.close)
        self._stats = comm.stats()
        self._enter()

    def _new_job(
        self, comm: Communicator, names: list[str], setting: Setting, feedback: bool, elastic: bool
    ) -> Job:
        outer = self._outer
        # Beside a fifth of a bit, exact biases would be much of a round's bytes.
        trained = {*itertools.compress(names, weights.are_trained(self._parameters))}
        steps = MeasuredSteps(
            comm, setting, "avg", feedback, trained if sparsifies(setting) else ()
        )
        for name, agreed in zip(names, outer.weights, strict=True):
            steps.track(name, agreed)
        residuals = None
        if feedback and not is_lossless(setting):
            residuals = Residuals(dict(enumerate(outer.weights)), comm.rank, comm.size)
        settings = Settings.of(
            shapes=([*map(weights.place, self._parameters)], [w.dtype for w in outer.weights]),
            outer_optimizer=(type(outer.optimizer).__name__, outer.is_stepped),
            fragments=self._fragments,
            elastic=elastic,
            # Where no newcomer has to be refused, the all-reduce itself compares codecs.
            codec=elastic and str(setting),
            error_feedback=elastic and residuals is not None,
        )
        parts = dict(enumerate(weights.fragments_of(self._parameters, self._fragments)))
        parts |= {CREATING: [], WHOLE: [*range(len(names))]}
        is_newcomer = comm.rank in comm.new_ranks
        site = 0 if is_newcomer else self._site.new_name()  # its other shards may still wait
        return Job(settings, names, parts, steps, residuals, elastic, site, is_newcomer)

    def _enter(self) -> None:
        """Get the agreed state. A newcomer takes part in the members' round for that."""
        first = self._new_round(CREATING)
        self._conclude(first, partial(self._members.run, first.attempt, is_first=True))
        if self._job.is_newcomer:
            self._on_all_shards(partial(self._catch_up, self._site.largest(self.rounds)))
            self._job.is_newcomer = False
            return
        sites = sorted({each.site for each in first.statuses})
        if not self._site.is_same(hash_of(repr(sites).encode())):
            self.close()
            raise MismatchError(
                "the shards of this model average with different sites; give each a communicator "
                "to the same shard at every site"
            )

    def _catch_up(self, rounds: int) -> None:
        """Follow the members up to the round in which this model's last shard was admitted."""
        while self.rounds < rounds:
            round = self._new_round(CREATING)
            self._members.run(round.attempt)
            self._apply(round, overlaps=False)

    @property
    def outer_optimizer(self) -> torch.optim.Optimizer | None:
        """What `outer_optimizer` made, for a learning rate schedule."""
        return self._outer.optimizer

    @property
    def communicator(self) -> Communicator:
        """The present one, for its `rank`, `size` and `address`. If elastic, use it for no call."""
        return self._members.comm

    @property
    def rounds(self) -> int:
        """The rounds that have been applied, including those before this rank joined."""
        return self._outer.rounds

    def average(self) -> None:
        """Give all ranks the same new weights. Collective; if it fails, none has changed here.

        It first finishes a round that `start` has begun.
        """
        self.finish()
        round = self._new_round(WHOLE)
        self._conclude(round, partial(self._members.run, round.attempt))

    def start(self) -> None:
        """Begin a round for the next fragment, which travels while training goes on. Collective.

        It first finishes the previous round. Until this one is finished, make no other collective
        call on the communicator.
        """
        self.finish()
        part = self.rounds % self._fragments if self._fragments > 1 else WHOLE
        round = self._new_round(part, overlaps=True)
        run = partial(self._members.run, round.attempt)
        self._pending = round, background.start(run, self._members)

    def finish(self) -> None:
        """Wait for the round that `start` began, if any, and apply it.

        The fragment becomes the new agreed weights, plus what training has added since `start`.
        If the round has failed, this raises, and no weight has changed.
        """
        if self._pending:
            round, future = self._pending
            wait([future])  # an interrupt here leaves the round pending
            self._pending = None
            self._conclude(round, future.result, overlaps=True)

    def close(self) -> None:
        """Finish any round, and leave. A `communicator` stays open, unless this is elastic."""
        try:
            self.finish()
        finally:
            self._is_closed = True
            if self._owns_communicator:
                self._members.close()

    def _new_round(self, part: int, *, overlaps: bool = False) -> Round:
        if self._is_closed:
            raise ValueError("the Averager is closed")
        values = {
            i: weights.local(self._parameters[i]).to("cpu", copy=overlaps)
            for i in self._job.parts[part]
        }
        return Round(self._job, part, self._outer.state(), values)

    def _conclude(self, round: Round, run: Callable[[], None], *, overlaps: bool = False) -> None:
        self._on_all_shards(run)
        self._apply(round, overlaps)

    def _on_all_shards(self, run: Callable[[], None]) -> None:
        """If `run` fails on any of this model's shards, all raise."""
        try:
            run()
        except Exception:
            self._site.largest(True)
            raise
        try:
            if self._site.largest(False):
                raise Error("the round has failed on a rank that holds another shard of this model")
        except Exception:
            self._members.close()
            raise

    def _apply(self, round: Round, overlaps: bool) -> None:
        job, outer = self._job, self._outer
        if round.values and round.state is not round.own:
            _logger.warning(
                "lpcoll: rank %d began round %d from other agreed weights or another outer "
                "optimizer state than its peers, and now has theirs",
                *(self.communicator.rank, round.state.rounds + 1),
            )
        origins = round.origins() if overlaps else None
        outer.advance(round.own, round.state, round.means)
        for i, (parameter, agreed) in enumerate(zip(self._parameters, outer.weights, strict=True)):
            if origins is None:
                weights.local(parameter).copy_(agreed)
            elif i in origins:
                weights.rebase(parameter, origins[i], agreed)
        if job.residuals:
            job.residuals.replace(round.feedback)
        if round.stats:
            job.has_trained, self._stats = True, round.stats
            job.steps.end_step()

    def stats(self) -> StepStats:
        """Return `Communicator.stats` for the latest round, and the added variance."""
        added_variance = self._job.steps.monitor.added_variance()
        return StepStats(**vars(self._stats), added_variance=added_variance)

    def report(self) -> Report:
        """Return the bits, error and added variance of each tensor's differences.

        This is not collective. A round's figures reach all ranks in the next round.
        """
        return self._job.steps.report()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the agreed weights, the outer optimizer and this rank's residuals.

        After `start`, call `finish` first, and only then save the model too.
        """
        self._check_finished("state_dict")
        outer, residuals = self._outer, self._own_residuals()
        rounds = {"version": _ROUNDS_VERSION, "count": outer.rounds}
        return {
            "version": _FORMAT_VERSION,
            **auto_field(self._job.steps.save()),
            **({"rounds": rounds} if self._stores_rounds else {}),
            "weights": [agreed.clone() for agreed in outer.weights],
            "outer_optimizer": copy.deepcopy(outer.state().outer),
            "residuals": residuals.state_dict() if residuals else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` returned in this or an earlier release.

        The model's own weights are left alone. Ranks that load nothing get the agreed weights and
        the outer optimizer's state in the next round.
        """
        self._check_finished("load_state_dict")
        job, outer, residuals = self._job, self._outer, self._own_residuals()
        check_state(state, _FORMAT_VERSION, "weights", "outer_optimizer", "residuals")
        if [w.shape for w in state["weights"]] != [agreed.shape for agreed in outer.weights]:
            raise ValueError("the state is another model's: the shapes of its weights differ")
        rounds = outer.rounds
        if "rounds" in state:
            check_state(state["rounds"], _ROUNDS_VERSION, "count")
            rounds = checked_count("the state's count of rounds", state["rounds"]["count"])
        residuals = residuals.restored(state["residuals"]) if residuals else None
        monitor = job.steps.restored(state.get("auto"))
        if outer.optimizer and state["outer_optimizer"]:
            outer.optimizer.load_state_dict(copy.deepcopy(state["outer_optimizer"]))
        job.residuals, job.steps.monitor, job.has_trained = residuals, monitor, True
        outer.rounds = rounds
        for agreed, saved in zip(outer.weights, state["weights"], strict=True):
            agreed.copy_(saved)

    def _own_residuals(self) -> Residuals | None:
        """Return them under this rank's present number."""
        comm, residuals = self.communicator, self._job.residuals
        if residuals:
            residuals.move_to(comm.rank, comm.size)
        return residuals

    def _check_finished(self, method: str) -> None:
        if self._pending:
            raise ValueError(f"a round is in progress; call finish() before {method}()")


def _checked_fragments(fragments: int, tensors: int) -> int:
    count = checked_count("fragments", fragments)
    if not 1 <= count <= tensors:
        raise ValueError(f"fragments must be from 1 to the {tensors} tensors given, not {count}")
    return count


def _connect(
    comm: Communicator | None,
    group: dist.ProcessGroup | None,
    device: torch.device,
    setting: Setting,
    options: Mapping[str, Any],
) -> Communicator:
    if comm is None and group is None:
        return Communicator(codec=default_codec(setting), **options)
    if comm is None and group is not None:
        if isinstance(group, Communicator):
            raise TypeError("process_group is an lpcoll.Communicator; pass it as communicator=")
        return _groups.connect(group, device, codec=default_codec(setting), **options)
    if not isinstance(comm, Communicator):
        raise TypeError(f"communicator must be an lpcoll.Communicator, not {type(comm).__name__}")
    if others := [*options, *["process_group"] * (group is not None)]:
        raise TypeError(
            f"{others[0]}= is for making a communicator, so it cannot go with communicator="
        )
    return comm
