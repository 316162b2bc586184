"""Has the step's clock see the waits that FSDP makes by itself, outside any route.

Those are for the weights, which the model's process group gathers unless they have a codec, and on
a GPU for the streams to which FSDP leaves the gradients.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from _lpcoll import lib

from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._hooks.step_clock import StepClock
from lpcoll.torch._hooks.steps import Steps


@contextlib.contextmanager
def _gathering(clock: StepClock) -> Iterator[None]:
    """Ranks wait here for one that is late, and then come to lpcoll's calls together with it."""
    begun = lib.lp_process_begin_wait()
    with clock:
        yield
    lib.lp_process_end_wait(begun)


def time_fsdp2(unit: Any, clock: StepClock) -> None:
    """This must come before any other change to the unit's methods."""
    wait_for_unshard = unit.wait_for_unshard

    @uncompiled
    def wait_and_copy_out() -> None:
        # FSDP2 repeats these waits, and then copies the weights, which is no communication.
        if result := unit._all_gather_result:
            with _gathering(clock):
                if result.all_gather_event is not None:
                    unit.device_handle.current_stream().wait_event(result.all_gather_event)
                if isinstance(result.all_gather_work, dist.Work):
                    result.all_gather_work.wait()
        wait_for_unshard()

    unit.wait_for_unshard = wait_and_copy_out
    _time(unit, "unshard", clock, gathers=True)
    _time(unit, "finalize_backward", clock)
    if clock.is_on_gpu:  # where it waits for the previous unit, and computes on another stream
        _time(unit, "post_backward", clock)


def time_fsdp1(modules: Iterable[Any], steps: Steps) -> None:
    """On a GPU, FSDP1's streams wait for weights in functions that no model can replace."""
    clock, modules = steps.gradients.counters.clock, [*modules]
    for handle in filter(None, (module._handle for module in modules)):
        _time(handle, "_all_gather_flat_param", clock, gathers=True)
    if clock.is_on_gpu:
        for order in {module._exec_order_data for module in modules}:
            _time_last_reductions(order, steps, clock)


def _time(owner: object, method_name: str, clock: StepClock, gathers: bool = False) -> None:
    method = getattr(owner, method_name)

    @uncompiled
    def timed(*arguments: Any, **keywords: Any) -> Any:
        with _gathering(clock) if gathers else clock:
            return method(*arguments, **keywords)

    setattr(owner, method_name, timed)


def _time_last_reductions(order: Any, steps: Steps, clock: StepClock) -> None:
    """FSDP1 has its stream wait for all of them between the last hook and `next_iter`."""
    next_iter = order.next_iter

    @uncompiled
    def count_and_go_on() -> None:
        if steps.has_begun:
            clock.extend_wait()
        next_iter()

    order.next_iter = count_and_go_on
