"""Compressed gradients under Hugging Face Accelerate."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate import Accelerator

from lpcoll._codec import Codec
from lpcoll.torch._common.arguments import check_options
from lpcoll.torch._trainers import Compression, compress_keywords

__all__ = ["compress"]

_models_so_far: WeakKeyDictionary[Accelerator, int] = WeakKeyDictionary()


def compress(
    accelerator: Accelerator,
    model: torch.nn.Module,
    codec: str | Codec = "adaptive:bits=8",
    error_feedback: bool = False,
    **options: Any,
) -> Compression:
    """Quantize the gradients of a model from `accelerator.prepare`. Every rank must call it.

    `save_state` and `load_state` then cover each rank's residuals.

    Args:
        accelerator: the one that prepared the model.
        model: what `accelerator.prepare` returned.
        codec: for the gradients; it may be "auto".
        error_feedback: whether to add what one step rounds away to the next.
        **options: keywords of `lpcoll.torch.compress`.

    Returns:
        An object whose `stats()` tell what was saved, and whose `report()` what that cost.
    """
    check_options(compress, options, compress_keywords())
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"the first argument is the Accelerator, not {type(accelerator).__name__}")
    if not getattr(model, "_is_accelerate_prepared", False):
        raise ValueError("pass the model that accelerator.prepare returned")
    compression = Compression(codec, error_feedback, **options)
    compression._attach(model, accelerator.scaler)
    number = _models_so_far.get(accelerator, 0)
    _models_so_far[accelerator] = number + 1
    stem = f"lpcoll_model{number}"
    accelerator.register_save_state_pre_hook(
        lambda _models, _weights, directory: compression._save_files(directory, stem)
    )
    accelerator.register_load_state_pre_hook(
        lambda _models, directory: compression._load_files(directory, stem)
    )
    return compression
