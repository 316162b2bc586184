"""Says why a model is not served, and what there is for it."""

import sys
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

SERVED = "DDP, replicate(), FSDP1 and FSDP2"
FOR_DEEPSPEED = "use lpcoll.deepspeed.compress(engine), as docs/guides/deepspeed.md shows"
_LOSSY_GROUP = "a lossy process group can compress that (docs/guides/torch-backend.md)"


def loaded_class(module: str, name: str) -> Any:
    """Return a class for `isinstance`. If its module was never imported, nothing is of it."""
    return getattr(sys.modules.get(module), name, ())


def refusal(model: Any) -> TypeError:
    """Return the error for anything but a model that lpcoll serves."""
    return TypeError(f"lpcoll.torch does not serve this {type(model).__name__}: {_reason(model)}")


def _reason(model: Any) -> str:
    packages = [f"{kind.__module__}." for kind in type(model).__mro__]
    if any(each.startswith("deepspeed.") for each in packages):
        return f"DeepSpeed reduces the gradients itself; {FOR_DEEPSPEED}"
    if any(each.startswith("torch.distributed.pipelining.") for each in packages):
        return (
            "a pipeline sends activations, which lpcoll does not compress; if a stage's module is "
            "data-parallel too, pass stage.submod"
        )
    if not isinstance(model, torch.nn.Module):
        return f"it is not a model, and lpcoll.torch serves those of {SERVED}"
    if isinstance(model, torch.nn.DataParallel):
        return "DataParallel runs in one process, so no gradient travels between ranks"
    replicated = loaded_class("torch.distributed._composable.replicate", "DDP")
    for name, module in model.named_modules():
        if isinstance(module, (DistributedDataParallel, replicated)):
            return f"its data-parallel part is {name}; pass that, and likewise any other"
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        return f"DeepSpeed has sharded it; {FOR_DEEPSPEED}"
    if any("DataParallel" in kind.__name__ for kind in type(model).__mro__):
        return (
            f"it is from {type(model).__module__}, and only torch's own {SERVED} have the hooks "
            f"for it; if it reduces through torch.distributed, {_LOSSY_GROUP}"
        )
    dtensor = loaded_class("torch.distributed.tensor", "DTensor")
    if any(isinstance(parameter, dtensor) for parameter in model.parameters()):
        return (
            "it is only tensor-parallel, so it reduces no gradients among replicas; its ranks "
            f"exchange activations, and {_LOSSY_GROUP}"
        )
    return (
        "it is not data-parallel; if a wrapper or an engine trains it, pass that, and otherwise "
        "wrap it in DistributedDataParallel, or call fully_shard (FSDP2) on it, first"
    )
