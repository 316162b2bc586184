"""Adds a step to one of torch's functions, for a process that has the variable."""

import functools
from collections.abc import Callable
from typing import Any

from lpcoll.torch._common.dynamo import uncompiled

_Step = Callable[..., None]


def before(owner: Any, name: str) -> Callable[[_Step], None]:
    """Have the decorated function run first, with the same arguments."""

    def patch(step: _Step) -> None:
        original = getattr(owner, name)

        @uncompiled
        @functools.wraps(original, updated=())
        def patched(*arguments: Any, **keywords: Any) -> Any:
            step(*arguments, **keywords)
            return original(*arguments, **keywords)

        setattr(owner, name, patched)

    return patch


def after(owner: Any, name: str) -> Callable[[_Step], None]:
    """Have the decorated function run afterwards, with the same arguments."""

    def patch(step: _Step) -> None:
        original = getattr(owner, name)

        @uncompiled
        @functools.wraps(original, updated=())
        def patched(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            step(*arguments, **keywords)
            return result

        setattr(owner, name, patched)

    return patch
