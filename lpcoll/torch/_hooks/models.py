"""Tells which models can be served, and finds their parts."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def unwrap(model: Any) -> Any:
    """Return the model inside `torch.compile`'s wrapper, or else `model`."""
    return getattr(model, "_orig_mod", model)


def fsdp_modules(model: torch.nn.Module) -> list[Any]:
    """Return every module on which `fully_shard` was called."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and DDP does not need it
    kind = getattr(fsdp, "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def served_parameters(model: Any) -> dict[str, torch.Tensor]:
    """Return the parameters by name, or say what the model lacks."""
    if isinstance(model, DistributedDataParallel):
        _check_ddp(model)
        model = unwrap(model.module)
    elif not (isinstance(model, torch.nn.Module) and fsdp_modules(model)):
        raise TypeError(
            f"lpcoll needs a data-parallel model, not a {type(model).__name__}; wrap it in "
            "DistributedDataParallel, or call fully_shard (FSDP2, torch 2.9 or later) on it, first"
        )
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        # FSDP2 models are often built on the meta device, and given memory later.
        if parameter.device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(
                f"lpcoll serves models on the CPU or on CUDA, and {name} is on {parameter.device}"
            )
    return parameters


def device_of(model: DistributedDataParallel) -> torch.device:
    """Return the one device that has the gradients which DDP reduces."""
    devices = {parameter.device for parameter in model._module_parameters}
    if len(devices) > 1:
        raise ValueError(
            f"the model is spread over {', '.join(sorted(map(str, devices)))}; lpcoll needs one "
            "process for each GPU"
        )
    return devices.pop()


def aliases(model: torch.nn.Module, parameters: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Map each name that a user may know a parameter by to its name in `parameters`.

    A tied parameter has several, and wrappers around inner modules add to theirs.
    """
    names = {parameter: name for name, parameter in parameters.items()}
    inner = unwrap(model.module) if isinstance(model, DistributedDataParallel) else model
    return {
        alias: names[parameter]
        for name, parameter in inner.named_parameters(remove_duplicate=False)
        for alias in (_WRAPPERS.sub("", name), name)
    }


def _check_ddp(model: DistributedDataParallel) -> None:
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise ValueError(
            "lpcoll needs to see every bucket of every step; build DistributedDataParallel "
            "without skip_all_reduce_unused_params"
        )
    if getattr(model, "_use_python_reducer", False):
        raise ValueError(
            "lpcoll needs DistributedDataParallel's buckets; leave "
            "torch._dynamo.config.optimize_ddp at its default"
        )
