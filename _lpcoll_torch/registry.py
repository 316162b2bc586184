"""Enters the backend in torch's table. It needs nothing of lpcoll."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any


def register_backend(create_group: Callable[[Any, Any], Any]) -> None:
    """Have `init_process_group("lpcoll")` call `create_group`. Doing so again does no harm."""
    with contextlib.suppress(Exception):  # such as a torch built without torch.distributed
        from torch.distributed import Backend, device_mesh

        devices = ["cpu", "cuda"]
        Backend.register_backend("lpcoll", create_group, extended_api=True, devices=devices)
        Backend._plugins = _Plugins(Backend._plugins)
        _let_meshes_take_dicts(device_mesh)


class Options(dict[str, Any]):
    """`pg_options`, with the attribute that torch reads from those of every backend."""

    _timeout: timedelta | None = None


def _let_meshes_take_dicts(device_mesh: Any) -> None:
    """`new_group` passes any options on, but `backend_override` fails on those of a plain dict."""
    normalize = inspect.unwrap(device_mesh._normalize_backend_override)

    @functools.wraps(normalize)
    def with_options(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        for override in normalize(*arguments, **keywords):
            match override:
                case (backend, options) if type(options) is dict:
                    yield backend, Options(options)
                case _:
                    yield override

    device_mesh._normalize_backend_override = with_options


class _Plugins(dict[str, Any]):
    """torch's table of backends, with ours left out of `keys()`.

    If that lists anything, `init_process_group("cpu:gloo")` makes a group with no default backend,
    which has no name and prints warnings. Installing lpcoll must not do that to other programs.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "LPCOLL"]
