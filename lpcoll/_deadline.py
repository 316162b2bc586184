"""Polling with a time limit, against which time does not count while this process is stopped."""

import time
from collections.abc import Iterator

_FIRST_PAUSE = 1e-4
_MOST_LATENESS = 0.5


class Deadline:
    """A time limit that one or more polling loops use up.

    No clock of Linux stands still in a job that is stopped or frozen, and a freeze sends no signal.
    But the next attempt then comes far too late, and so only a little lateness counts.

    Attributes:
        seconds: the limit.
        waited: how much of it is used up.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.waited = 0.0
        self._pause = _FIRST_PAUSE
        self._counted_at = time.monotonic()

    def attempts(self, longest_pause: float) -> Iterator[None]:
        """Yield once, then after ever longer pauses. Polling keeps Ctrl-C working."""
        self.hurry()
        yield
        while self.waited < self.seconds:
            time.sleep(min(self._pause, self.seconds - self.waited))
            self._count()
            self._pause = min(2 * self._pause, longest_pause)
            yield

    def hurry(self) -> None:
        """Go back to the shortest pause."""
        self._pause = _FIRST_PAUSE

    def _count(self) -> None:
        now, lateness = time.monotonic(), min(_MOST_LATENESS, self.seconds / 10)
        self.waited += min(now - self._counted_at, self._pause + lateness)
        self._counted_at = now


def until(seconds: float, longest_pause: float) -> Iterator[None]:
    """Return the attempts of a loop that has a deadline to itself."""
    return Deadline(seconds).attempts(longest_pause)
