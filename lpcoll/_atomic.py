"""Steps that a signal handler can neither come between nor cut short.

Python runs a handler, which may raise or call lpcoll again, between any two bytecodes. These
functions run all their steps from within C. So each step must be a function written in C, or a
`functools.partial` of one.
"""

from collections import deque
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

Step = Callable[[], Any]

_call = methodcaller("__call__")


def run_all(steps: Iterable[Step]) -> None:
    """Run every step."""
    deque(map(_call, steps), maxlen=0)


def run_until_error(steps: Iterable[Step]) -> int:
    """Run steps until one returns an error code, and return that code, or else 0."""
    return next(filter(None, map(_call, steps)), 0)
