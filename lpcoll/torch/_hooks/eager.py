"""Keeps `torch.compile` out of the hooks."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """If a compiled function calls `backward()`, Dynamo traces the hooks, and fails on cffi."""
    # Unlike torch.compiler.disable(), this puts off the slow import of Dynamo until the first call.
    return cast(_Function, torch._disable_dynamo(function))
