"""The arrays that a monitor follows, and how they travel."""

from typing import NamedTuple

from lpcoll._codec import Codec, traits
from lpcoll._precision import widths
from lpcoll._precision.setting import Auto, Setting, bits_per_value, is_lossless


class Tracked(NamedTuple):
    """A parameter's gradient, or its weights.

    Attributes:
        name: the parameter's.
        values: in the whole parameter.
        exact_bits: of a value that travels exact.
        ranks: how many inputs are averaged by the calls that measure it; 1 for weights.
        rounds_result: false where only inputs are rounded, as in a reduce-scatter.
        is_weights: whether it is the weights.
    """

    name: str
    values: int
    exact_bits: int
    ranks: int
    rounds_result: bool = True
    is_weights: bool = False


class Use(NamedTuple):
    """How an array travels in a step. Under `auto`, `choice` is an index in `widths`."""

    setting: Setting
    codec: Codec
    is_lossless: bool = False
    choice: int = -1

    @classmethod
    def fixed(cls, codec: Codec) -> "Use":
        """Return that of a codec that the user has named."""
        return cls(codec, codec, is_lossless(codec))

    @classmethod
    def chosen(cls, setting: Auto, choice: int, ranks: int) -> "Use":
        """Return that of `auto`'s choice, on so many ranks."""
        codec = widths.codec_of(choice, widths.needs_dither(choice, ranks))
        return cls(setting, codec, choice=choice)

    @property
    def is_auto(self) -> bool:
        return self.choice >= 0

    @property
    def is_coarse(self) -> bool:
        codec = traits(self.codec)
        return codec.significant_bits < 3 and not codec.bounds_error

    def bits(self, tracked: Tracked) -> float:
        """Return what it sends for each of an array's values."""
        rounds_result = tracked.rounds_result and not tracked.is_weights
        return bits_per_value(self.codec, tracked.exact_bits, rounds_result)
