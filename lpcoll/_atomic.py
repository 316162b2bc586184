"""Steps that a signal handler can neither come between nor cut short.

Python runs a handler, which may raise or call lpcoll again, between any two bytecodes. These
functions run all their steps from within C. So each step must be a `functools.partial` of a
function written in C.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

Step = partial[Any]


def run_all(steps: Iterable[Step]) -> None:
    """Run every step."""
    deque(map(partial.__call__, steps), maxlen=0)


def run_until_error(steps: Iterable[Step]) -> int:
    """Run steps until one returns an error code, and return that code, or else 0."""
    return next(filter(None, map(partial.__call__, steps)), 0)
