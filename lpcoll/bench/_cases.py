"""What gets timed: lpcoll in each configuration, and its baselines behind the same interface."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import lpcoll
from lpcoll.bench._collectives import ROOT
from lpcoll.bench._flags import UsageError
from lpcoll.bench._inputs import Floats
from lpcoll.bench._job import Job
from lpcoll.bench._memory import HostMemory, part

Call = Callable[[Floats], object]


@dataclass(frozen=True)
class Outcome:
    """What a call really did. None is for what a baseline does not tell."""

    algorithm: str | None
    transport: str | None
    bits_per_value: float
    bytes_sent: int | None


class Case:
    """One library in one configuration: a row of the table at each size."""

    library: str
    codec = "exact"
    algorithm: str | None = None
    transport: str | None = None
    threads: int | None = None

    def bind(self, collective: str, source: Floats, own: slice) -> Call:
        """Return the call that leaves its result in a copy of `source`, at its usual place."""
        return self._calls(self.adopt(source), own)[collective]

    def adopt(self, array: Any) -> Any:
        """Return a placed array as this case's calls take it. This is not timed."""
        return array

    def _calls(self, source: Floats, own: slice) -> dict[str, Call]:
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for the calls so far, if they return before they are done. This is timed."""

    def settle(self) -> None:
        """Finish what other ranks still need from this one; the clock has stopped."""

    def outcome(self) -> Outcome:
        """Describe the latest call."""
        return Outcome(None, None, 16.0 if self.codec == "bf16" else 32.0, None)


class Lpcoll(Case):
    """lpcoll, over a communicator that was made with `transport` and `threads`."""

    library = "lpcoll"

    def __init__(
        self,
        comm: lpcoll.Communicator,
        codec: str,
        algorithm: str,
        transport: str,
        threads: int | None,
    ) -> None:
        self._comm = comm
        self.codec = codec
        self.algorithm = algorithm
        self.transport = transport
        self.threads = threads

    def _calls(self, source: Floats, own: slice) -> dict[str, Call]:
        comm, codec = self._comm, self.codec
        return {
            "allreduce": lambda x: comm.allreduce(x, codec=codec, algorithm=self.algorithm),
            "reduce": lambda x: comm.reduce(x, ROOT, codec=codec),
            "broadcast": lambda x: comm.broadcast(x, ROOT, codec=codec),
            "reduce_scatter": lambda x: comm.reduce_scatter(source, part(x, own), codec=codec),
            "allgather": lambda x: comm.allgather(part(source, own), x, codec=codec),
            "alltoall": lambda x: comm.alltoall(source, x, codec=codec),
        }

    def outcome(self) -> Outcome:
        stats = self._comm.stats()
        return Outcome(stats.algorithm, stats.transport, stats.bits_per_value, stats.bytes_sent)


class Baseline(Case):
    """Another library, for arrays on `device`."""

    device = "cpu"
    version: str

    def __init__(self, job: Job, memory: HostMemory) -> None:
        raise NotImplementedError


class Mpi(Baseline):
    """MPI, through mpi4py."""

    library = "mpi"

    def __init__(self, job: Job, memory: HostMemory) -> None:
        with job.preparing():
            self._mpi = _require("mpi4py.MPI", "mpi", "an MPI library (`pip install mpich`)")
            self._world = self._mpi.COMM_WORLD
            if self._world.size != job.size:
                raise UsageError(
                    f"MPI joined {self._world.size} of the {job.size} ranks: "
                    "start the benchmark with mpirun or srun to compare with mpi"
                )
        self.version = self._mpi.Get_library_version().split(",")[0].splitlines()[0]

    def _calls(self, source: Floats, own: slice) -> dict[str, Call]:
        world, in_place = self._world, self._mpi.IN_PLACE
        is_root = world.rank == ROOT
        return {
            "allreduce": lambda x: world.Allreduce(in_place, x),
            "reduce": lambda x: world.Reduce(in_place if is_root else source, x, root=ROOT),
            "broadcast": lambda x: world.Bcast(x, ROOT),
            "reduce_scatter": lambda x: world.Reduce_scatter_block(source, x[own]),
            "allgather": lambda x: world.Allgather(source[own], x),
            "alltoall": lambda x: world.Alltoall(source, x),
        }

    def settle(self) -> None:
        # MPI may have buffered a send, and moves it only while this rank is inside MPI.
        self._world.Barrier()


class _Torch(Baseline):
    """One of PyTorch's back ends."""

    _backend: str

    def __init__(self, job: Job, memory: HostMemory) -> None:
        with job.preparing():
            self._torch = _require("torch", self.library, "PyTorch (`pip install torch`)")
        self.version = f"{self._backend} of PyTorch {self._torch.__version__}"
        # OpenMP's workers spin after each operation, and would take cores from the next case.
        self._torch.set_num_threads(1)
        if not self._torch.distributed.is_initialized():
            self._join(job, **self._prepare(job, memory))

    def _prepare(self, job: Job, memory: HostMemory) -> dict[str, Any]:
        """Return further keywords for `init_process_group`."""
        return {}

    def _join(self, job: Job, **options: Any) -> None:
        distributed = self._torch.distributed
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

    def _calls(self, source: Any, own: slice) -> dict[str, Call]:
        group = self._torch.distributed
        return {
            "allreduce": lambda x: group.all_reduce(x),
            "reduce": lambda x: group.reduce(x, ROOT),
            "broadcast": lambda x: group.broadcast(x, ROOT),
            "reduce_scatter": lambda x: group.reduce_scatter_tensor(x[own], source),
            "allgather": lambda x: group.all_gather_into_tensor(x, source[own]),
            "alltoall": lambda x: group.all_to_all_single(x, source),
        }


class Gloo(_Torch):
    """PyTorch's back end for the CPU."""

    library = "gloo"
    _backend = "Gloo"

    def adopt(self, array: Any) -> Any:
        return self._torch.from_numpy(array)


class GlooBf16(Gloo):
    """What PyTorch's bf16_compress_hook does: cast, reduce, and cast back."""

    library = "gloo-bf16"
    codec = "bf16"

    def _calls(self, source: Floats, own: slice) -> dict[str, Call]:
        return {"allreduce": self._allreduce}

    def _allreduce(self, wide: Any) -> None:
        narrow = wide.to(self._torch.bfloat16)
        self._torch.distributed.all_reduce(narrow)
        wide.copy_(narrow)


class Nccl(_Torch):
    """NCCL, on the very memory that lpcoll's calls get."""

    library = "nccl"
    device = "cuda"
    _backend = "NCCL"

    def _prepare(self, job: Job, memory: HostMemory) -> dict[str, Any]:
        torch = self._torch
        with job.preparing():
            if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
                raise UsageError(
                    f"--compare nccl needs a PyTorch that can use CUDA and NCCL here, and "
                    f"{torch.__version__} cannot"
                )
        torch.cuda.set_device(memory.gpu)
        # Not the index, which CUDA_VISIBLE_DEVICES may make 0 for every rank.
        gpus = job.allgather(str(torch.cuda.get_device_properties(memory.gpu).uuid))
        for rank, gpu in enumerate(gpus):
            if gpus.index(gpu) != rank:
                raise UsageError(
                    f"NCCL needs a GPU for each rank, and ranks {gpus.index(gpu)} and {rank} share "
                    f"one on {job.hosts[rank]}: start fewer ranks there"
                )
        return {"device_id": torch.device("cuda", memory.gpu)}  # so that it connects at once

    def adopt(self, array: Any) -> Any:
        interface = {
            "version": 2,
            "data": (array.address, False),
            "shape": array.shape,
            "typestr": "<f4",
        }
        view = SimpleNamespace(__cuda_array_interface__=interface, owner=array)
        return self._torch.as_tensor(view, device=self._torch.device("cuda", array.device))

    def synchronize(self) -> None:
        self._torch.cuda.synchronize()


BASELINES: dict[str, type[Baseline]] = {
    baseline.library: baseline for baseline in (Mpi, Gloo, GlooBf16, Nccl)
}


def _require(module: str, baseline: str, need: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError):  # mpi4py raises the second when it finds no MPI
        raise UsageError(f"--compare {baseline} needs {need}") from None
