"""From one step's measures, summed over the ranks, to errors and sampling variances.

Decisions rest on these numbers, so they come only from operations that IEEE 754 rounds correctly,
one element at a time. Every machine then gets the same bits.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lpcoll._measures import INPUT, Measures

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# The core adds squares in float32, so a smaller spread between the ranks may be its rounding.
_LEAST_SPREAD = 2.0**-17
_DEVIATIONS = 4
# A gradient's errors average out over steps, and those of weights do not. This is half their norm.
_WEIGHTS_HARM = 0.25


class Sample(NamedTuple):
    """One step, with an element for each array.

    All are squared norms, in units of the mean square of the ranks' inputs. So neither a loss scale
    nor a spike gives one step more weight than another.

    Attributes:
        input_error: of rounding inputs and partial sums.
        result_error: of rounding the result.
        mean: the exact mean of the inputs.
        variance: s²/P, which sampling leaves in that mean. Where the ranks do not differ, the
            least that could be measured; with one rank, NaN.
        differ: whether the ranks differ measurably.
        is_destroyed: whether most of the gradient was rounded away, or drowned in error.
    """

    input_error: Floats
    result_error: Floats
    mean: Floats
    variance: Floats
    differ: Mask
    is_destroyed: Mask

    def where(self, is_kept: Mask) -> "Sample":
        """Return it for some of the arrays."""
        return Sample._make(column[is_kept] for column in self)


@np.errstate(all="ignore")
def sample_of(
    sums: Measures,
    ranks: Floats,
    values: Floats,
    is_weights: Mask,
    is_coarse: Mask,
    error_feedback: bool,
) -> Sample:
    """Interpret the measures of arrays of so many `values`, each averaged over so many `ranks`.

    With error feedback, a result also holds the previous step's error, taken to be as large.
    """
    feeds_back = ~is_weights & error_feedback
    _, input_error, result_error, result = sums.T / (sums[:, INPUT] / ranks)
    error, unshared = input_error + result_error, 1 / ranks  # the mean of inputs that share nothing

    # The result holds the inputs' errors, whose product with the mean is zero only on average.
    # What is rounded to zero is missing from it instead.
    least = np.minimum(unshared, result + input_error)
    mean = np.clip(result - input_error - np.where(feeds_back, error, 0), least, 1)
    doubt = _LEAST_SPREAD + _DEVIATIONS * 2 * np.sqrt(mean * input_error * ranks / values)
    differ = 1 - mean > doubt
    spread = np.where(differ, 1 - mean, _LEAST_SPREAD)
    variance = spread / np.where(ranks > 1, ranks - 1, np.nan)

    has_shrunk = (result < 0.95 * unshared) | (result - result_error < 0.2 * unshared)
    is_zeroed = has_shrunk & (error > 0.7 * unshared)
    # An error as large as the gradient is normal only under the likes of int2.
    most_error = np.where(is_coarse, 2, 0.7) * np.maximum(mean, unshared)
    is_swamped = error > np.where(is_weights, _WEIGHTS_HARM, most_error)
    times = np.where(feeds_back, 2, 1)
    return Sample(
        times * input_error, times * result_error, mean, variance, differ, is_zeroed | is_swamped
    )
