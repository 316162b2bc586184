"""The communication hook for FSDP1, `FullyShardedDataParallel`.

A unit's gradients lie end to end in one flat buffer, of which each rank owns an equal run.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._hooks import models
from lpcoll.torch._hooks.calls import Call
from lpcoll.torch._hooks.counters import Baseline
from lpcoll.torch._hooks.gradients import Gradients
from lpcoll.torch._hooks.routes import Route
from lpcoll.torch._hooks.shards import Part, split_row, unpack
from lpcoll.torch._hooks.steps import Steps, cached_routes

_HYBRID = ("HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
_EXTRA = Baseline(exact_bytes=0, is_coded=True, is_gradient=False)  # FSDP1 makes no such call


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
    sizes = list(models.parameters_of(model).sizes.values())
    steps = Steps(gradients)
    connect = cached_routes(steps, model, sizes, options)

    units = {}  # installed once no route has refused a codec
    for module, prefix, flat in models.flat_parameters(model):
        routes = connect(module.compute_device, *mesh_of(module))
        units[module] = _Unit(module, _widths(prefix, flat), routes, steps)
    for module in modules:
        module._comm_hook, module._comm_hook_state = hook, units.get(module)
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


def _within(widths: Mapping[str, int], run: slice) -> dict[str, int]:
    """Return the widths of what lies in one run of the buffer."""
    inside, start = {}, 0
    for name, width in widths.items():
        if (overlap := min(start + width, run.stop) - max(start, run.start)) > 0:
            inside[name] = overlap
        start += width
    return inside


class _Unit:
    """The collectives on one flat gradient."""

    def __init__(
        self, module: Any, widths: dict[str, int], routes: Sequence[Route], steps: Steps
    ) -> None:
        self._steps = steps
        handle, gradients = module._handle, steps.gradients
        if handle.flat_param.requires_grad:
            for name in widths:
                for route in routes:
                    check = functools.partial(route.check, dtype=handle._reduce_dtype)
                    gradients.require(name, check)

        self._scatter: Callable[[Tensor, Tensor], None] | None = None
        self._among_replicas: _AllReduce | None = None
        if handle.uses_sharded_strategy:
            route, total = routes[0], sum(widths.values())
            widths[next(reversed(widths))] += -total % route.size
            length = -(-total // route.size)
            run = slice(route.rank * length, (route.rank + 1) * length)
            if len(routes) > 1 and route.share.parts == route.size:  # as for HSDP under FSDP2
                self._scatter = functools.partial(_scatter_exactly, module.process_group)
            else:
                self._scatter = _ReduceScatter(widths, run, route, gradients)
            widths = _within(widths, run)
        if len(routes) > 1 or not handle.uses_sharded_strategy:
            parts = split_row(widths, gradients.pinned)
            self._among_replicas = _AllReduce(parts, "@replicas", routes[-1], gradients)

    def reduce(self, gradient: Tensor, shard: Tensor | None) -> None:
        self._steps.enter(gradient)
        result = gradient if shard is None else shard
        if self._scatter:
            self._scatter(gradient, result)
        if self._among_replicas:
            row = result.view(1, -1)
            unpack(self._among_replicas.parts, self._among_replicas(row), row)
        if self._steps.gradients.error_feedback:
            self._steps.gradients.feedback.note_results([result])


def _scatter_exactly(group: dist.ProcessGroup, gradient: Tensor, shard: Tensor) -> None:
    group._reduce_scatter_base(shard, gradient.div_(group.size())).wait()


def _calls(
    collective: Any, arrays: Sequence[tuple[str, Part, Tensor]], route: Route, gradients: Gradients
) -> list[Call]:
    """Return a call for each key, part and input."""
    share = route.share
    planned = {
        share.mark(key): (share.of(x.numel()), gradients.codec_for(part.names[0]))
        for key, part, x in arrays
    }
    feedback = gradients.feedback_for(planned, like=arrays[0][2])
    return [
        Call(collective, key, gradients.nonce(key), [x.view(-1)], [codec], [feedback[key]], "avg")
        for (key, (_, codec)), (_, _, x) in zip(planned.items(), arrays, strict=True)
    ]


class _AllReduce:
    """Averages some parts of a row, with a call for each."""

    def __init__(
        self, parts: Sequence[Part], suffix: str, route: Route, gradients: Gradients
    ) -> None:
        self.parts = parts
        self._keys = [part.names[0] + suffix for part in parts]
        self._route, self._gradients = route, gradients
        for key, part in zip(self._keys, parts, strict=True):
            gradients.expect(key, part.width, route.share)

    def __call__(self, row: Tensor, baseline: Baseline | None = None) -> list[Tensor]:
        """Return each part's average."""
        packed = [part.pack(row) for part in self.parts]
        arrays = list(zip(self._keys, self.parts, packed, strict=True))
        calls = _calls("allreduce", arrays, self._route, self._gradients)
        baselines = [baseline or self._route.baseline(call) for call in calls]
        self._gradients.counters.add(self._route.run(calls), baselines)
        return packed


class _ReduceScatter:
    """Averages a flat gradient into this rank's `run` of it.

    The ranks' runs hold different parameters, so a codec's part cannot be scattered on its own.
    The largest part's codec takes the whole buffer, with zeros in place of the other parts. Those
    are mostly a few biases, and are all-reduced.
    """

    def __init__(
        self, widths: Mapping[str, int], run: slice, route: Route, gradients: Gradients
    ) -> None:
        *others, self._largest = sorted(split_row(widths, gradients.pinned), key=lambda p: p.width)
        self._key = self._largest.names[0] + "@flat"
        self._others = _AllReduce(others, "@apart", route, gradients)
        self._run, self._route, self._gradients = run, route, gradients
        gradients.expect(self._key, sum(widths.values()), route.share)

    def __call__(self, gradient: Tensor, shard: Tensor) -> None:
        parts = self._others.parts
        averages = self._others(gradient.view(1, -1), _EXTRA) if parts else []
        if places := [gradient[columns] for part in parts for columns in part.columns]:
            torch._foreach_zero_(places)

        arrays = [(self._key, self._largest, gradient)]
        (call,) = _calls("reduce_scatter", arrays, self._route, self._gradients)
        call = call._replace(out=shard)
        self._gradients.counters.add(self._route.run([call]), [self._route.baseline(call)])

        run = self._run
        for part, average in zip(parts, averages, strict=True):
            pieces = average.view(-1).split([c.stop - c.start for c in part.columns])
            for columns, piece in zip(part.columns, pieces, strict=True):
                start, stop = max(columns.start, run.start), min(columns.stop, run.stop)
                if start < stop:
                    mine = piece[start - columns.start : stop - columns.start]
                    shard[start - run.start : stop - run.start] = mine
