"""The variable's hooks for FSDP1 and FSDP2, set as a model's first backward pass begins."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from lpcoll.torch._auto.job import Job
from lpcoll.torch._auto.patching import before
from lpcoll.torch._auto.report import Subject
from lpcoll.torch._hooks import fsdp, fsdp1, models, provisional
from lpcoll.torch._hooks.compress import compress


def patch(job: Job) -> None:
    """Decide on each sharded model that trains from now on.

    One that is frozen waits, since it may train in a later pass, as a GAN's discriminator does.
    """
    decided: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    @before(FSDPState, "_pre_backward")
    def adopt_fsdp2(state: Any, _: object) -> None:
        root = state._state_ctx.all_states[0]._modules[0]
        is_new_pass = not state._state_ctx.post_backward_final_callback_queued
        if root not in decided and is_new_pass and _trains(root):
            decided.update(models.fsdp_modules(root))
            _adopt_fsdp2(job, root)

    @before(_runtime_utils, "_register_post_backward_final_callback")
    def adopt_fsdp1(root: Any, _: object) -> None:
        if root not in decided and (trained := _trained_modules(root)):
            decided.add(root)
            _adopt_fsdp1(job, root, trained)

    @before(FullyShardedDataParallel, "register_comm_hook")
    def give_way(root: Any, *_: object, **__: object) -> None:
        provisional.withdraw(root)


def _trains(root: torch.nn.Module) -> bool:
    units = (unit for module in models.fsdp_modules(root) for unit in fsdp.units_of(module))
    return any(shard.sharded_param.requires_grad for unit in units for shard in unit.fsdp_params)


def _adopt_fsdp2(job: Job, root: Any) -> None:
    try:
        units = fsdp.find_units(root)
        models.check_devices(root)
    except ValueError as error:
        job.report.left(Subject.of(root, "FSDP2", [dist.group.WORLD]), str(error))
        return
    meshes = [fsdp.groups_of(unit) for unit in units]
    subject = Subject.of(root, "FSDP2", _largest([*filter(None, mesh)] for mesh in meshes))
    if any(map(fsdp.is_compressed, units)):
        job.report.left_to_script(subject, has_lpcolls_hook=True)
    elif any(map(_has_own_hook, units)):
        job.report.left_to_script(subject, has_lpcolls_hook=False)
    elif job.has_peers(subject):
        _agree(job, next(iter(units)).device, meshes)
        with provisional.installing(root, units):
            job.compressed(subject, compress(root, job.codec))


def _has_own_hook(unit: Any) -> bool:
    is_default = type(unit._reduce_scatter_comm) is DefaultReduceScatter
    return not is_default or unit._all_reduce_hook is not None


def _trained_modules(root: torch.nn.Module) -> list[Any]:
    return [module for module, _, flat in models.flat_parameters(root) if flat.requires_grad]


def _adopt_fsdp1(job: Job, root: Any, trained: Sequence[Any]) -> None:
    subject = Subject.of(root, "FSDP1", _largest(map(fsdp1.mesh_of, trained)))
    try:
        models.check_devices(root)
    except ValueError as error:
        job.report.left(subject, str(error))
        return
    modules = list(models.fsdp1_modules(root).values())
    if hooks := {module._comm_hook for module in modules} - {None}:
        job.report.left_to_script(subject, has_lpcolls_hook=fsdp1.hook in hooks)
    elif job.has_peers(subject):
        meshes = [
            [None] * (not module._handle.uses_sharded_strategy) + fsdp1.mesh_of(module)
            for module in trained
        ]
        _agree(job, root.compute_device, meshes)
        handles = filter(None, (module._handle for module in modules))
        with provisional.installing(root, [*modules, *handles, root._exec_order_data]):
            job.compressed(subject, compress(root, job.codec))


def _largest(meshes: Iterable[Sequence[dist.ProcessGroup]]) -> Sequence[dist.ProcessGroup]:
    return max(meshes, key=lambda mesh: math.prod(group.size() for group in mesh))


def _agree(job: Job, device: torch.device, meshes: Iterable[Sequence[Any]]) -> None:
    """Each mesh starts with the group, or None, that has gathered weights in the forward pass."""
    torch.get_device_module(device).synchronize(device)
    for shards, *replicas in meshes:
        if shards:
            job.agreement.check(shards, have_met=True)
        for group in filter(None, replicas):
            job.agreement.check(group, have_met=False)
