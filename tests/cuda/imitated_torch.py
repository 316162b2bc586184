"""As much of a PyTorch for CUDA as the benchmark's all-reduce uses, on the stand-in and MPI.

Like NCCL's, its calls only queue their work: nothing happens until the device is waited for.
"""

import time
from types import SimpleNamespace

import ml_dtypes
from mpi4py import MPI

from lpcoll._arrays.cuda import memory, producers

__version__ = "0+imitated"
bfloat16 = ml_dtypes.bfloat16

_current_gpu = []
_queue = []


class Tensor:
    pass


class _Wide:
    """float32 on the stand-in."""

    def __init__(self, array):
        self._array = array

    def read(self):
        return memory.download(self._array)

    def write(self, values):
        memory.upload(self._array, values)

    def to(self, dtype):
        narrow = _Narrow(dtype)
        _queue.append(lambda: narrow.write(self.read()))
        return narrow

    def copy_(self, other):
        _queue.append(lambda: self.write(other.read()))


class _Narrow:
    def __init__(self, dtype):
        self._dtype = dtype

    def read(self):
        return self._values.astype("float32")

    def write(self, values):
        self._values = values.astype(self._dtype)


def device(kind, index):
    assert kind == "cuda"
    return index


def as_tensor(x, device):
    array = producers.describe(x)
    assert [device] == _current_gpu == [MPI.COMM_WORLD.rank]
    assert array.device == device or not array.size
    return _Wide(array)


def set_num_threads(count):
    pass


def _all_reduce(tensor):
    values = tensor.read()
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
    tensor.write(values)
    time.sleep(0.002)


def _synchronize():
    while _queue:
        _queue.pop(0)()


def _init_process_group(backend, device_id, **_):
    assert (backend, [device_id]) == ("nccl", _current_gpu)


cuda = SimpleNamespace(
    is_available=lambda: True,
    set_device=_current_gpu.append,
    get_device_properties=lambda index: SimpleNamespace(uuid=f"GPU-{index}"),
    synchronize=_synchronize,
)
distributed = SimpleNamespace(
    is_nccl_available=lambda: True,
    is_initialized=lambda: bool(_current_gpu),
    TCPStore=lambda *_, **__: SimpleNamespace(port=1),
    init_process_group=_init_process_group,
    destroy_process_group=lambda: None,
    all_reduce=lambda tensor: _queue.append(lambda: _all_reduce(tensor)),
)
