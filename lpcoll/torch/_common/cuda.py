"""What the adapters do with CUDA's devices and streams. All of it works on the CPU too."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch


def gpus_of(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """Return the GPUs that hold any of `tensors`."""
    return list(dict.fromkeys(tensor.device for tensor in tensors if tensor.is_cuda))


def workplace(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Return where one call of the core can have all of `tensors`: their GPU, or else the CPU."""
    devices = {tensor.device for tensor in tensors}
    return devices.pop() if [d.type for d in devices] == ["cuda"] else torch.device("cpu")


def using(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` this thread's current one, which is where NCCL puts pickled objects."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def stream_handle(device: torch.device) -> int:
    """Return the current stream as the driver knows it, or 0 on the CPU."""
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0


def mark_stream(device: torch.device) -> Callable[[], bool]:
    """Return a function that tells whether the current stream has done all that it has now."""
    if device.type != "cuda":
        return lambda: True
    has_passed: Callable[[], bool] = torch.cuda.current_stream(device).record_event().query
    return has_passed


class SideStream:
    """Work on a device that runs beside that of the caller's stream."""

    def __init__(self, device: torch.device) -> None:
        # A high priority, so that the link is not left idle behind a long backward pass.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._device = device

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        """Work after all that the caller's stream has so far, without holding that stream up."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def merge(self) -> None:
        """Have the caller's stream wait for all branches so far."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
