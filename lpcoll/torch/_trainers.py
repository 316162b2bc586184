"""What the adapters for Accelerate, Hugging Face's Trainer and Lightning have in common."""

import os
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._key import refuse_key
from lpcoll._precision.report import Report
from lpcoll._precision.setting import as_users_see
from lpcoll.torch._common.arguments import check_options, checked_codec, keywords_of
from lpcoll.torch._hooks.compress import compress
from lpcoll.torch._hooks.counters import HookStats
from lpcoll.torch._hooks.state import HookState

Directory = str | os.PathLike[str]


def compress_keywords() -> list[str]:
    """Return the keywords that the trainers' adapters pass on."""
    return keywords_of(compress, HookState, Communicator)


class Compression:
    """`lpcoll.torch.compress`, put off until a trainer has wrapped its model.

    The adapters for Accelerate and Trainer return one, and Lightning's callback is one.

    Args:
        codec: for the gradients; it may be "auto".
        error_feedback: whether to add what one step rounds away to the next.
        **options: keywords of `lpcoll.torch.compress`.

    Attributes:
        state: the `HookState`; None before training starts, and in a job of one process.
    """

    def __init__(
        self, codec: str | Codec = "adaptive:bits=8", error_feedback: bool = False, **options: Any
    ) -> None:
        check_options(type(self), options, compress_keywords())
        refuse_key(options, type(self).__name__, "trainers pickle their callbacks")
        self.state: HookState | None = None
        self._codec = as_users_see(checked_codec(codec, error_feedback))
        self._error_feedback = error_feedback
        self._options = options
        self._model: weakref.ref[torch.nn.Module] | None = None

    def stats(self) -> HookStats:
        """Return this rank's bytes sent and saved, and the latest step's error."""
        return self.state.stats() if self.state else HookStats(0, 0, 0, 0.0)

    def report(self) -> Report:
        """Return each parameter's bits, error and added variance. This is not collective."""
        return self.state.report() if self.state else Report([])

    def _attach(self, model: torch.nn.Module, grad_scaler: Any) -> None:
        """A script that is run in one process, as for debugging, has nothing to compress."""
        alone = not dist.is_initialized() or dist.get_world_size() == 1
        if alone or (self._model and self._model() is model):
            return
        options = {"grad_scaler": grad_scaler, **self._options}
        self.state = compress(model, self._codec, self._error_feedback, **options)
        self._model = weakref.ref(model)

    def _restore(self, saved: Mapping[str, Any] | None) -> None:
        if self.state and saved is not None:
            # Whoever edits the codec in a script and resumes wants the new one.
            self.state.load_state_dict({**saved, "codec": str(self.state.codec)})
        elif self.state:
            warnings.warn(
                "the checkpoint has no state of lpcoll's, so its residuals and its count of steps "
                "start at zero",
                stacklevel=2,
            )

    def _save_files(self, directory: Directory, stem: str = "lpcoll") -> None:
        if self.state:
            Path(directory).mkdir(parents=True, exist_ok=True)
            torch.save(self.state.state_dict(), Path(directory, f"{stem}_{dist.get_rank()}.pt"))

    def _load_files(self, directory: Directory, stem: str = "lpcoll") -> None:
        if self.state:
            # A rank that is new to the job still needs the first one's count of steps.
            paths = [Path(directory, f"{stem}_{rank}.pt") for rank in (dist.get_rank(), 0)]
            path = next(filter(Path.exists, paths), None)
            self._restore(torch.load(path, weights_only=True) if path else None)
