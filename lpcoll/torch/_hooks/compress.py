"""The one line that a training script adds."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll.torch._common.arguments import check_options, keywords_of
from lpcoll.torch._hooks import fsdp, models
from lpcoll.torch._hooks.ddp import hook
from lpcoll.torch._hooks.state import HookState


def compress(
    model: torch.nn.Module,
    codec: str | Codec = "adaptive:bits=8",
    error_feedback: bool = False,
    *,
    weight_codec: str | Codec | None = None,
    **options: Any,
) -> HookState:
    """Quantize a DDP or FSDP2 model's gradients from now on. Every rank must call it alike.

    Args:
        model: a `DistributedDataParallel` model, or one that `fully_shard` was called on.
        codec: for the gradients.
        error_feedback: whether to add what one step rounds away to the next.
        weight_codec: for FSDP2's all-gather of the weights. The shards that the optimizer updates
            keep their precision.
        **options: keywords of `HookState`, such as `overrides`, and of `lpcoll.Communicator`.

    Returns:
        The model's state, for its statistics and for checkpoints.
    """
    check_options(compress, options, keywords_of(HookState, Communicator))
    model = models.unwrap(model)
    if not isinstance(model, DistributedDataParallel):
        weights = None if weight_codec is None else Codec(weight_codec)
        state = HookState(model, codec, error_feedback, **options)
        fsdp.install(model, state._gradients, weights, state._communicator_options)
        return state

    if weight_codec is not None:
        raise ValueError("weight_codec is for FSDP2; DDP sends only gradients, so leave it out")
    if model._get_ddp_logging_data().get("comm_hook"):  # a copy lists hooks that it lacks
        raise ValueError(
            "the model has a communication hook already, and DDP takes only one; to change "
            "lpcoll's codec, set state.codec"
        )
    state = HookState(model, codec, error_feedback, **options)
    model.register_comm_hook(state, hook)
    return state
