"""Horovod's own optimizer, with its one step that starts a gradient's all-reduce replaced."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import horovod.torch as hvd
import torch

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._request import Request
from lpcoll.horovod import _buckets, _job
from lpcoll.torch._common.arguments import check_options, checked_codec, keywords_of
from lpcoll.torch._common.cuda import workplace
from lpcoll.torch._common.measured import MeasuredSteps, default_codec
from lpcoll.torch._common.residuals import Residuals
from lpcoll.torch._common.states import AUTO_VERSION, auto_fields, check_state

_STATE_KEY = "lpcoll"
_AUTO_KEY = "lpcoll_auto"


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Any = hvd.Compression.none,
    backward_passes_per_step: int = 1,
    op: int = hvd.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: _buckets.Groups = None,
    sparse_as_dense: bool = False,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    *,
    codec: str | Codec = "exact",
    error_feedback: bool = False,
    **options: Any,
) -> torch.optim.Optimizer:
    """As `hvd.DistributedOptimizer`, but lpcoll reduces the dense gradients. Collective.

    Args:
        optimizer: the optimizer to wrap.
        named_parameters: the model's; the names must be the same on all ranks.
        compression: Horovod's own, which is applied before the codec.
        backward_passes_per_step: how many add up before each reduction.
        op: `hvd.Average`, `Sum`, `Min`, `Max` or `Product`. `Adasum` is refused.
        gradient_predivide_factor: accepted, and not needed: sums are kept in float32 or wider.
        num_groups: Horovod's older name for a number of `groups`.
        groups: a number of buckets, or lists of parameters that are reduced together. By default,
            a bucket has about 4 MiB.
        sparse_as_dense: whether lpcoll reduces sparse gradients too, as dense ones.
        process_set: the ranks that take part.
        codec: for gradients of 4,096 values or more; smaller ones stay exact. It may be "auto".
        error_feedback: whether to add what one step rounds away to the next. `state_dict()` then
            holds this rank's residuals.
        **options: keywords of `lpcoll.Communicator`, such as `transport` and `timeout`.

    Returns:
        Horovod's optimizer with a `communicator`, and with `stats()` and `report()`, which tell
        what was sent and what that did to the gradients.
    """
    check_options(DistributedOptimizer, options, keywords_of(Communicator))
    _job.check_job()
    setting, operation = checked_codec(codec, error_feedback), _job.op_name(op)
    groups = (num_groups or None) if groups is None else groups
    _buckets.check_groups(groups)
    distributed = hvd.DistributedOptimizer(
        optimizer,
        named_parameters,
        compression,
        backward_passes_per_step,
        op,
        gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    distributed.communicator = None
    if process_set.included():
        distributed.communicator = _job.connect(
            process_set, codec=default_codec(setting), **options
        )
        steps = MeasuredSteps(distributed.communicator, setting, operation)
        distributed.stats, distributed.report = steps.stats, steps.report
        reducer = _Reducer(distributed, groups, steps, error_feedback)
        # Its class is made at run time, and recurses for ever if it is subclassed.
        distributed._allreduce_grad_async = reducer.submit
        distributed.register_state_dict_post_hook(reducer.save)
        distributed.register_load_state_dict_pre_hook(reducer.load)
    return distributed


class _Reducer:
    """Starts each bucket when it and all before it are ready.

    Gradients become ready in different orders on different ranks, and lpcoll matches calls by
    their order. Horovod submits those that backward did not reach before it waits for any.
    """

    def __init__(
        self, optimizer: Any, groups: _buckets.Groups, steps: MeasuredSteps, error_feedback: bool
    ) -> None:
        self._optimizer = optimizer
        self._leave_to_horovod = optimizer._allreduce_grad_async
        self._communicator: Communicator = optimizer.communicator
        self._steps = steps
        self._names: dict[torch.Tensor, str] = optimizer._parameter_names
        self._buckets = self._agree_on_buckets(groups)
        place = self._communicator.rank, self._communicator.size
        trained = {self._names[p]: p for bucket in self._buckets for p in bucket}
        for name, parameter in reversed(trained.items()):
            steps.track(name, parameter)
        self._residuals = Residuals(trained, *place) if error_feedback else None
        self._device = workplace(trained.values())
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._ready: dict[torch.Tensor, torch.Tensor | None] = {}  # None: left to Horovod
        self._next_bucket = 0
        self._requests: list[Request] = []
        self._has_begun = False

    def _agree_on_buckets(self, groups: _buckets.Groups) -> list[_buckets.Bucket]:
        """Follow the first rank: Horovod asks only that the names agree, and not their order."""
        process_set = self._optimizer.process_set
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        by_name = {self._names[p]: p for p in parameters if p.requires_grad}
        mine = [[self._names[p] for p in b] for b in _buckets.plan([*by_name.values()], groups)]
        name = _job.unique_name(process_set)
        plan = hvd.broadcast_object(mine, process_set.ranks[0], name, process_set)
        differing = sorted(by_name.keys() ^ {name for bucket in plan for name in bucket})
        if self._communicator.allreduce(bool(differing), op="max"):
            raise ValueError(
                "all ranks must train parameters of the same names"
                + (
                    f"; this one and the first differ in {', '.join(differing)}"
                    if differing
                    else ""
                )
            )
        return [[by_name[name] for name in bucket] for bucket in plan]

    def submit(self, parameter: torch.Tensor) -> tuple[Callable[[], torch.Tensor], Any]:
        """Return what Horovod expects: a function that waits, and the compression's context."""
        if parameter.grad is None:  # another rank may have used the parameter
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad.is_sparse and not self._optimizer.sparse_as_dense:
            gradient = None
            wait, context = self._leave_to_horovod(parameter)
        else:
            gradient, context = self._optimizer._compression.compress(parameter.grad.to_dense())
            gradient = gradient.to(self._device)
            wait = partial(self._result, gradient, parameter.device)
        with self._lock:
            self._ready[parameter] = gradient
            self._start_ready_buckets()
        return wait, context

    def _start_ready_buckets(self) -> None:
        if not self._has_begun:  # scripts often load a checkpoint on one rank, and broadcast it
            self._has_begun = True
            self._steps.agree()
        while all(parameter in self._ready for parameter in self._buckets[self._next_bucket]):
            bucket = {self._names[p]: self._ready.pop(p) for p in self._buckets[self._next_bucket]}
            self._next_bucket = (self._next_bucket + 1) % len(self._buckets)
            dense = {name: gradient for name, gradient in bucket.items() if gradient is not None}
            feedback = self._residuals.of(dense) if self._residuals else None
            self._requests.append(self._steps.start(dense, feedback))

    def _wait(self) -> None:
        for request in self._requests:
            request.wait()
        ends_step = self._requests and self._next_bucket == 0
        self._requests.clear()
        if ends_step:
            self._steps.end_step()

    def _result(self, gradient: torch.Tensor, device: torch.device) -> torch.Tensor:
        self._wait()
        return gradient.to(device)

    def save(self, _: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        """Add the residuals and `auto`'s widths to the optimizer's state."""
        if self._residuals or self._steps.is_auto:
            self._wait()
        if self._steps.is_auto:
            state[_AUTO_KEY] = auto_fields(self._steps.save())
        if self._residuals:
            state[_STATE_KEY] = self._residuals.state_dict()

    def load(self, _: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        """Take them from it, and like Horovod, forget a step that was under way."""
        self._wait()
        self._ready.clear()
        self._next_bucket = 0
        self._steps.abandon_step()
        saved = state.get(_AUTO_KEY, auto_fields(None))
        check_state(saved, AUTO_VERSION)
        self._steps.monitor = self._steps.restored(saved.get("auto"))
        if self._residuals:
            self._residuals = self._residuals.restored(state.get(_STATE_KEY))
