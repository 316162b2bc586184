"""What every stored state has: a format version, and its fields."""

from collections.abc import Mapping
from typing import Any

AUTO_VERSION = 2
"""Of an adapter's state that has the field "auto". Version 1 lacks only that."""


def auto_fields(saved: str | None) -> dict[str, Any]:
    """Return an adapter's version and, under `auto`, what its monitor has saved.

    Other states stay as they were: torch.distributed.checkpoint demands a new state's fields of an
    old checkpoint.
    """
    return {"version": 1} if saved is None else {"version": AUTO_VERSION, "auto": saved}


def check_state(state: Any, version: int, *fields: str) -> None:
    """Refuse what is not a `state_dict` of up to this format version, with these fields."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {type(state).__name__}")
    if state.get("version", version) not in range(1, version + 1):
        raise ValueError(
            f"the state has format version {state['version']!r}, and this release reads "
            f"{'up to ' * (version > 1)}version {version}; upgrade lpcoll"
        )
    if missing := [field for field in ("version", *fields) if field not in state]:
        raise ValueError(f"state must come from state_dict(); it lacks {', '.join(missing)}")
