"""Makes `init_process_group("lpcoll")` and LPCOLL_COMPRESS work without an import.

Every `import torch` runs this, through the entry point group `torch.backends`, and fails if it
raises. So it lives outside the lpcoll package, and loads that only for one of the two.
"""

import os
from typing import Any

from _lpcoll_torch.registry import register_backend


def register() -> None:
    """Tell torch about the backend, and act on the variable if it is set."""
    register_backend(_create_group)
    if value := os.environ.get("LPCOLL_COMPRESS", "").strip():
        from _lpcoll_torch.variable import switch_on

        switch_on(value)


def _create_group(description: Any, pg_options: Any) -> Any:
    from lpcoll.torch._backend.process_group import create_group

    return create_group(description, pg_options)
