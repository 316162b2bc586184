"""The way from a collective method of the group to its `Runner`.

A backend in C++ is reached through torch's dispatcher, which is where tensor subclasses, meta
tensors, dispatch modes and the profiler have their say. A group in Python replaces those methods,
and would miss all that. So only a plain call goes straight to the runner. Any other goes to torch's
own method, which reads its arguments and dispatches it, and a kernel of ours takes it from there.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch._C import _distributed_c10d as c10d

from lpcoll.torch._backend.runner import Runner
from lpcoll.torch._backend.signatures import SIGNATURES, Signature
from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._common.work import Work

_Class = TypeVar("_Class", bound=type)

# torch's C++ calls these operators without looking for a method in Python.
_ALWAYS_DISPATCHED = ("_allgather_base_", "_reduce_scatter_base_", "alltoall_")
_DEVICE_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

_library = torch.library.Library("c10d", "IMPL")
_served: set[str] = set()
_registering = threading.RLock()


@dataclass
class _Call:
    """What the dispatcher would lose between a method and its kernel."""

    signature: Signature
    arguments: Sequence[Any]
    works: list[Work] = field(default_factory=list)
    """torch keeps only the C++ half of each alive."""


class _Thread(threading.local):
    call: _Call | None = None


_thread = _Thread()


def with_collectives(cls: _Class) -> _Class:
    """Give all collectives to a subclass of `ProcessGroup` whose instances have a `runner`."""
    for signature in SIGNATURES:
        names = signature.names()
        for name in names:
            setattr(cls, name, _method(signature, name) if name == names[0] else _alias(names[0]))
    return cls


def serve_calls_from_cpp() -> None:
    """Register the kernels that are needed though no method of the group is called."""
    for signature in SIGNATURES:
        if signature.operator in _ALWAYS_DISPATCHED:
            _serve(signature)


def _method(signature: Signature, name: str) -> Callable[..., Any]:
    inherited = getattr(dist.ProcessGroup, name)

    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if signature.options is None and len(arguments) == len(signature.operands) - 1:
            arguments += (keywords.pop("tag", 0),)  # of a send or receive; Gloo has no default
        plain = _as_plain(signature, arguments, keywords)
        if plain and not _is_observed():
            return self.runner.run(signature, *plain)
        if plain and signature.options:
            arguments, keywords = (*plain[0], plain[1]), {}
        _serve(signature)
        outer = _thread.call
        try:
            _thread.call = _Call(signature, (*arguments, *keywords.values()))
            return inherited(self, *arguments, **keywords)
        finally:
            _thread.call = outer

    # pybind11 would call this override again, unless the caller's frame has its name.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = method.__qualname__ = name
    method.__doc__ = inherited.__doc__
    return method


def _alias(name: str) -> property:
    def method(self: Any) -> Any:
        call = _thread.call
        if call and call.signature.function.__name__ == name:
            raise AttributeError(name)  # or torch's method would fall back on the alias
        return getattr(self, name)

    return property(method)


def _as_plain(
    signature: Signature, arguments: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Sequence[Any], Any] | None:
    """Return the operands and the options, if they need no overload of torch's.

    A bare op, or None, may stand for the options.
    """
    count = len(signature.operands)
    operands, rest = arguments[:count], (*arguments[count:], *keywords.values())
    if len(operands) < count or keywords.keys() - {"opts"} or len(rest) > 1:
        return None
    for check, operand in zip(signature.operands, operands, strict=True):
        if not check(operand):
            return None
    if signature.options is None:
        return None if rest else (operands, None)
    given = rest[0] if rest else None
    if type(given) is signature.options:
        return operands, given
    opts = signature.options()
    if isinstance(given, dist.ReduceOp) and hasattr(opts, "reduceOp"):
        opts.reduceOp = given
    elif given is not None:
        return None
    return operands, opts


def _is_observed() -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
        or c10d._allow_inflight_collective_as_graph_input()
    )


def _serve(signature: Signature) -> None:
    """Register a kernel only once it is needed, since other backends' calls pass through it too."""
    with _registering:
        if signature.operator not in _served:
            operator = getattr(torch.ops.c10d, signature.operator).default
            names = [argument.name for argument in operator._schema.arguments]
            kernel = functools.partial(_kernel, signature, operator, names)
            _library.impl(signature.operator, kernel, "BackendSelect", with_keyset=True)
            _served.add(signature.operator)


@uncompiled
def _kernel(
    signature: Signature, operator: Any, names: list[str], keys: Any, *arguments: Any
) -> Any:
    """It comes after subclasses and modes, and just before torch's kernel for the device."""
    given = dict(zip(names, arguments, strict=False))  # what has its default is left out
    runner = getattr(dist.ProcessGroup.unbox(given["process_group"]), "runner", None)
    if not isinstance(runner, Runner) or keys.has(DispatchKey.Meta):
        return operator.redispatch(keys & _DEVICE_KEYS, *arguments)

    call = _thread.call if _thread.call and _thread.call.signature is signature else None
    operands = [value for name, value in given.items() if name != "process_group"]
    work = runner.run(signature, operands[: len(signature.operands)], _options(given, call))
    if call and not c10d._allow_inflight_collective_as_graph_input():
        call.works.append(work)
    else:  # C++ will be its only owner
        work = c10d._create_work_from_future(work.get_future())
    return (arguments[0], work.boxed()) if len(operator._schema.returns) > 1 else work.boxed()


def _options(given: dict[str, Any], call: _Call | None) -> SimpleNamespace:
    """Return an operator's arguments under the names that torch's options have."""
    return SimpleNamespace(
        reduceOp=_reduce_op(given["reduce_op"], call) if "reduce_op" in given else None,
        rootRank=given.get("root_rank"),
        rootTensor=given.get("root_tensor"),
        asyncOp=given.get("async_op", True),
        timeout=timedelta(milliseconds=given.get("timeout", -1)),
    )


def _reduce_op(boxed: Any, call: _Call | None) -> Any:
    """A boxed op does not tell its factor, nor in torch 2.9 its kind. So ask the method's call."""
    if call:
        ops = (getattr(argument, "reduceOp", argument) for argument in call.arguments)
        return next((op for op in ops if isinstance(op, dist.ReduceOp)), dist.ReduceOp.SUM)
    if not hasattr(boxed, "op") or boxed.op() == int(dist.ReduceOp.PREMUL_SUM):
        raise ValueError("this ReduceOp needs a call of torch.distributed or of the group")
    return dist.ReduceOp.RedOpType(boxed.op())
