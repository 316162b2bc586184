"""Hooks that LPCOLL_COMPRESS gave a sharded model, and that give way to the script's own."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

_ATTRIBUTE = "_lpcoll_replaced"  # a table beside the models would keep them alive
_ABSENT = object()


@contextlib.contextmanager
def installing(model: torch.nn.Module, owners: Iterable[object]) -> Iterator[None]:
    """Note which attributes of `owners` the block replaces, for `withdraw`."""
    before = [(vars(owner), dict(vars(owner))) for owner in owners]
    yield
    vars(model)[_ATTRIBUTE] = [
        (attributes, name, old.get(name, _ABSENT))
        for attributes, old in before
        for name, value in attributes.items()
        if value is not old.get(name, _ABSENT)
    ]


def withdraw(model: torch.nn.Module) -> None:
    """Remove such hooks from a model and the modules within it, if they have any."""
    for module in model.modules():
        for attributes, name, value in vars(module).pop(_ATTRIBUTE, ()):
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value
