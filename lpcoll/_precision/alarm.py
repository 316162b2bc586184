"""The warning that a codec is destroying a gradient, or weights."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from lpcoll._precision.setting import Setting, sparsifies
from lpcoll._precision.tracked import Tracked, Use

_WEIGHTS_FIX = "give weight_codec more bits, or pass overrides={{{name!r}: 'exact'}} for it alone"
_FEEDBACK_FIX = "pass error_feedback=True, so that what one step drops is sent later"
_NAMED = 3  # further parameters


class Harm(NamedTuple):
    """An array that has been destroyed for some steps, and its relative error in the latest."""

    tracked: Tracked
    use: Use
    error: float

    @property
    def needs_feedback(self) -> bool:
        """Whether the codec drops most values by design, which error feedback sends later."""
        return sparsifies(self.use.codec) and not self.tracked.is_weights


class Alarm:
    """Warns once for each codec of gradients, and once for that of weights.

    Args:
        fix: how the adapter's users give the parameter `{name}` more bits.
    """

    def __init__(self, fix: str = "use a codec with more bits, or 'auto'") -> None:
        self._fix = fix
        self._noted: set[tuple[Setting, bool]] = set()
        self._due: list[str] = []

    def note(self, harms: Sequence[Harm]) -> None:
        """Take those of one step, on any thread."""
        by_cause: dict[tuple[Setting, bool], list[Harm]] = {}
        for harm in harms:
            by_cause.setdefault((harm.use.setting, harm.tracked.is_weights), []).append(harm)
        self._due += [
            self._message(*h) for cause, h in by_cause.items() if cause not in self._noted
        ]
        self._noted.update(by_cause)

    def warn(self) -> None:
        """Give the warnings that are due. A filter may make them errors."""
        while self._due:
            warnings.warn(self._due.pop(0), stacklevel=2)

    def _message(self, first: Harm, *others: Harm) -> str:
        name, error = first.tracked.name, first.error
        harm, fix = f"gradient of {name}: its error is {error:.0%} of that gradient", self._fix
        if first.tracked.is_weights:
            harm, fix = f"weights of {name}: their error is {error:.0%}", _WEIGHTS_FIX
        if first.needs_feedback:
            fix = _FEEDBACK_FIX
        names = ", ".join(each.tracked.name for each in others[:_NAMED])
        more = f" and {len(others) - _NAMED} more" if len(others) > _NAMED else ""
        also = f" The same goes for {names}{more}." if others else ""
        return (
            f"lpcoll: codec {first.use.codec} is destroying the {harm}.{also} To fix it, "
            f"{fix.format(name=name)}"
        )
