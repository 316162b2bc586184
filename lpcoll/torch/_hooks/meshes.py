"""The ranks that reduce some of a sharded model's units, and how they share what they measure.

A rank's share of a step rides on the first call of the next. With two stages it is summed over
the shards, and then over the replicas, so that the whole mesh has one report and one choice of
widths.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from lpcoll._codec import Codec
from lpcoll._measures import INPUT, PARTIAL_ERROR, RESULT, Measures
from lpcoll._precision import widths
from lpcoll._precision.monitor import Later, Tracked
from lpcoll._precision.setting import Setting
from lpcoll.torch._common.rider import Rider
from lpcoll.torch._hooks.gradients import Gradients
from lpcoll.torch._hooks.routes import Route

# A sum of such digits is exact for 2 ** 13 ranks, with five bits to spare for averaging.
_DIGIT_BITS = 35
_UNITS = [2.0**exponent for exponent in range(45, -166, -_DIGIT_BITS)]


class Mesh:
    """Gives the calls of its units their codecs and riders, and takes their measures.

    Args:
        gradients: the model's.
        scatter: the route of the reduce-scatter, if lpcoll makes it.
        replicas: that of the all-reduce, if there is one.
        is_regular: whether all ranks have routes of these shapes. If not, they could not read
            each other's measures of the reduce-scatter, and only the all-reduce is measured.
    """

    def __init__(
        self, gradients: Gradients, scatter: Route | None, replicas: Route | None, is_regular: bool
    ) -> None:
        self.gradients, self.scatter, self.replicas = gradients, scatter, replicas
        self._measured = [*filter(None, (scatter if is_regular else None, replicas))]
        self._indices: dict[tuple[str, bool], int] = {}  # in the monitor
        self._weights: dict[Hashable, tuple[dict[int, Setting], Later | None]] = {}
        self._scattered: dict[Hashable, list[tuple[list[int], Later]]] = {}
        self._unridden = list(self._measured)
        self._sums: Later | None = None  # over the stages that a rider has been through
        self._has_scattered = self._has_allreduced = False

    def track(self, name: str, values: int, dtype: torch.dtype, is_weights: bool = False) -> None:
        """Follow a parameter's gradient or its weights, which travel as `dtype`."""
        ranks = 1 if is_weights else self._samples()
        rounds_result = self.replicas is not None
        tracked = Tracked(name, values, 8 * dtype.itemsize, ranks, rounds_result, is_weights)
        self._indices[name, is_weights] = self.gradients.monitor.track(tracked)

    def _samples(self) -> int:
        """One more than the degrees of freedom that the measured stages give the variance."""
        first, last = self._measured[0], self._measured[-1]
        within_replicas = 0 if first is last else last.size * (first.transport.size - 1)
        return within_replicas + last.transport.size

    # ---- A call ----

    def codecs_for(self, route: Route, names: Sequence[str]) -> list[Codec]:
        """Return the codecs of some gradients in one stage of this step."""
        settings = map(self.gradients.setting_for, names)
        if route not in self._measured:
            return [*map(widths.first_codec, settings)]
        indices = [self._indices[name, False] for name in names]
        return [*map(self.gradients.monitor.codec_for, indices, settings)]

    def rider_for(self, route: Route) -> Rider | None:
        """Return what a stage's next call is to take along, for `note_call`."""
        if not self._unridden or route is not self._unridden[0]:
            return None
        if route is self._measured[0]:
            self._unridden.pop(0)
            return Rider.of(self.gradients.monitor, set(self._indices.values()))
        if self._sums is None:
            return None
        self._unridden.pop(0)
        over_shards, self._sums = self._sums.read(), None
        return Rider(_digits_of(over_shards))

    def note_call(
        self,
        unit: Hashable,
        route: Route,
        names: Sequence[str],
        measures: Later,
        op: str,
        rider: Rider | None,
    ) -> None:
        """Take what a call of a unit has measured, and what its rider has brought."""
        self._has_scattered |= route is self.scatter
        self._has_allreduced |= route is self.replicas
        if rider:
            sums = rider.sums()
            if route is not self._measured[0]:
                sums = Later(lambda read=sums.read: _number_of(read(), route.size), sums.is_done)
            self._sums = sums
        if not names or route not in self._measured:
            return
        monitor, indices = self.gradients.monitor, [self._indices[name, False] for name in names]
        if len(self._measured) == 1:
            monitor.record(indices, measures, op)
            return
        share = indices, _weighted(measures, self._weights_of(route, op))
        self._scattered.setdefault(unit, []).append(share)
        if route is self.replicas:  # which may be several backward passes later
            for each in self._scattered.pop(unit):
                monitor.record(*each)

    def _weights_of(self, route: Route, op: str) -> Measures:
        """Return the matrix that makes one of two stages' measures a share of those of one mean.

        Its inputs' squares hold the variance within the replicas and that between them.
        """
        scatter, replicas = self._measured
        shards, groups, local = (
            scatter.transport.size,
            replicas.transport.size,
            replicas.share.parts,
        )
        samples, matrix = self._samples(), np.zeros((4, 4))
        if route is scatter:
            each = samples / replicas.size
            matrix[INPUT, INPUT] = each * (shards if op == "sum" else 1 / shards)
            matrix[RESULT, INPUT] = -each
            matrix[PARTIAL_ERROR, INPUT] = each * (1 - 1 / local)
            matrix[PARTIAL_ERROR, PARTIAL_ERROR] = 1 / replicas.size**2
        else:
            np.fill_diagonal(matrix, 1 / replicas.size**2 if op == "sum" else 1)
            matrix[INPUT, INPUT] = samples / groups / (local**2 if op == "sum" else 1)
        return matrix

    def note_gather(
        self, unit: Hashable, settings: dict[str, Codec], measures: Later | None
    ) -> None:
        """Take a unit's weights' codecs and measures. Only the last before a step's end count."""
        uses: dict[int, Setting] = {self._indices[n, True]: s for n, s in settings.items()}
        self._weights[unit] = uses, measures

    # ---- A step ----

    def is_whole(self) -> bool:
        """Tell whether a backward pass has not left the all-reduce to a later one."""
        return not (self.replicas and self._has_scattered and not self._has_allreduced)

    def end_step(self) -> None:
        """Give the monitor the weights' measures, and the sums of the step before."""
        monitor = self.gradients.monitor
        for unit, (uses, measures) in self._weights.items():
            for index, setting in uses.items():
                monitor.codec_for(index, setting)
            if measures:
                monitor.record([*uses], measures)
            self._weights[unit] = uses, None
        if self._sums and not self._unridden:
            monitor.receive(self._sums, set(self._indices.values()))
        self._unridden, self._sums = list(self._measured), None
        self._has_scattered = self._has_allreduced = False


def _weighted(measures: Later, matrix: Measures) -> Later:
    return Later(lambda: measures.read() @ matrix, measures.is_done)


@np.errstate(all="ignore")
def _digits_of(values: Measures) -> Measures:
    """Each group of replicas may add in its own order, and all must get the same bits.

    The last row counts the addends, since a rider may end up with their sum or their mean.
    """
    rest = np.where(abs(values) < _UNITS[0] * 2**_DIGIT_BITS, values, np.nan)
    digits = []
    for unit in _UNITS:
        digits.append(np.trunc(rest / unit))
        rest = rest - digits[-1] * unit
    return np.concatenate([*digits, np.ones_like(values[:1])])


@np.errstate(all="ignore")
def _number_of(sums: Measures, addends: int) -> Measures:
    digits = np.split(np.rint(sums[:-1] * (addends / sums[-1])), len(_UNITS))
    return np.asarray(sum(digit * unit for digit, unit in zip(digits, _UNITS, strict=True)))
