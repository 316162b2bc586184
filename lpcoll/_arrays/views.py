"""One view of every array that lpcoll takes, on the host or on a GPU, and copies between them."""

from typing import Any

import numpy as np

from lpcoll._arrays import host
from lpcoll._arrays.cuda import memory, producers
from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.dtypes import numpy_dtype, storage_dtype
from lpcoll._arrays.host import HostArray, is_torch_tensor
from lpcoll._arrays.immutable import is_immutable
from lpcoll._arrays.overlap import repeats_elements

AnyArray = HostArray | DeviceArray


def anywhere(x: Any) -> AnyArray:
    """View an array on the host or a GPU without copying it. An empty one counts as the host's."""
    if isinstance(x, np.ndarray):
        return host.view(x)
    if is_torch_tensor(x):
        array = producers.from_torch(x) if x.is_cuda else None
    else:
        array = x if isinstance(x, DeviceArray) else producers.describe(x)
    if array is None:
        return host.view(x)
    return array if array.size else host_like(array)


def on_host(x: Any) -> HostArray:
    """View an array on the host, or copy one from a GPU."""
    array = anywhere(x)
    return array if isinstance(array, HostArray) else HostArray(memory.download(array), array.dtype)


def host_like(array: AnyArray) -> HostArray:
    """Return a new dense array of this shape and dtype on the host."""
    return HostArray(np.empty(array.footprint().shape, storage_dtype(array.dtype)), array.dtype)


def dense_on_host(target: AnyArray) -> HostArray:
    """Return where the CPU is to write a result: the target itself, if that will do."""
    return target if isinstance(target, HostArray) and target.is_dense else host_like(target)


def deliver(target: AnyArray, dense: HostArray) -> None:
    """Copy what `dense_on_host` gave into its target."""
    if isinstance(target, DeviceArray):
        memory.upload(target, dense.values)
    elif dense is not target:
        target.values[...] = dense.values.reshape(target.values.shape)


def writable_view(x: Any, what: str = "out", advice: str = "pass a writable array") -> AnyArray:
    """View `x` as the place for a result. `what` and `advice` go into the error."""
    array = anywhere(x)
    values = array.footprint()
    if not values.flags.writeable or is_immutable(x):
        raise ValueError(f"{what} is read-only; {advice}")
    if not values.flags.c_contiguous and repeats_elements(values):
        raise ValueError(f"{what} has elements that share memory; {advice}")
    return array


def new_like(x: Any, outer: tuple[int, ...] = ()) -> Any:
    """Return an uninitialized array like `x`: torch's or CuPy's for theirs, or else NumPy's.

    `outer` gives it further axes, before those of `x`.
    """
    if is_torch_tensor(x):
        return x.new_empty((*outer, *x.shape))
    if isinstance(x, np.ndarray):
        return np.empty((*outer, *x.shape), x.dtype)
    if producers.is_cupy_array(x):
        return producers.new_cupy_like(x, outer)
    array = anywhere(x)
    return np.empty((*outer, *array.footprint().shape), numpy_dtype(array.dtype))
