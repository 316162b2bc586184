"""Makes `init_process_group("lpcoll")` work without an import.

Every `import torch` runs this, through the entry point group `torch.backends`, and fails if it
raises. So it lives outside the lpcoll package, and loads that only once a group is asked for.
"""

from typing import Any

from _lpcoll_torch.registry import register_backend


def register() -> None:
    """Tell torch about the backend."""
    register_backend(_create_group)


def _create_group(description: Any, pg_options: Any) -> Any:
    from lpcoll.torch._backend.process_group import create_group

    return create_group(description, pg_options)
