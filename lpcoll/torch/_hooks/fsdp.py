"""FSDP2's reduce-scatter and all-gather, and HSDP's all-reduce, through lpcoll."""

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll._codec import Codec
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._common.reductions import core_op, premultiplied
from lpcoll.torch._common.work import Work
from lpcoll.torch._hooks import models
from lpcoll.torch._hooks.gradients import KEY_SEPARATOR, Gradients, in_backward, overflows
from lpcoll.torch._hooks.routes import Route, open_route
from lpcoll.torch._hooks.shards import Part, split_row

_AMONG_REPLICAS = "@replicas"  # marks the residuals of HSDP's all-reduce


def install(
    model: torch.nn.Module,
    gradients: Gradients,
    weight_codec: Codec | None,
    options: Mapping[str, Any],
) -> None:
    """Replace the collectives of every `fully_shard` unit; FSDP2's setters do not recurse."""
    units = _find_units(model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    steps = _Steps(gradients)

    @functools.cache
    def connect(group: dist.ProcessGroup, device: torch.device) -> Route:
        steps.routes.append(open_route(group, device, options))
        return steps.routes[-1]

    for unit, module in units.items():
        steps.end_after(unit)
        shards = {
            names[getattr(shard._module_info.module, shard._module_info.param_name)]: shard
            for shard in unit.fsdp_params
        }
        replicas = getattr(unit.mesh_info, "replicate_process_group", None)
        if group := getattr(unit.mesh_info, "shard_process_group", None):
            route = connect(group, unit.device)
            reduce_scatter = _ReduceScatter(shards, route, steps)
            # HSDP that shards within a local group has both steps already; NCCL keeps its own.
            if not (replicas and route.share.parts == route.size):
                module.set_custom_reduce_scatter(reduce_scatter)
            if weight_codec is not None:
                module.set_custom_all_gather(_AllGather(shards, route, gradients, weight_codec))
        if replicas:
            # HSDP's all-reduce has no setter, so the unit gets a group that does it our way.
            unit.mesh_info = copy.copy(unit.mesh_info)
            unit.mesh_info.replicate_process_group = _Replicas(
                _AllReduce(shards, connect(replicas, unit.device), steps)
            )


def _find_units(model: torch.nn.Module) -> dict[Any, Any]:
    """Return a module for each group of parameters that FSDP2 communicates as one."""
    units = {}
    for module in models.fsdp_modules(model):
        if not hasattr(module, "set_custom_reduce_scatter"):
            raise ValueError("this torch cannot replace FSDP2's collectives; upgrade it")
        state = module._get_fsdp_state()
        found = getattr(state, "_fsdp_param_groups", None)
        found = [state._fsdp_param_group] if found is None else found
        if len(found) > 1:
            raise ValueError(
                f"{type(module).__name__} shards its parameters over several meshes; lpcoll "
                "needs one call of fully_shard for each mesh"
            )
        for unit in filter(None, found):
            replicas = getattr(unit.mesh_info, "replicate_process_group", None)
            if isinstance(unit._reduce_scatter_comm, _Hook) or isinstance(replicas, _Replicas):
                raise ValueError("the model is compressed already; to change that, set state.codec")
            units[unit] = module
    return units


class _Steps:
    """Makes a step of each backward pass that reduces gradients."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self.routes: list[Route] = []
        self.overflowed = False
        self._begun = False

    def enter(self) -> None:
        """Begin a step, unless one has begun."""
        if not self._begun:
            self._begun, self.overflowed = True, False
            self.gradients.begin_step()

    def end_after(self, unit: Any) -> None:
        """End steps when FSDP2 is done with a backward pass.

        autograd cannot tell when that is: reentrant checkpointing nests passes, and pipeline
        schedules reduce gradients after theirs.
        """
        finalize_backward = unit.finalize_backward

        def finalize_and_end() -> None:
            finalize_backward()
            if in_backward():  # other units may have gradients left to reduce
                torch.autograd.Variable._execution_engine.queue_callback(self._end)
            else:
                self._end()

        unit.finalize_backward = finalize_and_end

    def _end(self) -> None:
        if not self._begun:
            return
        self._begun = False
        if self.gradients.error_feedback:  # only a shard's owners have seen it overflow
            for route in self.routes:
                self.overflowed = route.count(self.overflowed) > 0
        self.gradients.end_step(self.overflowed)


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
    """Reduces a buffer of gradients, with one call for each codec."""

    suffix: str

    def __init__(self, shards: Mapping[str, Any], route: Route, steps: _Steps) -> None:
        super().__init__(shards, route, steps.gradients)
        self._steps = steps
        rows = self.rows()
        for name, width in self._widths.items():
            steps.gradients.expect(name + self.suffix, rows * width, route.share)

    def rows(self) -> int:
        """The rows of the input. The output has one."""
        raise NotImplementedError

    def run(self, x: Tensor, out: Tensor, **options: Any) -> int:
        """Make the call, and return what it would have sent without a codec."""
        raise NotImplementedError

    def reduce(self, x: Tensor, out: Tensor, op: dist.ReduceOp) -> None:
        """Reduce flat `x` into flat `out`."""
        self._steps.enter()
        gradients, route = self._gradients, self.route
        rows, row = premultiplied(x, op).view(self.rows(), -1), out.view(1, -1)
        for part in self._parts(out.numel()):
            key = route.share.mark(KEY_SEPARATOR.join(name + self.suffix for name in part.names))
            codec = gradients.codec_for(part.names[0]) if part.names else EXACT
            result = part.room_for(row)
            gradients.seed_next_call(route.comm, key)
            exact_bytes = self.run(
                part.pack(rows),
                result,
                op=core_op(op),
                codec=codec,
                feedback=gradients.feedback_for(key, codec),
            )
            part.unpack(result, row)
            gradients.counters.add_gradients(route.comm.stats(), exact_bytes, codec != EXACT)
        if gradients.error_feedback:
            self._steps.overflowed |= overflows(out)

    def _parts(self, width: int) -> list[Part]:
        trained = {
            name: self._widths[name]
            for name, shard in self._shards.items()
            if shard.sharded_param.requires_grad
        }
        if sum(trained.values()) == width:
            return split_row(trained, self._gradients.pinned)
        warnings.warn(
            f"some of the parameters that are sharded with {next(iter(self._shards))} got no "
            "gradient, so lpcoll cannot tell the rest apart and reduces them exactly; freeze the "
            "unused ones, or call set_reduce_scatter_unused_params(True)",
            stacklevel=1,
        )
        return [Part([], [slice(0, width)])]


class _ReduceScatter(_Reduction):
    suffix = ""

    def rows(self) -> int:
        return self.route.size

    def run(self, x: Tensor, out: Tensor, **options: Any) -> int:
        return self.route.reduce_scatter(x, out, **options)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        self.reduce(input_tensor, output_tensor, op)  # FSDP2 waits for nothing that this returns


class _AllReduce(_Reduction):
    suffix = _AMONG_REPLICAS

    def rows(self) -> int:
        return 1

    def run(self, x: Tensor, out: Tensor, **options: Any) -> int:
        return self.route.allreduce(x, out, **options)


class _Replicas(dist.ProcessGroup):  # type: ignore[misc]
    """As much of a process group as HSDP uses."""

    def __init__(self, all_reduce: _AllReduce) -> None:
        super().__init__(all_reduce.route.rank, all_reduce.route.size)
        self._all_reduce = all_reduce

    def allreduce(self, tensors: Sequence[Tensor], opts: Any) -> Work:
        self._all_reduce.reduce(tensors[0], tensors[0], opts.reduceOp)
        return Work()


class _AllGather(_Hook):
    """Quantizes the weights of all parameters whose gradients are not pinned to exact."""

    def __init__(
        self, shards: Mapping[str, Any], route: Route, gradients: Gradients, codec: Codec
    ) -> None:
        super().__init__(shards, route, gradients)
        exact = {name: EXACT for name in shards if gradients.pinned.get(name) == EXACT}
        self._parts = [
            (part, exact.get(part.names[0], codec)) for part in split_row(self._widths, exact)
        ]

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
        row, rows = input_tensor.view(1, -1), output_tensor.view(self.route.size, -1)
        for part, weight_codec in self._parts:
            codec = EXACT if self._gradients.warming_up else weight_codec
            mine, everyone = part.pack(row), part.room_for(rows)
            # So the backward pass, and every replica, sees the weights of the forward pass.
            self._gradients.seed_next_call(self.route.comm, f"weights of {part.names[0]}")
            exact_bytes = self.route.allgather(mine, everyone, codec)
            part.unpack(everyone, rows)
            self._gradients.counters.add_bytes(self.route.comm.stats(), exact_bytes, codec != EXACT)
        return None
