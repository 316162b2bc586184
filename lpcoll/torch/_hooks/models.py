"""Tells which models can be served, and finds their parts."""

import re
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from lpcoll.torch._hooks.unserved import loaded_class, refusal

Kind = Literal["DDP", "replicate", "FSDP1", "FSDP2"]

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")

_remembered: "weakref.WeakKeyDictionary[Any, dict[str, torch.Tensor]]" = weakref.WeakKeyDictionary()


class Parameters(NamedTuple):
    """A model's parameters.

    Attributes:
        sizes: their numbers of values, by name.
        aliases: maps each name that a user may know one by to its name in `sizes`. A tied
            parameter has several, and wrappers around inner modules add to theirs.
    """

    sizes: dict[str, int]
    aliases: dict[str, str]


def unwrap(model: Any) -> Any:
    """Return the model inside `torch.compile`'s wrapper, or else `model`."""
    # Not getattr(): FSDP1 and other wrappers pass it on to a compiled module within them.
    attributes = getattr(model, "__dict__", {})
    return (attributes | attributes.get("_modules", {})).get("_orig_mod", model)


def kind_of(model: Any) -> Kind:
    """Tell what makes a model data-parallel, or raise why it is not served."""
    if isinstance(model, DistributedDataParallel):
        return "DDP"
    if isinstance(model, torch.nn.Module):
        if fsdp_modules(model):
            return "FSDP2"
        if fsdp1_modules(model):
            return "FSDP1"
        if isinstance(model, loaded_class("torch.distributed._composable.replicate", "DDP")):
            return "replicate"
    raise refusal(model)


def fsdp_modules(model: torch.nn.Module) -> list[Any]:
    """Return every module on which `fully_shard` was called."""
    kind = loaded_class("torch.distributed.fsdp", "FSDPModule")
    return [module for module in model.modules() if isinstance(module, kind)]


def fsdp1_modules(model: torch.nn.Module) -> dict[str, Any]:
    """Return every `FullyShardedDataParallel`, by the prefix of its parameters' names."""
    kind = loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")
    return {
        f"{name}." if name else "": module
        for name, module in model.named_modules()
        if isinstance(module, kind)
    }


def ddp_of(model: torch.nn.Module) -> DistributedDataParallel | None:
    """Return the DDP that reduces a model's gradients, if one does. Collective."""
    kind = kind_of(model)
    if kind != "replicate":
        return model if kind == "DDP" else None
    from torch.distributed._composable.replicate import replicate

    state = replicate.state(model)
    if not state.has_initialized:  # it would wait for the first forward pass
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("the model is on the meta device; give it its weights first")
        # Not lazy_init(), after which the model's register_comm_hook() would have no effect.
        state.init(*state._init_args, **state._init_kwargs)
        state.register_comm_hook()
    return state._ddp


def has_hook(ddp: DistributedDataParallel) -> bool:
    """Tell whether one is registered. `_comm_hooks` cannot: a copy lists hooks that it lacks."""
    return ddp.logger is not None and bool(ddp._get_ddp_logging_data().get("comm_hook"))


def check_ddp(ddp: DistributedDataParallel) -> None:
    """Refuse the settings under which a hook does not see all gradients on one device."""
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        raise ValueError(
            "lpcoll needs to see every bucket of every step; build DistributedDataParallel "
            "without skip_all_reduce_unused_params"
        )
    if getattr(ddp, "_use_python_reducer", False):
        raise ValueError(
            "lpcoll needs DistributedDataParallel's buckets; leave "
            "torch._dynamo.config.optimize_ddp at its default"
        )
    if ddp._delay_all_reduce_all_params:
        raise ValueError(
            "lpcoll needs DistributedDataParallel's buckets, and delay_all_reduce_named_params "
            "has left it none"
        )
    devices = {parameter.device for parameter in ddp._module_parameters}
    if len(devices) > 1:
        raise ValueError(
            f"the model is spread over {', '.join(sorted(map(str, devices)))}; lpcoll needs one "
            "process for each GPU"
        )


def check_devices(model: torch.nn.Module) -> None:
    """Refuse the accelerators whose memory lpcoll cannot read."""
    for name, parameter in _inner(model).named_parameters():
        # FSDP2 models are often built on the meta device, and given memory later.
        if parameter.device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(
                f"lpcoll serves models on the CPU or on CUDA, and {name} is on {parameter.device}"
            )


def parameters_of(model: torch.nn.Module) -> Parameters:
    """Return the sizes and names of a served model's parameters."""
    if kind_of(model) == "FSDP1":
        return _flattened_parameters(model)
    parameters = named_parameters(model)
    names = {parameter: name for name, parameter in parameters.items()}
    return Parameters(
        {name: parameter.numel() for name, parameter in parameters.items()},
        {
            alias: names[parameter]
            for name, parameter in [*_registered(model), *parameters.items()]
            if parameter in names
            for alias in (plain_name(name), name)
        },
    )


def named_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters by the names that they have without DDP."""
    if model in _remembered:
        return _remembered[model]
    names: dict[torch.Tensor, str] = {}
    for name, parameter in [*_inner(model).named_parameters(), *_registered(model)]:
        names.setdefault(parameter, name)
    # One of a lazy module has no size yet. DDP and FSDP2 take it only if told to ignore it.
    return {name: parameter for parameter, name in names.items() if not is_lazy(parameter)}


def _registered(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """DDP and FSDP2 also reduce those that a model's own `named_parameters` leaves out."""
    yield from torch.nn.Module.named_parameters(_inner(model), remove_duplicate=False)


def remember_parameters(model: torch.nn.Module) -> None:
    """Note the parameters that DDP was built with, for a `HookState` that is made much later.

    Tensor parallelism, for one, takes some out of the module in its first forward pass.
    """
    _remembered.setdefault(model, named_parameters(model))


def plain_name(name: str) -> str:
    """Return a parameter's name without what wrappers have added."""
    return _WRAPPERS.sub("", name)


def flat_parameters(model: torch.nn.Module) -> Iterator[tuple[Any, str, Any]]:
    """Yield each FSDP1 module that has parameters, their names' prefix, and its flat parameter."""
    for prefix, module in fsdp1_modules(model).items():
        if module._handle is not None:
            yield module, prefix, module._handle.flat_param


def _flattened_parameters(model: torch.nn.Module) -> Parameters:
    sizes, aliases = {}, {}
    for _, prefix, flat in flat_parameters(model):
        for name, size in zip(flat._fqns, flat._numels, strict=True):
            name = plain_name(prefix + name)
            sizes[name], aliases[name] = size, name
        for tied in flat._shared_param_infos:
            alias = ".".join(filter(None, (tied.module_name, tied.param_name)))
            name = ".".join(filter(None, (tied.prim_module_name, tied.prim_param_name)))
            aliases[plain_name(prefix + alias)] = plain_name(prefix + name)
    return Parameters(sizes, aliases)


def _inner(model: torch.nn.Module) -> Any:
    return unwrap(model.module) if isinstance(model, DistributedDataParallel) else model
