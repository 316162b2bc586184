"""FSDP2's reduce-scatter and all-gather, and HSDP's all-reduce, through lpcoll."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll._codec import Codec
from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._common.reductions import core_op, premultiplied
from lpcoll.torch._common.work import Work
from lpcoll.torch._hooks import fsdp_backward, models, packed_residuals, unit_waits
from lpcoll.torch._hooks.calls import Call, Outcome
from lpcoll.torch._hooks.fsdp_forward import Prefetcher
from lpcoll.torch._hooks.gradients import Gradients
from lpcoll.torch._hooks.meshes import Mesh
from lpcoll.torch._hooks.routes import Route
from lpcoll.torch._hooks.shards import Layout
from lpcoll.torch._hooks.stages import Stage
from lpcoll.torch._hooks.steps import Steps, cached_meshes

_AMONG_REPLICAS = "@replicas"  # marks the residuals of HSDP's all-reduce


def install(
    model: torch.nn.Module,
    gradients: Gradients,
    weight_codec: Codec | None,
    options: Mapping[str, Any],
) -> None:
    """Replace the collectives of every `fully_shard` unit; FSDP2's setters do not recurse."""
    units = find_units(model)
    if any(map(is_compressed, units)):
        raise ValueError("the model is compressed already; to change that, set state.codec")
    names = {parameter: name for name, parameter in models.named_parameters(model).items()}
    sizes = [parameter.numel() for parameter in names]
    steps = Steps(gradients)
    connect = cached_meshes(steps, model, sizes, options)
    reductions = fsdp_backward.Reductions()
    prefetcher_of = functools.cache(functools.partial(Prefetcher, model))

    def overlap_on_cpu(unit: Any, module: Any, among_shards: Route | None) -> None:
        if among_shards:
            unit.unshard_async_op = True
            state = module._get_fsdp_state()
            prefetcher_of(among_shards).adopt(unit, lambda: bool(state._states_to_forward_prefetch))
        reductions.adopt(unit)

    changes: list[Callable[[], None]] = []  # made once no route has refused a codec
    for number, (unit, module) in enumerate(units.items()):
        shards = {
            # A unit keeps the parameters of a layer that was taken out of the model.
            names.get(_parameter_of(shard), f"unit {number}'s parameter {index}"): shard
            for index, shard in enumerate(unit.fsdp_params)
        }
        mesh, among_shards = connect(unit.device, *groups_of(unit))
        changes.append(functools.partial(unit_waits.time_fsdp2, unit, gradients.counters.clock))
        for name, shard in shards.items():
            dtype = shard.mp_policy.reduce_dtype or _compute_dtype(shard)
            mesh.track(name, shard.sharded_param.numel(), dtype)
        if mesh.scatter:
            stage = Stage(mesh, mesh.scatter, number, "")
            reduce_scatter = _ReduceScatter(shards, stage, steps, module)
            changes.append(functools.partial(module.set_custom_reduce_scatter, reduce_scatter))
        if among_shards and weight_codec is not None:
            all_gather = _AllGather(shards, among_shards, mesh, weight_codec)
            changes.append(functools.partial(module.set_custom_all_gather, all_gather))
        if mesh.replicas:
            # HSDP's all-reduce has no setter, so the unit gets a group that does it our way.
            stage = Stage(mesh, mesh.replicas, number, _AMONG_REPLICAS)
            mesh_info = copy.copy(unit.mesh_info)
            mesh_info.replicate_process_group = _Replicas(_Reduction(shards, stage, steps, module))
            changes.append(functools.partial(setattr, unit, "mesh_info", mesh_info))
            changes.append(functools.partial(_unwrap_errors, unit))
        if all(route.overlaps_on_cpu for route in filter(None, (among_shards, mesh.replicas))):
            changes.append(functools.partial(overlap_on_cpu, unit, module, among_shards))
        changes.append(functools.partial(steps.end_after, unit, "finalize_backward"))
    for change in changes:
        change()


def find_units(model: torch.nn.Module) -> dict[Any, Any]:
    """Return a module for each group of parameters that FSDP2 communicates as one."""
    units: dict[Any, Any] = {}
    for module in models.fsdp_modules(model):
        if not hasattr(module, "set_custom_reduce_scatter"):
            raise ValueError(f"lpcoll needs torch 2.9 or later for FSDP2, not {torch.__version__}")
        found = units_of(module)
        if len(found) > 1:
            raise ValueError(
                f"{type(module).__name__} shards its parameters over several meshes; lpcoll "
                "needs one call of fully_shard for each mesh"
            )
        units |= dict.fromkeys(found, module)
    return units


def units_of(module: Any) -> list[Any]:
    """Return a module's own units. Later releases of torch give it one for each mesh."""
    state = module._get_fsdp_state()
    units = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if units is None else units))


def groups_of(unit: Any) -> tuple[dist.ProcessGroup | None, dist.ProcessGroup | None]:
    """Return the group that shards a unit, and that of its replicas."""
    shards = getattr(unit.mesh_info, "shard_process_group", None)
    return shards, getattr(unit.mesh_info, "replicate_process_group", None)


def is_compressed(unit: Any) -> bool:
    """Tell whether `install` has changed a unit."""
    return isinstance(unit._reduce_scatter_comm, _Hook) or isinstance(groups_of(unit)[1], _Replicas)


class _Hook:
    """A collective on one unit's flat buffer. `shards` are FSDP2's own records, by name."""

    def __init__(self, shards: Mapping[str, Any], route: Route, gradients: Gradients) -> None:
        self.route = route
        self._shards = shards
        self._widths = {name: s.padded_sharded_param_size.numel() for name, s in shards.items()}
        self._gradients = gradients

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Give FSDP2 a buffer."""
        return torch.empty(*size, dtype=dtype, device=device)


class _Reduction(_Hook):
    """Reduces a buffer of gradients."""

    def __init__(self, shards: Mapping[str, Any], stage: Stage, steps: Steps, module: Any) -> None:
        super().__init__(shards, stage.route, steps.gradients)
        self._steps, self._stage = steps, stage
        self._stage.expect(Layout.side_by_side(self._widths))
        self._can_reduce_unused = hasattr(module, "set_reduce_scatter_unused_params")
        for name, shard in shards.items():
            if shard.sharded_param.requires_grad:
                dtype = shard.mp_policy.reduce_dtype or _compute_dtype(shard)
                steps.gradients.require(name, functools.partial(self.route.check, dtype=dtype))

    def reduce(self, x: Tensor, out: Tensor | None, op: dist.ReduceOp) -> None:
        """Reduce flat `x` into flat `out`, or else in place."""
        self._steps.enter(x)
        result, gradients = x if out is None else out, self._gradients
        widths = self._trained(result.numel())
        if gradients.error_feedback:
            for packed in packed_residuals.of_fsdp2(widths, self._stage, gradients.pinned):
                packed.pay_out(gradients.feedback, x, core_op(op))
        self._stage.reduce(Layout.side_by_side(widths), x, out, core_op(op))
        if gradients.error_feedback:
            gradients.feedback.note_results([result])

    def _trained(self, width: int) -> dict[str, int]:
        """Return the widths of the parameters that fill a row; none if they are not known."""
        trained = {
            name: self._widths[name]
            for name, shard in self._shards.items()
            if shard.sharded_param.requires_grad
        }
        if sum(trained.values()) == width:
            return trained
        advice = ", or call set_reduce_scatter_unused_params(True)" * self._can_reduce_unused
        warnings.warn(
            f"some of the parameters that are sharded with {next(iter(self._shards))} got no "
            "gradient, so lpcoll cannot tell the rest apart and reduces them exactly; freeze the "
            f"unused ones{advice}",
            stacklevel=1,
        )
        return {}


class _ReduceScatter(_Reduction):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        # FSDP2 waits for nothing that this returns, but for its stream.
        self.reduce(premultiplied(input_tensor, op), output_tensor, op)


class _Wrapped(BaseException):
    """Takes an error past `dist.all_reduce`, whose handler fails on an unregistered group."""


def _unwrap_errors(unit: Any) -> None:
    post_backward = unit.post_backward

    @uncompiled
    def post_backward_and_unwrap(*arguments: Any) -> Any:
        try:
            return post_backward(*arguments)
        except _Wrapped as wrapped:
            (error,) = wrapped.args
        raise error

    unit.post_backward = post_backward_and_unwrap


class _Replicas(dist.ProcessGroup):  # type: ignore[misc]
    """As much of a process group as HSDP uses."""

    def __init__(self, all_reduce: _Reduction) -> None:
        super().__init__(all_reduce.route.rank, all_reduce.route.size)
        self._all_reduce = all_reduce

    def allreduce(self, tensors: Sequence[Tensor], opts: Any) -> Work:
        x, op = tensors[0], opts.reduceOp
        if (scaled := premultiplied(x, op)) is not x:
            x.copy_(scaled)
        try:
            self._all_reduce.reduce(x, None, op)
        except Exception as error:
            raise _Wrapped(error) from None
        return Work()


class _AllGather(_Hook):
    """Quantizes the weights of all parameters whose gradients are not pinned to exact."""

    def __init__(self, shards: Mapping[str, Any], route: Route, mesh: Mesh, codec: Codec) -> None:
        super().__init__(shards, route, mesh.gradients)
        self._mesh, self._layout = mesh, Layout.side_by_side(self._widths)
        pinned = mesh.gradients.pinned
        self._codecs = [EXACT if pinned.get(name) == EXACT else codec for name in shards]
        self._indices = []
        for (name, shard), each in zip(shards.items(), self._codecs, strict=True):
            dtype = _compute_dtype(shard)
            self._indices.append(mesh.track_weights(name, shard.sharded_param.numel(), dtype, each))
            if dtype.is_floating_point and dtype.itemsize > 1:
                route.transport.check(each, dtype)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        if (
            group.size() != self.route.size  # resharded to fewer ranks: quantized once already
            or input_tensor.numel() != sum(self._widths.values())  # a tensor subclass's own form
            or not input_tensor.is_floating_point()
            or input_tensor.itemsize == 1
        ):
            return group._allgather_base(output_tensor, input_tensor)
        gradients, key = self._gradients, f"weights of {self._layout.names[0]}"
        codecs = [EXACT] * len(self._codecs) if gradients.warming_up else self._codecs
        call = Call(
            "allgather",
            key,
            gradients.nonce(key),  # so both passes, and all replicas, see the same weights
            [input_tensor],
            codecs,
            [None] * len(codecs),
            out=output_tensor,
            widths=self._layout.widths,
        )

        def deliver(finish: Callable[[], Outcome]) -> None:
            measures = gradients.counters.add(finish(), [self.route.baseline(call)])
            self._mesh.note_gather(self._indices, measures)

        if async_op and self.route.overlaps_on_cpu:
            return Work(copies=[functools.partial(deliver, self.route.start([call]).finish)])
        deliver(functools.partial(self.route.run, [call]))
        return None


def _parameter_of(shard: Any) -> Any:
    return getattr(shard._module_info.module, shard._module_info.param_name)


def _compute_dtype(shard: Any) -> torch.dtype:
    return shard.mp_policy.param_dtype or shard.sharded_param.dtype
