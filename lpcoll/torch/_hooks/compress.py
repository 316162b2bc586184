"""The one line that a training script adds."""

from typing import Any

import torch

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll.torch._common.arguments import check_options, keywords_of
from lpcoll.torch._hooks import fsdp, fsdp1, models, provisional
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
    """Quantize a data-parallel model's gradients from now on. Every rank must call it alike.

    Args:
        model: a `DistributedDataParallel` or `FullyShardedDataParallel` model, or one that
            `fully_shard` or `replicate` was called on.
        codec: for the gradients; it may be "auto".
        error_feedback: whether to add what one step rounds away to the next.
        weight_codec: for FSDP2's all-gather of the weights. The shards that the optimizer updates
            keep their precision.
        **options: keywords of `HookState`, such as `overrides`, and of `lpcoll.Communicator`.

    Returns:
        The model's state, for its statistics and for checkpoints.
    """
    check_options(compress, options, keywords_of(HookState, Communicator))
    model = models.unwrap(model)
    kind = models.kind_of(model)
    if weight_codec is not None and kind != "FSDP2":
        raise ValueError(
            f"weight_codec is for FSDP2; under {kind} lpcoll sends only gradients, so leave it out"
        )
    weights = None if weight_codec is None else Codec(weight_codec)
    ddp = models.ddp_of(model)
    if ddp and models.has_hook(ddp):
        raise ValueError(
            "the model has a communication hook already, and DDP takes only one; to change "
            "lpcoll's codec, set state.codec"
        )
    state = HookState(model, codec, error_feedback, **options)
    if ddp:
        ddp.register_comm_hook(state, hook)
        return state
    provisional.withdraw(model)
    if kind == "FSDP1":
        fsdp1.install(model, state._gradients, state._communicator_options)
    else:
        fsdp.install(model, state._gradients, weights, state._communicator_options)
    return state
