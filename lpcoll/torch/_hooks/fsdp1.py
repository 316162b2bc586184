"""The communication hook for FSDP1, `FullyShardedDataParallel`.

A unit's gradients lie end to end in one flat buffer, of which each rank owns an equal run.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._hooks import models, packed_residuals, unit_waits
from lpcoll.torch._hooks.gradients import Gradients
from lpcoll.torch._hooks.meshes import Mesh
from lpcoll.torch._hooks.routes import Route
from lpcoll.torch._hooks.shards import Layout
from lpcoll.torch._hooks.stages import Stage
from lpcoll.torch._hooks.steps import Steps, cached_meshes

_HYBRID = ("HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
_AMONG_REPLICAS = "@run"  # marks the residuals of the all-reduce of a rank's run


def install(model: torch.nn.Module, gradients: Gradients, options: Mapping[str, Any]) -> None:
    """Give every unit a hook of its own.

    `register_comm_hook` would give all one state, from which a hook cannot tell whose gradients it
    has, and it refuses hybrid sharding.
    """
    modules = models.fsdp1_modules(model).values()
    if any(module._comm_hook is not None for module in modules):
        raise ValueError(
            "the model has a communication hook already, and FSDP1 takes only one; to change "
            "lpcoll's codec, set state.codec"
        )
    sizes = models.parameters_of(model).sizes
    steps = Steps(gradients)
    connect = cached_meshes(steps, model, [*sizes.values()], options)

    units = {}  # installed once no route has refused a codec
    for module, prefix, flat in models.flat_parameters(model):
        groups: list[dist.ProcessGroup | None] = [*mesh_of(module), None]
        if not module._handle.uses_sharded_strategy:
            groups = [None, module.process_group]
        mesh, among_shards = connect(module.compute_device, *groups[:2])
        widths = _widths(prefix, flat)
        for name in widths:
            mesh.track(name, sizes[name], module._handle._reduce_dtype)
        units[module] = _Unit(module, widths, mesh, among_shards, steps)
    for module in modules:
        module._comm_hook, module._comm_hook_state = hook, units.get(module)
    unit_waits.time_fsdp1(modules, steps)
    # Each has one until the first forward pass, and from then on the root's.
    for order in {module._exec_order_data for module in modules}:
        steps.end_after(order, "next_iter")


def mesh_of(module: Any) -> list[dist.ProcessGroup]:
    """Return a unit's group and, under hybrid sharding, that of its replicas."""
    is_hybrid = module.sharding_strategy.name in _HYBRID
    return [module.process_group, module._inter_node_pg] if is_hybrid else [module.process_group]


@uncompiled
def hook(unit: "_Unit", gradient: Tensor, shard: Tensor | None = None) -> None:
    """Average a flat gradient into this rank's shard, or under `NO_SHARD` in place."""
    unit.reduce(gradient, shard)


def _widths(prefix: str, flat: Any) -> dict[str, int]:
    """Return each parameter's values in the buffer, with the padding that follows them."""
    names, widths = iter(flat._fqns), {}
    for width, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            name = models.plain_name(prefix + next(names))
            widths[name] = 0
        widths[name] += width
    return widths


class _Unit:
    """The collectives on one flat gradient."""

    def __init__(
        self,
        module: Any,
        widths: dict[str, int],
        mesh: Mesh,
        among_shards: Route | None,
        steps: Steps,
    ) -> None:
        self._steps, self._group = steps, module.process_group
        handle, gradients = module._handle, steps.gradients
        if handle.flat_param.requires_grad:
            for name in widths:
                for route in filter(None, (among_shards, mesh.replicas)):
                    check = functools.partial(route.check, dtype=handle._reduce_dtype)
                    gradients.require(name, check)

        self._scatter: _Reduction | None = None
        self._among_replicas: _Reduction | None = None
        layout = Layout.side_by_side(widths)
        if among_shards:
            widths[next(reversed(widths))] += -sum(widths.values()) % among_shards.size
            layout = Layout.end_to_end(widths, among_shards.size)
            if mesh.scatter:
                self._scatter = _Reduction(layout, Stage(mesh, mesh.scatter, self, ""), gradients)
            layout = layout.row(among_shards.rank)
        if mesh.replicas:
            stage = Stage(mesh, mesh.replicas, self, _AMONG_REPLICAS)
            self._among_replicas = _Reduction(layout, stage, gradients)

    def reduce(self, gradient: Tensor, shard: Tensor | None) -> None:
        self._steps.enter(gradient)
        result = gradient if shard is None else shard
        if self._scatter:
            self._scatter(gradient, result)
        elif shard is not None:
            self._group._reduce_scatter_base(shard, gradient.div_(self._group.size())).wait()
        if self._among_replicas:
            self._among_replicas(result, None)
        if self._steps.gradients.error_feedback:
            self._steps.gradients.feedback.note_results([result])


class _Reduction:
    """Averages a flat gradient into this rank's run of it, or else in place."""

    def __init__(self, layout: Layout, stage: Stage, gradients: Gradients) -> None:
        self._layout, self._stage, self._feedback = layout, stage, gradients.feedback
        stage.expect(layout)
        self._packed = packed_residuals.of_fsdp1(layout, stage, gradients)

    def __call__(self, x: Tensor, out: Tensor | None) -> None:
        for packed in self._packed:
            packed.pay_out(self._feedback, x, "avg")
        self._stage.reduce(self._layout, x, out, "avg")
