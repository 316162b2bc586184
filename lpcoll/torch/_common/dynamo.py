"""Keeps `torch.compile` out of code that stands in for torch's C++."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

_SKIP = eval_frame._FrameAction.SKIP


def uncompiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which takes seconds to import and adds time to each call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # so it is not inlined
    eval_frame.set_code_exec_strategy(
        function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    )
    return function


def uncompiled_methods(cls: _Class) -> _Class:
    """Make all methods and properties of a class `uncompiled`."""
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            uncompiled(function)
    return cls
