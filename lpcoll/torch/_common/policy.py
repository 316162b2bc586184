"""Hybrid precision: which codec each parameter gets."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from lpcoll._codec import Codec
from lpcoll._precision.setting import Setting
from lpcoll.torch._common.arguments import checked_codec

EXACT = Codec("exact")
EXACT_BELOW = 4096  # values, as under a communicator's default codec


def pin_codecs(
    sizes: Mapping[str, int],
    aliases: Mapping[str, str],
    overrides: Mapping[str, str | Codec],
    exact_below: int,
    error_feedback: bool,
) -> dict[str, Setting]:
    """Return, by name, the codecs of the parameters that do not follow the model's."""
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise TypeError("overrides must map name patterns to codecs, as in {'head.*': 'exact'}")
    pinned: dict[str, Setting] = {}
    for pattern, codec in overrides.items():
        names = [name for alias, name in aliases.items() if fnmatchcase(alias, pattern)]
        if not names:
            raise ValueError(
                f"the pattern {pattern!r} in overrides matches no parameter; the names are those "
                f"of the unwrapped model, such as {', '.join(list(sizes)[:3])}"
            )
        pinned = dict.fromkeys(names, checked_codec(codec, error_feedback)) | pinned
    return {name: EXACT for name, size in sizes.items() if size < exact_below} | pinned
