"""Shows collectives in torch's profiler, as `lpcoll:all_reduce` and so on."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch


def start_event(family: str, operands: Sequence[Any]) -> Callable[[], None]:
    """Return the function that ends it, which may be called again."""
    inputs = [each for each in operands if _tensors_in(each)][-1:]  # they follow the outputs
    event = torch.autograd._record_function_with_args_enter(
        f"lpcoll:{family}", *_tensors_in(inputs)
    )
    finished = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, finished)
    once = iter([finished])

    def end() -> None:
        # Unless another thread ends it, the profiler nests the caller's later events within it.
        for future in once:
            thread = threading.Thread(target=future.set_result, args=(None,))
            thread.start()
            thread.join()

    return end


def _tensors_in(operand: Any) -> list[torch.Tensor]:
    if isinstance(operand, list):
        return [tensor for entry in operand for tensor in _tensors_in(entry)]
    return [operand] if isinstance(operand, torch.Tensor) else []
