"""Compressed gradients under Lightning."""

import pickle
import sys
from importlib.util import find_spec
from typing import Any

import torch.distributed as dist

from lpcoll.torch._common.states import check_state
from lpcoll.torch._trainers import Compression

# Lightning has two names, and refuses a callback from under the other one.
if "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not find_spec("lightning")
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["Compress"]

_FORMAT_VERSION = 1
_GATHERED_AT_ONCE = 64 << 20


class Compress(Compression, Callback):  # type: ignore[misc]
    """A callback that quantizes gradients: `Trainer(callbacks=[Compress("adaptive:bits=8")])`.

    Checkpoints hold every rank's residuals. Unlike the strategy's `ddp_comm_hook`, it is not
    skipped on the CPU.

    Args:
        codec: for the gradients; it may be "auto".
        error_feedback: whether to add what one step rounds away to the next.
        **options: keywords of `lpcoll.torch.compress`.
    """

    _saved: list[dict[str, Any]] | None = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Install the hook, now that the strategy has wrapped the model."""
        self._attach(trainer.strategy.model, getattr(trainer.precision_plugin, "scaler", None))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Resume. Strategies differ in whether they read a checkpoint before they wrap."""
        saved, self._saved = self._saved, None
        if trainer.ckpt_path:
            rank = trainer.global_rank
            self._restore(saved[rank if rank < len(saved) else 0] if saved else None)

    def state_dict(self) -> dict[str, Any]:
        """Gather all ranks' states on the first, which writes the checkpoint. Collective."""
        if not self.state or not dist.is_initialized():
            return {}
        ranks = _gather(self.state.state_dict())
        return {"version": _FORMAT_VERSION, "ranks": ranks} if ranks else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the ranks' states until training starts."""
        check_state({"version": 1, **state_dict}, _FORMAT_VERSION, "ranks")  # at first it had none
        self._saved = state_dict["ranks"]


def _gather(mine: Any) -> list[Any]:
    """Give the first rank all objects, piece by piece: NCCL takes them through its GPU's memory."""
    size, is_first, pickled = dist.get_world_size(), dist.get_rank() == 0, pickle.dumps(mine)
    lengths = [0] * size
    dist.all_gather_object(lengths, len(pickled))
    step = _GATHERED_AT_ONCE // size
    rounds = []
    for start in range(0, max(lengths), step):
        rounds.append([b""] * size if is_first else [])
        dist.gather_object(pickled[start : start + step], rounds[-1] or None)
    return [pickle.loads(b"".join(pieces)) for pieces in zip(*rounds, strict=True)]
