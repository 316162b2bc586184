"""The codecs that `auto` chooses from, known by their indices, which stored states hold."""

import functools
import math

import numpy as np

from lpcoll._codec import Codec
from lpcoll._precision.setting import Setting

# Neighbours differ by 4 to 12% in size. Finer steps would save little, and change more often.
_WIDTHS = [quarters / 4 for quarters in (*range(8, 24), *range(24, 49, 2))]
# The two roundings' widths differ by whole bits, which is within 6% of the least error.
_PAIRS = [
    (bits, bits + more)
    for bits in _WIDTHS
    for more in range(-3, 5)
    if _WIDTHS[0] <= bits + more <= _WIDTHS[-1]
]

# Where no pair fits. Unlike `exact` it is measured, so there is a way back from it.
WIDEST = len(_PAIRS)
START = _PAIRS.index((10, 10))


def _gain(bits: float) -> float:
    """Return 4 ** -bits. The bits of `pow` differ between C libraries."""
    halvings, odd = divmod(round(4 * bits), 2)
    return math.ldexp(math.sqrt(0.5) if odd else 1.0, -halvings)


BITS = np.array([(bits + result_bits) / 2 for bits, result_bits in _PAIRS] + [16.25])
LESSER_BITS = np.array([min(pair) for pair in _PAIRS] + [16.25])
IS_EVEN = np.array([bits == result_bits for bits, result_bits in _PAIRS] + [True])
# How each rounding's squared error goes with its width, near the width at which it was measured.
INPUT_GAIN = np.array([_gain(bits) for bits, _ in _PAIRS] + [0.0])
RESULT_GAIN = np.array([_gain(result_bits) for _, result_bits in _PAIRS] + [0.0])


def needs_dither(choice: int, ranks: int) -> bool:
    """Tell whether the errors of so many ranks have to be made independent.

    Where ranks have alike values, as in an output layer's rows for rare tokens, rounding to nearest
    errs alike. The true error is then up to P - 1 times the measured one. Dither costs a sixth of a
    bit, so a few ranks take it only where they share much, which is when the result gets more bits.
    """
    return ranks > 4 or (ranks > 2 and bool(RESULT_GAIN[choice] < INPUT_GAIN[choice]))


@functools.cache
def codec_of(choice: int, dithers: bool = False) -> Codec:
    """Return the codec that an index stands for."""
    if choice == WIDEST:
        return Codec("int16")
    bits, result_bits = _PAIRS[choice]
    name = f"adaptive:bits={bits}" + f":result_bits={result_bits}" * (result_bits != bits)
    return Codec(name, rounding="dither" if dithers else None)


def first_codec(setting: Setting) -> Codec:
    """Return the codec that a setting begins with, for checks at set-up."""
    return setting if isinstance(setting, Codec) else codec_of(START)
