"""Where the arrays of a timed call lie. They are made, and checked, on the host."""

from typing import Any

import numpy as np

import lpcoll
from lpcoll._arrays.cuda import memory as cuda
from lpcoll._arrays.dtypes import dtype_code
from lpcoll.bench._flags import UsageError
from lpcoll.bench._inputs import Floats


class HostMemory:
    """The calls work on the host's own arrays."""

    gpu: int | None = None
    name = "cpu"

    def place(self, values: Floats) -> Any:
        """Return an array with these values for a call to work on."""
        return values

    def fetch(self, array: Any, values: Floats) -> None:
        """Bring what the call left in `array` back to the `values` that it was placed from."""


class GpuMemory(HostMemory):
    """The calls work on copies in a GPU. Making them takes neither CuPy nor PyTorch."""

    def __init__(self, gpu: int) -> None:
        self.gpu: int = gpu
        self.name = cuda.device_name(gpu)

    def place(self, values: Floats) -> Any:
        array = cuda.empty(values.shape, dtype_code(values.dtype.name), self.gpu)
        cuda.upload(array, values)
        return array

    def fetch(self, array: Any, values: Floats) -> None:
        values[:] = cuda.download(array).view(values.dtype)


def part(array: Any, own: slice) -> Any:
    """Return a view of a slice of a placed array."""
    return array[own] if isinstance(array, np.ndarray) else array.flat(own.start, own.stop)


def count_gpus(wanted_by: str) -> int:
    """Return the number of GPUs that this process sees, which is at least one."""
    try:
        count = cuda.device_count()
    except lpcoll.Error as error:
        raise UsageError(f"{wanted_by} needs an NVIDIA GPU: {error}") from None
    if not count:
        raise UsageError(f"{wanted_by} needs an NVIDIA GPU, and the driver finds none")
    return count
