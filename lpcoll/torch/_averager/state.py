"""What all ranks must hold alike, and its manifest: JSON that names each tensor by a hash."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lpcoll._codec import fingerprint


def hash_of(data: bytes) -> int:
    """Return a hash that fits an int64."""
    return fingerprint(np.frombuffer(data, np.uint8)) >> 1


def flat(tensor: Tensor) -> Tensor:
    """Return the values in C order on the host, in a dtype that lpcoll takes."""
    values = tensor.detach().cpu().contiguous().view(-1)
    return values if values.is_floating_point() else values.view(torch.uint8)


class Entry(NamedTuple):
    """A tensor in a manifest."""

    dtype: str
    shape: list[int]
    fingerprint: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        """Describe a tensor."""
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(dtype, [*tensor.shape], fingerprint(flat(tensor)) if tensor.numel() else 0)

    def empty(self) -> Tensor:
        """Return memory for that tensor."""
        return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="cpu")


def entries(manifest: bytes) -> list[Entry]:
    """Return a manifest's tensors."""
    return [Entry(*entry) for entry in json.loads(manifest)["tensors"]]


@dataclass(frozen=True)
class State:
    """The agreed state at the start of a round. Its tensors must not change while it is in use.

    Attributes:
        weights: the agreed weights.
        outer: the outer optimizer's `state_dict()`, if there is one.
        rounds: that have ended.
    """

    weights: list[Tensor]
    outer: dict[str, Any] | None
    rounds: int

    def tensors(self) -> list[Tensor]:
        """Return the weights, and then the outer optimizer's tensors."""
        tensors = [*self.weights]
        _as_json(self.outer, tensors)
        return tensors

    @cached_property
    def manifest(self) -> bytes:
        """All of the state but its tensors' values. It is equal only for equal states."""
        tensors = [*self.weights]
        outer = _as_json(self.outer, tensors)
        described = [Entry.of(tensor) for tensor in tensors]
        return json.dumps({"rounds": self.rounds, "outer": outer, "tensors": described}).encode()

    def replaced(self, manifest: bytes, tensors: list[Tensor]) -> "State":
        """Return the state of another rank, from its manifest and its `tensors()`."""
        described = json.loads(manifest)
        outer = _from_json(described["outer"], tensors, self.outer)
        return State(tensors[: len(self.weights)], outer, described["rounds"])


def _as_json(value: Any, tensors: list[Tensor]) -> Any:
    """Return a scalar, or a kind and its content. A tensor is appended, and named by its index."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["tensor", len(tensors) - 1]
    if isinstance(value, dict):
        return ["dict", [_as_json((key, value[key]), tensors) for key in sorted(value, key=repr)]]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_as_json(item, tensors) for item in value]]
    return ["object", type(value).__name__]


def _from_json(node: Any, tensors: list[Tensor], own: Any) -> Any:
    """Undo that. An object, such as a function among the settings, stays this rank's `own`."""
    if not isinstance(node, list):
        return node
    kind, content = node
    if kind == "tensor":
        return tensors[content]
    if kind == "object":
        if type(own).__name__ != content:
            raise TypeError(
                f"the outer optimizer's state holds a {content}, which cannot be sent to a rank "
                "that lacks it; only tensors, numbers, strings and containers of them can"
            )
        return own
    if kind == "dict":
        pairs = {_from_json(key, tensors, None): value for _, (key, value) in content}
        return {key: _from_json(value, tensors, _item(own, key)) for key, value in pairs.items()}
    items = [_from_json(item, tensors, _item(own, i)) for i, item in enumerate(content)]
    return items if kind == "list" else tuple(items)


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return None
