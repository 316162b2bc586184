"""Gathers the next unit's weights while the CPU computes, in FSDP2's forward pass.

FSDP2 prefetches by itself only in the backward pass. In the forward pass it counts on the CPU
running ahead of a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch

from lpcoll.torch._common.dynamo import uncompiled, uncompiled_methods
from lpcoll.torch._hooks.gradients import in_backward


@uncompiled_methods
class Prefetcher:
    """Expects the units of one process group in the order of the model's last forward pass.

    All ranks of that group gather its units in one order, so they all expect the same.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._expected: list[Any] = []
        self._seen: list[Any] | None = None  # within a forward pass
        self._prefetched: Any = None
        model.register_forward_pre_hook(self._begin_pass, prepend=True)
        model.register_forward_hook(self._end_pass)

    def adopt(self, unit: Any, has_own_order: Callable[[], bool]) -> None:
        """Have a unit prefetch the next, unless the program tells FSDP2 which to prefetch."""
        pre_forward = unit.pre_forward

        @uncompiled
        def prefetch_and_pre_forward(*arguments: Any, **keywords: Any) -> Any:
            following = self._arrive(unit)
            if following and not following._all_gather_result and not has_own_order():
                unit._prefetch_unshard(unit, "forward")  # its own weights must go first
                unit._prefetch_unshard(following, "forward")
                self._prefetched = following if following._all_gather_result else None
            return pre_forward(*arguments, **keywords)

        unit.pre_forward = prefetch_and_pre_forward

    def _arrive(self, unit: Any) -> Any:
        """Return the unit that should come after this one, or None."""
        if self._seen is None:
            return None
        if self._prefetched is unit:
            self._prefetched = None
        self._discard()
        place = len(self._seen)
        self._seen.append(unit)
        if self._expected[place : place + 1] != [unit]:
            self._expected = []  # so a pass gathers at most one unit in vain
        return self._expected[place + 1] if place + 1 < len(self._expected) else None

    def _begin_pass(self, *_: object) -> None:
        self._discard()  # after a pass that raised
        self._seen = None if in_backward() else []

    def _end_pass(self, *_: object) -> None:
        if self._seen is not None:
            self._expected, self._seen = self._seen, None
        self._discard()

    def _discard(self) -> None:
        """FSDP2 would use weights that were gathered in vain later on, when they are stale."""
        unit, self._prefetched = self._prefetched, None
        if unit and (result := unit._all_gather_result):
            unit._all_gather_result = None
            if result.all_gather_work is not None:
                result.all_gather_work.wait()
