"""PyTorch's default process group over the ranks of a run: Gloo on the CPU, and NCCL on GPUs."""

import os
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np

from lpcoll._arrays.dtypes import DTYPE_NAMES
from lpcoll.bench._flags import UsageError, require
from lpcoll.bench._job import Job
from lpcoll.bench._memory import HostMemory


class TorchGroup:
    """The first one joins the group. `wanted_by` is the flag that errors name."""

    def __init__(self, job: Job, memory: HostMemory, wanted_by: str) -> None:
        with job.preparing():
            self.torch = require("torch", wanted_by, "PyTorch (`pip install torch`)")
        self._gpu = memory.gpu
        self._backend = "Gloo" if self._gpu is None else "NCCL"
        self.device = self.torch.device(*(["cpu"] if self._gpu is None else ["cuda", self._gpu]))
        self.version = f"{self._backend} of PyTorch {self.torch.__version__}"
        # OpenMP's workers spin after each operation, and would take cores from the next case.
        self.torch.set_num_threads(1)
        if self.torch.distributed.is_initialized():
            return
        if self._gpu is None:
            self._join(job)
        else:
            self._take_gpu(job, wanted_by)
            self._join(job, device_id=self.device)  # so that it connects at once

    def tensor(self, array: Any) -> Any:
        """Return a tensor with the very memory of a placed array."""
        name = array.dtype.name if self._gpu is None else DTYPE_NAMES[array.dtype]
        if name == "bfloat16":  # which neither way into torch can name
            return self._tensor_of(array, np.dtype("int16")).view(self.torch.bfloat16)
        return self._tensor_of(array, np.dtype(name))

    def _tensor_of(self, array: Any, dtype: np.dtype[Any]) -> Any:
        if self._gpu is None:
            return self.torch.from_numpy(array.view(dtype))
        interface = {
            "version": 2,
            "data": (array.address, False),
            "shape": array.shape,
            "typestr": dtype.str,
        }
        view = SimpleNamespace(__cuda_array_interface__=interface, owner=array)
        return self.torch.as_tensor(view, device=self.device)

    def synchronize(self) -> None:
        """Wait until the GPU, if there is one, is idle."""
        if self._gpu is not None:
            self.torch.cuda.synchronize()

    def _take_gpu(self, job: Job, wanted_by: str) -> None:
        torch = self.torch
        with job.preparing():
            if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
                raise UsageError(
                    f"{wanted_by} needs a PyTorch that can use CUDA and NCCL here, and "
                    f"{torch.__version__} cannot"
                )
        torch.cuda.set_device(self._gpu)
        # Not the index, which CUDA_VISIBLE_DEVICES may make 0 for every rank.
        gpus = job.allgather(str(torch.cuda.get_device_properties(self._gpu).uuid))
        for rank, gpu in enumerate(gpus):
            if gpus.index(gpu) != rank:
                raise UsageError(
                    f"NCCL needs a GPU for each rank, and ranks {gpus.index(gpu)} and {rank} share "
                    f"one on {job.hosts[rank]}: start fewer ranks there"
                )

    def _join(self, job: Job, **options: Any) -> None:
        distributed = self.torch.distributed
        one_host = len(set(job.hosts)) == 1
        host = os.environ.get("MASTER_ADDR", "127.0.0.1" if one_host else job.hosts[0])
        timeout = timedelta(minutes=2)
        if job.rank == 0:
            store = distributed.TCPStore(host, 0, job.size, True, timeout, wait_for_workers=False)
        port = job.allgather(store.port if job.rank == 0 else None)[0]
        with job.preparing():
            try:
                if job.rank != 0:
                    store = distributed.TCPStore(host, port, job.size, False, timeout)
                distributed.init_process_group(
                    self._backend.lower(),
                    store=store,
                    rank=job.rank,
                    world_size=job.size,
                    timeout=timeout,
                    **options,
                )
            except RuntimeError as error:
                raise UsageError(
                    f"{self._backend} cannot connect the ranks ({str(error).splitlines()[0]}): set "
                    f"MASTER_ADDR to rank 0's address and {self._backend.upper()}_SOCKET_IFNAME to "
                    "the interface"
                ) from None
        job.on_exit(distributed.destroy_process_group)
