"""The one line that a training script adds."""

from typing import Any

import torch

from lpcoll._codec import Codec
from lpcoll.torch import _models
from lpcoll.torch._ddp import hook
from lpcoll.torch._state import HookState


def compress(
    model: torch.nn.Module,
    codec: str | Codec = "adaptive:bits=8",
    error_feedback: bool = False,
    **options: Any,
) -> HookState:
    """Quantize a DDP model's gradients from now on. Every rank must call it alike."""
    model = _models.unwrap(model)
    state = HookState(model, codec, error_feedback, **options)
    model.register_comm_hook(state, hook)
    return state
