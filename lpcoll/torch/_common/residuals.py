"""One rank's error feedback for a set of tensors, in a form that `torch.load` takes as weights."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lpcoll._feedback import ErrorFeedback
from lpcoll.torch._common.states import check_state

_FORMAT_VERSION = 1


class Residuals:
    """An `ErrorFeedback` for each key of `tensors`, on one of `size` ranks."""

    def __init__(self, tensors: Mapping[Any, torch.Tensor], rank: int, size: int) -> None:
        self._tensors = tensors
        self._rank, self._size = rank, size
        self._feedback = {key: ErrorFeedback() for key in tensors}

    def of(self, keys: Iterable[Any]) -> list[ErrorFeedback]:
        """Return the `feedback` argument for a call on these tensors."""
        return [self._feedback[key] for key in keys]

    def replace(self, feedback: Mapping[Any, ErrorFeedback]) -> None:
        """Take the copies that a call has used in place of some of these."""
        self._feedback.update(feedback)

    def move_to(self, rank: int, size: int) -> None:
        """Keep the residuals under this rank's number in another communicator."""
        self._rank, self._size = rank, size

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the residuals, and whose they are."""
        values = {
            key: torch.from_numpy(residual)
            for key, feedback in self._feedback.items()
            for residual in feedback.state_dict()["residuals"]
        }
        return {
            "version": _FORMAT_VERSION,
            "rank": self._rank,
            "size": self._size,
            "values": values,
        }

    def restored(self, state: Mapping[str, Any] | None) -> "Residuals":
        """Return new residuals from a `state_dict`. Without one of this rank's, they are zero."""
        restored = Residuals(self._tensors, self._rank, self._size)
        if state is None:
            return restored
        check_state(state, _FORMAT_VERSION, "rank", "size", "values")
        if (state["rank"], state["size"]) != (self._rank, self._size):
            warnings.warn(
                f"the saved residuals are those of rank {state['rank']} of {state['size']}, so "
                f"rank {self._rank} of {self._size} starts without; keep a state for each rank to "
                "resume exactly",
                stacklevel=3,
            )
            return restored
        for key, residual in state["values"].items():
            if key not in self._tensors or self._tensors[key].numel() != residual.numel():
                raise ValueError(f"the state is another model's: its residual {key!r} does not fit")
            restored._feedback[key].load_state_dict({"version": 1, "residuals": [residual.cpu()]})
        return restored
