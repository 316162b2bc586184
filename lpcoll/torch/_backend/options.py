"""A group's `pg_options`: the keywords of `Communicator`, and `lossy`."""

from collections.abc import Collection, Mapping
from typing import Any

from lpcoll._codec import Codec, traits
from lpcoll._communicator import Communicator
from lpcoll._key import refuse_key
from lpcoll.torch._common.arguments import check_keywords, keywords_of

_SUMS = ("all_reduce", "reduce", "reduce_scatter")
_MOVES = ("all_gather", "all_to_all")


def checked_options(pg_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return them as a dict. The communicator checks the values of its own keywords."""
    if not isinstance(pg_options, Mapping | None):
        raise TypeError(
            "pg_options for lpcoll must be a dict of Communicator's keywords, such as "
            f"{{'codec': 'int8'}}, not {type(pg_options).__name__}"
        )
    known = [*keywords_of(Communicator, Communicator.from_store), "lossy"]
    check_keywords("pg_options of init_process_group() or new_group()", pg_options or {}, known)
    refuse_key(pg_options or {}, "pg_options", "the groups that torch makes later would lack it")
    return dict(pg_options or {})


def lossy_collectives(options: Mapping[str, Any]) -> frozenset[str]:
    """Return the collectives to which the group's codec applies."""
    if "lossy" not in options:
        is_lossless = "codec" in options and traits(Codec(options["codec"])).lossless
        return frozenset((*_SUMS, *_MOVES, "broadcast") if is_lossless else _SUMS)
    names = options["lossy"]
    if isinstance(names, str | Mapping) or not isinstance(names, Collection):
        raise TypeError(
            f"'lossy' in pg_options must be a list, such as ['all_to_all'], not {names!r}"
        )
    for name in names:
        if name not in _SUMS + _MOVES:
            raise ValueError(
                f"'lossy' in pg_options has {name!r}; it takes {', '.join(_SUMS + _MOVES)}"
            )
    if names and "codec" not in options:
        raise ValueError("'lossy' in pg_options needs a codec beside it, such as 'codec': 'int8'")
    return frozenset(names)
