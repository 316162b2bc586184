"""The statistics of adapters that have no `HookState`."""

from dataclasses import dataclass, field

from lpcoll._stats import Stats


@dataclass(frozen=True)
class StepStats(Stats):
    """The `lpcoll.Stats` of the latest call, and one more figure.

    Attributes:
        added_variance: the total of `report()`.
    """

    # An average, which a resumed run may start anew.
    added_variance: float = field(compare=False, kw_only=True)
