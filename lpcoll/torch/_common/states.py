"""What every stored state has: a format version, and its fields."""

from collections.abc import Mapping
from typing import Any


def check_state(state: Any, version: int, *fields: str) -> None:
    """Refuse what is not a `state_dict` of this format version, with these fields."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {type(state).__name__}")
    if state.get("version", version) != version:
        raise ValueError(
            f"the state has format version {state['version']!r}, and this release reads "
            f"version {version}; upgrade lpcoll"
        )
    if missing := [field for field in ("version", *fields) if field not in state]:
        raise ValueError(f"state must come from state_dict(); it lacks {', '.join(missing)}")


def auto_field(saved: str | None) -> dict[str, str]:
    """Return the field for what a monitor has saved, which has a format version of its own.

    Only states under `auto` have it: torch.distributed.checkpoint demands all fields of a new state
    from an old checkpoint.
    """
    return {} if saved is None else {"auto": saved}
