"""What a training adapter takes for a codec: one of the core's, or `auto`."""

import functools
import math
from dataclasses import dataclass

from _lpcoll import ffi, lib

from lpcoll._codec import Codec, codec_text, traits
from lpcoll._errors import check

_DEFAULT_NOISE = 0.02


@dataclass(frozen=True)
class Auto:
    """The fewest bits that add at most `noise` times a gradient's sampling variance."""

    noise: float = _DEFAULT_NOISE

    def __str__(self) -> str:
        return "auto" if self.noise == _DEFAULT_NOISE else f"auto:noise={self.noise!r}"


Setting = Codec | Auto


def parse_setting(codec: str | Setting) -> Setting:
    """Check a codec. As in any codec string, case and stray spaces do not matter."""
    if isinstance(codec, Auto):
        return codec
    if isinstance(codec, str):
        name, *options = (part.strip() for part in codec.lower().split(":"))
        if name == "auto":
            return Auto(_noise(options)) if options else Auto()
    return Codec(codec)


def _noise(options: list[str]) -> float:
    key, _, value = (part.strip() for part in options[0].partition("="))
    if key != "noise" or len(options) > 1:
        raise ValueError(
            f"codec auto has one option, as in 'auto:noise=0.02', and not {':'.join(options)!r}"
        )
    try:
        noise = float(value[:-1].strip() + "e-2" if value.endswith("%") else value)
    except ValueError:
        noise = 0.0
    if not 0 < noise <= 1:
        raise ValueError(
            "noise is the variance that auto may add, as a fraction above 0 and up to 1, such as "
            f"0.02 for 2%; it cannot be {value!r}"
        )
    return noise


def is_lossless(setting: Setting) -> bool:
    """Tell whether a setting never rounds."""
    return isinstance(setting, Codec) and traits(setting).lossless


@functools.lru_cache(maxsize=256)
def bits_per_value(codec: Codec, exact_bits: int, rounds_result: bool) -> float:
    """Return a codec's size, or NaN if that depends on the values."""
    if codec == Codec("exact"):
        return float(exact_bits)
    if traits(codec).lossless or traits(codec).bounds_error:
        return math.nan
    count, size = 1 << 24, ffi.new("size_t *")
    check(lib.lpcoll_encode_bound(count, lib.LPCOLL_FLOAT32, codec_text(codec), size))
    wider = round(float(8 * size[0] / count), 2)  # of the two roundings, less its headers
    more = traits(codec).more_result_bits
    return float(min(wider - max(more, 0) + rounds_result * more / 2, exact_bits))


def as_users_see(setting: Setting) -> Codec | str:
    """Return a `Codec`, or for `auto`, which is none, its canonical string."""
    return setting if isinstance(setting, Codec) else str(setting)
