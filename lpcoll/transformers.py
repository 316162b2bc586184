"""Compressed gradients under Hugging Face's Trainer."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from lpcoll._codec import Codec
from lpcoll.torch._common.arguments import check_options
from lpcoll.torch._trainers import Compression, compress_keywords

__all__ = ["compress"]


def compress(
    trainer: Trainer,
    codec: str | Codec = "adaptive:bits=8",
    error_feedback: bool = False,
    **options: Any,
) -> Compression:
    """Quantize the gradients in `trainer.train()`. Every rank must call it, before that.

    Checkpoints then hold each rank's residuals.

    Args:
        trainer: one that has not started to train.
        codec: for the gradients; it may be "auto".
        error_feedback: whether to add what one step rounds away to the next.
        **options: keywords of `lpcoll.torch.compress`.

    Returns:
        An object whose `stats()` tell what was saved, and whose `report()` what that cost.
    """
    check_options(compress, options, compress_keywords())
    if not isinstance(trainer, Trainer):
        raise TypeError(f"compress takes a transformers.Trainer, not {type(trainer).__name__}")
    if any(isinstance(each, _AtTrainBegin) for each in trainer.callback_handler.callbacks):
        raise ValueError("this trainer is compressed already; set state.codec to change the codec")
    compression = Compression(codec, error_feedback, **options)

    def attach() -> None:
        compression._attach(trainer.model_wrapped, trainer.accelerator.scaler)

    # No callback is told where a checkpoint is. Every rank runs these two methods, which are.
    save_rng_state, load_optimizer = trainer._save_rng_state, trainer._load_optimizer_and_scheduler

    def save(directory: str) -> None:
        save_rng_state(directory)
        compression._save_files(directory)

    def load(directory: str | None) -> None:
        load_optimizer(directory)
        if directory is not None:
            attach()
            compression._load_files(directory)

    trainer._save_rng_state, trainer._load_optimizer_and_scheduler = save, load
    trainer.add_callback(_AtTrainBegin(attach))
    return compression


class _AtTrainBegin(TrainerCallback):  # type: ignore[misc]
    """By then, the trainer has wrapped its model."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._action()
