"""Checks of the arguments that the adapters have in common."""

import difflib
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lpcoll._codec import Codec, traits
from lpcoll._precision.setting import Setting, parse_setting


def keywords_of(*functions: Callable[..., Any]) -> list[str]:
    """Return their keyword-only arguments, which an adapter passes on as `**options`."""
    parameters = (p for f in functions for p in inspect.signature(f).parameters.values())
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]


def check_options(called: Callable[..., Any], options: Iterable[str], passed_on: list[str]) -> None:
    """Refuse a misspelt keyword in the name of what the user `called`, and not of its callee."""
    own = [p.name for p in inspect.signature(called).parameters.values() if p.kind != p.VAR_KEYWORD]
    known = list(dict.fromkeys(own + passed_on))
    check_keywords(f"{called.__module__}.{called.__qualname__}()", options, known)


def check_keywords(receiver: str, given: Iterable[str], known: list[str]) -> None:
    """Refuse a keyword that is not known, and suggest the nearest one that is."""
    for keyword in given:
        if keyword not in known:
            near = difflib.get_close_matches(str(keyword).lower(), known, n=1)
            advice = f"did you mean {near[0]!r}?" if near else f"it takes {', '.join(known)}"
            raise TypeError(f"{receiver} got an unexpected keyword argument {keyword!r}; {advice}")


def checked_codec(codec: str | Setting, error_feedback: bool) -> Setting:
    """Refuse now what the core would otherwise refuse in the middle of a backward pass."""
    checked = parse_setting(codec)
    if error_feedback and isinstance(checked, Codec) and traits(checked).bounds_error:
        raise ValueError(
            f"codec {checked} bounds the error of each step, which error feedback would break; "
            "use one or the other"
        )
    return checked


def checked_count(what: str, value: int) -> int:
    """Return an argument that must be a whole number from 0."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}") from None
    if count < 0:
        raise ValueError(f"{what} must be 0 or more, not {count}")
    return count


Parameters = Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


def checked_tensors(parameters: Parameters) -> dict[torch.Tensor, str]:
    """Return the tensors of `model.parameters()` or `model.named_parameters()`, with names."""
    advice = "pass model.parameters()"
    if torch.is_tensor(parameters) or not isinstance(parameters, Iterable):
        raise TypeError(f"expected several tensors, not a {type(parameters).__name__}; {advice}")
    entries: list[Any] = list(parameters)
    is_named = all(isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str) for x in entries)
    tensors = [entry[1] for entry in entries] if is_named else entries
    if not all(torch.is_tensor(tensor) and tensor.is_floating_point() for tensor in tensors):
        raise TypeError(f"parameters must be floating-point tensors; {advice}")
    if not tensors:
        raise ValueError(f"parameters is empty, or an iterator that was used up; {advice}")
    names: dict[torch.Tensor, str] = {}
    taken: set[str] = set()
    for entry, tensor in zip(entries, tensors, strict=True):
        if tensor not in names:
            name = entry[0] if is_named else f"parameter {len(names)}"
            names[tensor] = f"{name} ({len(names)})" if name in taken else name  # of two models
            taken.add(name)
    return names
