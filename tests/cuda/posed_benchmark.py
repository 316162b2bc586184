"""The benchmark with real PyTorch, where Gloo poses as NCCL and CPU tensors as the stand-in's."""

import sys
from types import SimpleNamespace

import torch
from gpus import StandIn

from lpcoll._arrays.cuda import memory
from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll.bench import _process_group
from lpcoll.bench.__main__ import main

standin = StandIn()
standin.start()
standin.switches.eager = True  # since torch's operations and Gloo's wait for no stream
tensors = {}
join, open_routes = torch.distributed.init_process_group, _process_group.open_routes


def empty(shape, dtype, device):
    tensor = standin.tensor(torch.empty(shape), device)
    tensors[tensor.data_ptr()] = tensor
    return DeviceArray(tensor, device, tensor.data_ptr(), dtype, shape, (4,))


memory.empty = empty
torch.as_tensor = lambda x, device: tensors[x.__cuda_array_interface__["data"][0]]
torch.cuda.is_available = torch.distributed.is_nccl_available = lambda: True
torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None
torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=index)
torch.distributed.init_process_group = lambda _, device_id, **options: join("gloo", **options)
_process_group.open_routes = lambda mesh, _, *rest, **options: open_routes(
    mesh, torch.device("cpu"), *rest, **options
)
sys.exit(main(sys.argv[1:]))
