"""From one step's measures, summed over the ranks, to errors and sampling variances.

Decisions rest on these numbers, so they come only from operations that IEEE 754 rounds correctly,
one element at a time. Every machine then gets the same bits.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# The columns of the core's measures, each a sum of squares.
INPUTS, INPUT_ERROR, RESULT_ERROR, RESULT = range(4)
COLUMNS = 4

# The core adds squares in float32, so a smaller spread between the ranks may be its rounding.
_LEAST_SPREAD = 2.0**-17
_DEVIATIONS = 4


class Sample(NamedTuple):
    """One step, with an element for each array.

    All are squared norms, in units of the mean square of the ranks' inputs. So neither a loss scale
    nor a spike gives one step more weight than another.

    Attributes:
        is_valid: false where the step overflowed, or had no gradient. The rest is then arbitrary.
        input_error: of rounding inputs and partial sums.
        result_error: of rounding the result.
        mean: the exact mean of the inputs.
        variance: s²/P, which sampling leaves in that mean. Where the ranks do not differ, the
            least that could be measured; with one rank, NaN.
        is_zeroed: whether most of the gradient was rounded away.
        is_swamped: whether the error was far larger than the gradient.
    """

    is_valid: Mask
    input_error: Floats
    result_error: Floats
    mean: Floats
    variance: Floats
    is_zeroed: Mask
    is_swamped: Mask


def sample_of(sums: Floats, ranks: Floats, values: Floats) -> Sample:
    """Interpret the measures of arrays of so many `values`, each averaged over so many `ranks`."""
    is_valid = np.isfinite(sums).all(axis=1) & (sums[:, INPUTS] > 0)
    sums = np.where(is_valid[:, None], sums, 1.0)
    _, input_error, result_error, result = sums.T / (sums[:, INPUTS] / ranks)
    error = input_error + result_error

    # The result holds the inputs' errors, whose product with the mean is zero only on average.
    mean = np.clip(result - input_error, 0, 1)
    doubt = _LEAST_SPREAD + _DEVIATIONS * 2 * np.sqrt(mean * input_error * ranks / values)
    spread = np.where(1 - mean > doubt, 1 - mean, _LEAST_SPREAD)
    variance = spread / np.where(ranks > 1, ranks - 1, np.nan)

    # What is rounded away is missing from `mean` too. Inputs that share nothing have one of 1 / P.
    unshared = 1 / ranks
    is_zeroed = (error > 0.7 * unshared) & (result - result_error < 0.2 * unshared)
    is_swamped = error > 2 * np.maximum(mean, unshared)
    mean = np.where(is_zeroed | is_swamped, np.maximum(mean, unshared), mean)
    return Sample(is_valid, input_error, result_error, mean, variance, is_zeroed, is_swamped)
