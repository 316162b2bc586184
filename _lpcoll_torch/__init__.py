"""Makes `init_process_group("lpcoll")` work without an import.

Every `import torch` runs this, through the entry point group `torch.backends`, and fails if it
raises. So it lives outside the lpcoll package, and loads that only once a group is asked for.
"""

import contextlib
from typing import Any


def register() -> None:
    """Tell torch about the backend. Doing so again changes nothing."""
    with contextlib.suppress(Exception):  # such as a torch built without torch.distributed
        from torch.distributed import Backend

        devices = ["cpu", "cuda"]
        Backend.register_backend("lpcoll", _create_group, extended_api=True, devices=devices)
        Backend._plugins = _Plugins(Backend._plugins)


class _Plugins(dict[str, Any]):
    """torch's table of backends, with ours left out of `keys()`.

    If that lists anything, `init_process_group("cpu:gloo")` makes a group with no default backend,
    which has no name and prints warnings. Installing lpcoll must not do that to other programs.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "LPCOLL"]


def _create_group(description: Any, pg_options: Any) -> Any:
    from lpcoll.torch._backend.process_group import create_group

    return create_group(description, pg_options)
