"""Compressed gradients under Hugging Face Accelerate."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate import Accelerator

from lpcoll._codec import Codec
from lpcoll.torch._trainers import Compression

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

    `save_state` and `load_state` then cover each rank's residuals. The arguments after `model`
    are those of `lpcoll.torch.compress`.
    """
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
