"""The arrays that a monitor follows, and how they travel."""

from typing import NamedTuple

from lpcoll._codec import Codec
from lpcoll._precision import widths
from lpcoll._precision.setting import Setting, bits_per_value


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
    choice: int = -1
    dithers: bool = False

    @property
    def is_auto(self) -> bool:
        return self.choice >= 0

    @property
    def codec(self) -> Codec:
        if isinstance(self.setting, Codec):
            return self.setting
        return widths.codec_of(self.choice, self.dithers)

    def bits(self, tracked: Tracked) -> float:
        """Return what it sends for each of an array's values."""
        rounds_result = tracked.rounds_result and not tracked.is_weights
        return bits_per_value(self.codec, tracked.exact_bits, rounds_result)
