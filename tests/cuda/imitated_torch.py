"""As much of a PyTorch for CUDA as the benchmark's all-reduce uses, on the stand-in and MPI.

Like NCCL's, its calls only queue their work: nothing happens until the device is waited for.
"""

import time
from types import SimpleNamespace

from mpi4py import MPI

from lpcoll._arrays.cuda import memory, producers

__version__ = "0+imitated"

_current_gpu = []
_queue = []


class Tensor:
    pass


def device(kind, index):
    assert kind == "cuda"
    return index


def as_tensor(x, device):
    array = producers.describe(x)
    assert [device] == _current_gpu == [MPI.COMM_WORLD.rank]
    assert array.device == device or not array.size
    return array


def set_num_threads(count):
    pass


def _synchronize():
    while _queue:
        array = _queue.pop(0)
        values = memory.download(array)
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
        memory.upload(array, values)
        time.sleep(0.002)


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
    is_initialized=lambda: False,
    TCPStore=lambda *_, **__: SimpleNamespace(port=1),
    init_process_group=_init_process_group,
    destroy_process_group=lambda: None,
    all_reduce=_queue.append,
)
