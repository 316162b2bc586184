"""Hybrid precision: which codec each parameter gets."""

import operator
from collections.abc import Mapping
from fnmatch import fnmatchcase

from lpcoll._codec import Codec

EXACT = Codec("exact")


def checked_codec(codec: str | Codec, error_feedback: bool) -> Codec:
    """Refuse now what the core would otherwise refuse in the middle of a backward pass."""
    checked = Codec(codec)
    if error_feedback and ":tol=" in str(checked):
        raise ValueError(
            f"codec {checked} bounds the error of each step, which error feedback would break; "
            "use one or the other"
        )
    return checked


def checked_count(what: str, value: int) -> int:
    """Return an argument that must be a whole number from 0."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}") from None
    if count < 0:
        raise ValueError(f"{what} must be 0 or more, not {count}")
    return count


def pin_codecs(
    sizes: Mapping[str, int],
    aliases: Mapping[str, str],
    overrides: Mapping[str, str | Codec],
    exact_below: int,
    error_feedback: bool,
) -> dict[str, Codec]:
    """Return, by name, the codecs of the parameters that do not follow the model's."""
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise TypeError("overrides must map name patterns to codecs, as in {'head.*': 'exact'}")
    pinned: dict[str, Codec] = {}
    for pattern, codec in overrides.items():
        names = [name for alias, name in aliases.items() if fnmatchcase(alias, pattern)]
        if not names:
            raise ValueError(
                f"the pattern {pattern!r} in overrides matches no parameter; the names are those "
                f"of the unwrapped model, such as {', '.join(list(sizes)[:3])}"
            )
        pinned = dict.fromkeys(names, checked_codec(codec, error_feedback)) | pinned
    return {name: EXACT for name, size in sizes.items() if size < exact_below} | pinned
