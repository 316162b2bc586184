"""Enters the backend in torch's table. It needs nothing of lpcoll."""

import contextlib
from collections.abc import Callable
from typing import Any


def register_backend(create_group: Callable[[Any, Any], Any]) -> None:
    """Have `init_process_group("lpcoll")` call `create_group`. Doing so again does no harm."""
    with contextlib.suppress(Exception):  # such as a torch built without torch.distributed
        from torch.distributed import Backend

        devices = ["cpu", "cuda"]
        Backend.register_backend("lpcoll", create_group, extended_api=True, devices=devices)
        Backend._plugins = _Plugins(Backend._plugins)


class _Plugins(dict[str, Any]):
    """torch's table of backends, with ours left out of `keys()`.

    If that lists anything, `init_process_group("cpu:gloo")` makes a group with no default backend,
    which has no name and prints warnings. Installing lpcoll must not do that to other programs.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "LPCOLL"]
