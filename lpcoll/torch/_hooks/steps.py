"""The steps of a sharded model, whose units reduce their gradients one by one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll.torch import _groups
from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._hooks.connect import open_routes
from lpcoll.torch._hooks.gradients import Gradients, in_backward
from lpcoll.torch._hooks.meshes import Mesh
from lpcoll.torch._hooks.routes import Route


class Steps:
    """Makes a step of each backward pass that reduces gradients."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self.routes: list[Route] = []
        self.meshes: list[Mesh] = []
        self._like: Tensor | None = None  # on the gradients' device, once a step has begun

    @property
    def has_begun(self) -> bool:
        """Whether this backward pass has reduced any gradient."""
        return self._like is not None

    def enter(self, gradient: Tensor) -> None:
        """Begin a step, unless one has begun."""
        if not self.has_begun:
            self._like = gradient.new_empty(0)
            self.gradients.begin_step(gradient)

    def end_after(self, owner: object, method_name: str) -> None:
        """End steps after a method that FSDP calls when it is done with a backward pass.

        autograd cannot tell when that is: reentrant checkpointing nests passes, and pipeline
        schedules reduce gradients after theirs.
        """
        method = getattr(owner, method_name)

        @uncompiled
        def call_and_end() -> None:
            method()
            if in_backward():  # other units may have gradients left to reduce
                torch.autograd.Variable._execution_engine.queue_callback(self._end)
            else:
                self._end()

        setattr(owner, method_name, call_and_end)

    @uncompiled
    def _end(self) -> None:
        like, self._like, overflows = self._like, None, None
        if like is None:
            return
        if self.gradients.error_feedback:  # only a shard's owners have seen it overflow
            overflows = self.gradients.feedback.overflows(like)
            for route in self.routes:
                overflows = route.total(overflows)
        is_whole = all(mesh.is_whole() for mesh in self.meshes)
        for mesh in self.meshes if is_whole else ():
            mesh.end_step()
        self.gradients.end_step(overflows, is_whole)


def cached_meshes(
    steps: Steps, model: torch.nn.Module, sizes: list[int], options: Mapping[str, Any]
) -> Callable[..., tuple[Mesh, Route | None]]:
    """Return a function that connects a unit's ranks, once for all units that have the same.

    It takes a device, the group that shards the unit and that of its replicas, of which one may
    be None. It returns their mesh, and the route among the shards.
    """

    @functools.cache
    def connect(device: torch.device, *groups: dist.ProcessGroup) -> list[Route]:
        pinned, clock = steps.gradients.pinned, steps.gradients.counters.clock
        routes = open_routes(
            groups, device, options, model=model, sizes=sizes, pinned=pinned, clock=clock
        )
        steps.routes += routes
        return routes

    @functools.cache
    def mesh_of(
        device: torch.device, shards: dist.ProcessGroup | None, replicas: dist.ProcessGroup | None
    ) -> tuple[Mesh, Route | None]:
        groups = [*filter(None, (shards, replicas))]
        routes = connect(device, *groups)
        scatter = among_shards = routes[0] if shards else None
        is_regular = True
        if shards and replicas:
            shape = tuple(route.share.parts for route in routes)
            is_regular = len(set(_groups.gather_over(groups, device, shape))) == 1
            # Shards that are one local group have both steps already; NCCL keeps its own.
            scatter = None if routes[0].share.parts == routes[0].size else scatter
        mesh = Mesh(steps.gradients, scatter, routes[-1] if replicas else None, is_regular)
        steps.meshes.append(mesh)
        return mesh, among_shards

    return mesh_of
