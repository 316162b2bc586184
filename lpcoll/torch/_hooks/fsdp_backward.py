"""Lets FSDP2's gradients travel while the CPU computes those of the next unit.

A unit's `post_backward` reduces its gradients, and at once divides, casts and accumulates them. On
a GPU a stream puts that off. The CPU has none, so here the method becomes a coroutine, which pauses
in each collective. FSDP2's own code still does all the arithmetic.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._hooks import coroutines
from lpcoll.torch._hooks.calls import Call, Outcome
from lpcoll.torch._hooks.coroutines import Coroutine, OnCallersThread, Threads
from lpcoll.torch._hooks.gradients import in_backward
from lpcoll.torch._hooks.routes import Route


def run(route: Route, calls: Sequence[Call]) -> Outcome:
    """Make calls. Within a unit's coroutine, the backward pass goes on meanwhile."""
    coroutine = coroutines.current()
    if coroutine is None:
        return route.run(calls)
    outcome: Outcome = coroutine.pause(route.start(calls))
    return outcome


class Reductions:
    """The units of one model whose gradients are under way, the oldest first.

    Every wait is on the thread of `backward()`, which lets Ctrl-C and lpcoll's errors through.
    Hooks and dispatch modes may be on one rank only, so they must not decide when a wait comes.
    """

    def __init__(self) -> None:
        self._paused: dict[Any, Coroutine] = {}
        self._threads = Threads()

    def adopt(self, unit: Any) -> None:
        """Have a unit's reductions overlap with the backward pass."""
        pre_forward, post_backward = unit.pre_forward, unit.post_backward
        finalize_backward = unit.finalize_backward

        @uncompiled
        def drop_and_pre_forward(*arguments: Any, **keywords: Any) -> Any:
            if not in_backward():
                self._drop()
            return pre_forward(*arguments, **keywords)

        @uncompiled
        def start_post_backward(*arguments: Any) -> None:
            self._start(unit, functools.partial(post_backward, *arguments))

        @uncompiled
        def finish_and_finalize() -> None:
            self._finish()
            finalize_backward()

        unit.pre_forward, unit.post_backward = drop_and_pre_forward, start_post_backward
        unit.finalize_backward = finish_and_finalize

    def _start(self, unit: Any, post_backward: Any) -> None:
        is_inline = not in_backward()
        if is_inline or unit in self._paused:  # a layer that the model uses twice
            self._finish()
        if is_inline or not unit.reduce_grads:
            post_backward()
            return
        older = list(self._paused)
        _keep_hooks_on_this_thread(unit)
        with torch.profiler.record_function("lpcoll:post_backward"):
            coroutine = Coroutine(_in_this_threads_modes(post_backward), self._threads)
            if coroutine.awaited:
                self._paused[unit] = coroutine
                # FSDP2 does not finalize a pass that is not the last of its step.
                torch.autograd.Variable._execution_engine.queue_callback(self._finish)
            self._advance(older)  # only now, so that the link has work meanwhile

    def _advance(self, units: Sequence[Any]) -> None:
        """Wait for one collective of each. Under HSDP, a unit then starts its second."""
        for unit in units:
            coroutine = self._paused[unit]
            outcome = coroutine.awaited.finish()
            try:
                coroutine.resume(outcome)
            finally:
                if not coroutine.awaited:
                    del self._paused[unit]

    @uncompiled
    def _finish(self) -> None:
        while self._paused:
            self._advance(list(self._paused))

    def _drop(self) -> None:
        """What a backward pass that raised has left must not reach the next step's gradients."""
        while self._paused:
            coroutine = self._paused.pop(next(iter(self._paused)))
            transfer = coroutine.awaited
            coroutine.cancel()
            transfer.abandon()


def _keep_hooks_on_this_thread(unit: Any) -> None:
    """Users' code may depend on autocast, on autograd's current pass, or on its thread."""

    def kept(hook: Any) -> Any:
        return hook if hook is None or isinstance(hook, OnCallersThread) else OnCallersThread(hook)

    unit._all_reduce_hook = kept(unit._all_reduce_hook)
    for parameter in unit.fsdp_params:
        if hooks := parameter.sharded_param._post_accumulate_grad_hooks:
            hooks.update({key: kept(hook) for key, hook in hooks.items()})


def _in_this_threads_modes(function: Callable[[], object]) -> Callable[[], None]:
    is_grad_enabled = torch.is_grad_enabled()
    modes = _python_dispatch._get_current_dispatch_mode_stack()

    def call() -> None:
        for mode in modes:  # entering one again would reset its counts
            _python_dispatch._push_mode(mode)
        try:
            with torch.set_grad_enabled(is_grad_enabled):
                function()
        finally:
            for _ in modes:
                _python_dispatch._pop_mode()

    return call
