"""Enters the backend in torch's table. It needs nothing of lpcoll."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any


def register_backend(create_group: Callable[[Any, Any], Any]) -> None:
    """Have `init_process_group("lpcoll")` call `create_group`. Doing so again does no harm."""
    with contextlib.suppress(Exception):  # such as a torch built without torch.distributed
        from torch.distributed import Backend, DeviceMesh

        devices = ["cpu", "cuda"]
        Backend.register_backend("lpcoll", create_group, extended_api=True, devices=devices)
        Backend._plugins = _Plugins(Backend._plugins)
        _let_meshes_take_dicts(DeviceMesh)


class Options(dict[str, Any]):
    """`pg_options`, with the attribute that torch reads from those of every backend."""

    _timeout: timedelta | None = None


def _let_meshes_take_dicts(mesh_class: Any) -> None:
    """`new_group` passes any options on, but `backend_override` fails on those of a plain dict."""
    make_groups = inspect.unwrap(mesh_class._init_process_groups)
    is_static = isinstance(vars(mesh_class)["_init_process_groups"], staticmethod)

    @functools.wraps(make_groups)
    def with_options(*arguments: Any, **keywords: Any) -> Any:
        return make_groups(*map(_with_options, arguments), **keywords)

    mesh_class._init_process_groups = staticmethod(with_options) if is_static else with_options


def _with_options(argument: Any) -> Any:
    """The overrides are a tuple that has a backend and its options for each dimension."""
    if type(argument) is tuple:
        return tuple(map(_with_options, argument))
    return Options(argument) if type(argument) is dict else argument


class _Plugins(dict[str, Any]):
    """torch's table of backends, with ours left out of `keys()`.

    If that lists anything, `init_process_group("cpu:gloo")` makes a group with no default backend,
    which has no name and prints warnings. Installing lpcoll must not do that to other programs.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "LPCOLL"]
