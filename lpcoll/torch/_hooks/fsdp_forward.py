"""Gathers the next unit's weights while the CPU computes, in FSDP2's forward pass.

FSDP2 prefetches by itself only in the backward pass. In the forward pass it counts on the CPU
running ahead of a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch

from lpcoll.torch._common.dynamo import uncompiled, uncompiled_methods
from lpcoll.torch._hooks.gradients import in_backward
from lpcoll.torch._hooks.routes import Route


@uncompiled_methods
class Prefetcher:
    """Expects the units of one process group in the order of the model's last forward pass.

    All ranks of that group gather its units in one order, so they all expect the same.
    """

    def __init__(self, model: torch.nn.Module, route: Route) -> None:
        self._route = route
        self._expected: list[Any] = []
        self._seen: list[Any] | None = None  # within a forward pass
        self._prefetched: Any = None
        self._sent: list[torch.Tensor] = []  # this rank's shards of it, as they were
        model.register_forward_pre_hook(self._begin_pass, prepend=True)
        model.register_forward_hook(self._end_pass)

    def adopt(self, unit: Any, has_own_order: Callable[[], bool]) -> None:
        """Have a unit prefetch the next, unless the program tells FSDP2 which to prefetch."""
        pre_forward, unshard = unit.pre_forward, unit.unshard

        @uncompiled
        def prefetch_and_pre_forward(*arguments: Any, **keywords: Any) -> Any:
            following = self._arrive(unit)
            if following and not following._all_gather_result and not has_own_order():
                unit._prefetch_unshard(unit, "forward")  # its own weights must go first
                self._prefetch(following)
            return pre_forward(*arguments, **keywords)

        @uncompiled
        def check_and_unshard(*arguments: Any, **keywords: Any) -> None:
            if self._prefetched is unit:
                self._discard_if_stale()
            unshard(*arguments, **keywords)

        unit.pre_forward, unit.unshard = prefetch_and_pre_forward, check_and_unshard

    def _arrive(self, unit: Any) -> Any:
        """Return the unit that should come after this one, or None."""
        if self._seen is None:
            return None
        if self._prefetched is not unit:
            self._discard()
        place = len(self._seen)
        self._seen.append(unit)
        if self._expected[place : place + 1] != [unit]:
            self._expected = []  # so a pass gathers at most one unit in vain
        return self._expected[place + 1] if place + 1 < len(self._expected) else None

    def _prefetch(self, unit: Any) -> None:
        shards = _shards_of(unit)
        if any(type(shard) is not torch.Tensor for shard in shards):
            return  # a subclass gathers what it likes, so a change could go unseen
        with torch.inference_mode(False):  # the unit may run outside it
            unit._prefetch_unshard(unit, "forward")
        if unit._all_gather_result:
            self._prefetched, self._sent = unit, [shard.clone() for shard in shards]

    def _discard_if_stale(self) -> None:
        """A forward pass may change weights, as for a momentum encoder, and on only some ranks.

        Version counters would miss changes through `.data` and `torch._foreach_*`.
        """
        is_same = all(map(torch.equal, self._sent, _shards_of(self._prefetched)))
        if self._route.total(torch.tensor(int(not is_same), device="cpu")):
            self._discard()
        self._prefetched, self._sent = None, []

    def _begin_pass(self, *_: object) -> None:
        self._discard()  # after a pass that raised
        self._seen = None if in_backward() else []

    def _end_pass(self, *_: object) -> None:
        if self._seen is not None:
            self._expected, self._seen = self._seen, None
        self._discard()

    def _discard(self) -> None:
        """FSDP2 would use weights that were gathered in vain later on, when they are stale."""
        unit, self._prefetched, self._sent = self._prefetched, None, []
        if unit and (result := unit._all_gather_result):
            unit._all_gather_result = None
            if result.all_gather_work is not None:
                result.all_gather_work.wait()


def _shards_of(unit: Any) -> list[torch.Tensor]:
    return [parameter._sharded_param_data.detach() for parameter in unit.fsdp_params]
