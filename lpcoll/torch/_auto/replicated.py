"""The variable's hook for DDP, and for `replicate()`, which makes a DDP of its own.

DDP takes one hook, for good. So each model's reducer gets one that stands in for whichever the
script registers later. The model itself is not changed, so its copies and pickles hold no lpcoll.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._composable.replicate import _ReplicateState
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from lpcoll.torch._auto.job import Job
from lpcoll.torch._auto.patching import after
from lpcoll.torch._auto.report import Subject
from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._hooks import models
from lpcoll.torch._hooks.ddp import hook
from lpcoll.torch._hooks.state import HookState

_BUILT_IN = {
    "ALLREDUCE": default_hooks.allreduce_hook,
    "FP16_COMPRESS": default_hooks.fp16_compress_hook,
}


class _Dispatcher:
    """Passes a model's buckets to the script's hook, if it has registered one, or else to ours."""

    def __init__(self, job: Job, ddp: DistributedDataParallel) -> None:
        self._job = job
        # The reducer holds us where the collector cannot see.
        self.ddp: Callable[[], Any] = weakref.ref(ddp)
        self.replicated: Callable[[], torch.nn.Module | None] = lambda: None
        self._own: Callable[[dist.GradBucket], Any] | None = None
        self._state: HookState | None = None
        self._group: dist.ProcessGroup | None = None

    @uncompiled
    def reduce(self, bucket: dist.GradBucket) -> Any:
        if self._own:
            return self._own(bucket)
        ddp, replicated = self.ddp(), self.replicated()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            # lpcoll's calls need the CPU, which a graph's replay leaves out.
            self._job.report.left(self._subject(), "its step is captured in a CUDA graph")
            return default_hooks.allreduce_hook(ddp.process_group, bucket)
        if self._state is None or ddp.process_group is not self._group:  # elastic jobs change it
            self._job.agreement.check(ddp.process_group, have_met=False)
            self._state = HookState(ddp if replicated is None else replicated, self._job.codec)
            self._group = ddp.process_group
            self._job.compressed(self._subject(), self._state)
        return hook(self._state, bucket)

    def give_way(self, state: object, own: Callable[..., Any]) -> None:
        self._own, self._state = functools.partial(own, state), None
        self._job.report.left_to_script(self._subject(), isinstance(state, HookState))

    def _subject(self) -> Subject:
        return _subject(self.ddp(), self.replicated())


def _subject(ddp: DistributedDataParallel, replicated: torch.nn.Module | None = None) -> Subject:
    model, kind = (ddp.module, "DDP") if replicated is None else (replicated, "replicate")
    return Subject.of(model, kind, [ddp.process_group])


def _is_served(job: Job, ddp: DistributedDataParallel) -> bool:
    try:
        models.check_ddp(ddp)
        models.check_devices(ddp)
    except ValueError as error:
        job.report.left(_subject(ddp), str(error))
        return False
    if models.has_hook(ddp):  # DDP's mixed_precision= is one
        job.report.left_to_script(_subject(ddp), has_lpcolls_hook=False)
        return False
    return job.has_peers(_subject(ddp))


def patch(job: Job) -> None:
    """Give a dispatcher to each DDP that is built, copied or unpickled from now on."""
    register, register_built_in = dist._register_comm_hook, dist._register_builtin_comm_hook
    signature = inspect.signature(DistributedDataParallel.__init__)
    # By reducer, until the script registers a hook. A second one then meets torch's own refusal.
    open_to_hooks: weakref.WeakKeyDictionary[Any, _Dispatcher] = weakref.WeakKeyDictionary()

    def adopt(ddp: DistributedDataParallel, have_met: bool) -> None:
        if _is_served(job, ddp):
            if have_met:
                job.agreement.check(ddp.process_group, have_met=True)
            models.remember_parameters(ddp)
            open_to_hooks[ddp.reducer] = _Dispatcher(job, ddp)
            register(ddp.reducer, open_to_hooks[ddp.reducer], _Dispatcher.reduce)

    @after(DistributedDataParallel, "__init__")
    def adopt_new(ddp: DistributedDataParallel, *arguments: Any, **keywords: Any) -> None:
        given = signature.bind(ddp, *arguments, **keywords).arguments
        adopt(ddp, have_met=given.get("init_sync", True))

    @after(DistributedDataParallel, "__setstate__")
    def adopt_copy(ddp: DistributedDataParallel, _: object) -> None:
        adopt(ddp, have_met=False)

    @after(_ReplicateState, "init")
    def note_replicated(state: Any, *_: object, **__: object) -> None:
        """Its DDP knows the parameters only by number, and random rounding follows their names."""
        dispatcher = open_to_hooks.get(state._ddp.reducer)
        if dispatcher and models.kind_of(state.module) == "replicate":
            models.remember_parameters(state.module)
            dispatcher.replicated = weakref.ref(state.module)

    def register_own(reducer: Any, state: object, comm_hook: Callable[..., Any]) -> None:
        if dispatcher := open_to_hooks.pop(reducer, None):
            dispatcher.give_way(state, comm_hook)
        else:
            register(reducer, state, comm_hook)

    def register_own_built_in(reducer: Any, comm_hook_type: Any) -> None:
        if dispatcher := open_to_hooks.pop(reducer, None):
            dispatcher.give_way(dispatcher.ddp().process_group, _BUILT_IN[comm_hook_type.name])
        else:
            register_built_in(reducer, comm_hook_type)

    dist._register_comm_hook = register_own
    dist._register_builtin_comm_hook = register_own_built_in
