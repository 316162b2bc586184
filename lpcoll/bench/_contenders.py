"""What gets timed: lpcoll in each configuration, and its peers behind the same interface."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import lpcoll
from lpcoll.bench._collectives import ROOT
from lpcoll.bench._flags import UsageError
from lpcoll.bench._inputs import Floats
from lpcoll.bench._job import Job

Call = Callable[[Floats], object]


@dataclass(frozen=True)
class Route:
    """What a call really did. None is for what a peer does not tell."""

    algorithm: str | None
    transport: str | None
    bits_per_value: float
    bytes_sent: int | None


class Contender:
    """One way to run a collective."""

    library: str
    codec = "exact"
    algorithm: str | None = None
    transport: str | None = None
    threads: int | None = None

    def bind(self, collective: str, source: Floats, own: slice) -> Call:
        """Return the call that leaves its result in a copy of `source`, at its usual place."""
        return self._calls(source, own)[collective]

    def _calls(self, source: Floats, own: slice) -> dict[str, Call]:
        raise NotImplementedError

    def settle(self) -> None:
        """Finish what other ranks still need from this one; the clock has stopped."""

    def route(self) -> Route:
        """Describe the latest call."""
        return Route(None, None, 16.0 if self.codec == "bf16" else 32.0, None)


class Lpcoll(Contender):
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
            "reduce_scatter": lambda x: comm.reduce_scatter(source, x[own], codec=codec),
            "allgather": lambda x: comm.allgather(source[own], x, codec=codec),
            "alltoall": lambda x: comm.alltoall(source, x, codec=codec),
        }

    def route(self) -> Route:
        stats = self._comm.stats()
        return Route(stats.algorithm, stats.transport, stats.bits_per_value, stats.bytes_sent)


class Mpi(Contender):
    """MPI, through mpi4py."""

    library = "mpi"

    def __init__(self, job: Job) -> None:
        with job.preparing():
            self._mpi = _require("mpi4py.MPI", "mpi", "an MPI library (`pip install mpich`)")
            self._world = self._mpi.COMM_WORLD
            if self._world.size != job.size:
                raise UsageError(
                    f"MPI joined {self._world.size} of the {job.size} ranks: "
                    "start the benchmark with mpirun or srun to compare with mpi"
                )
        self.version: str = self._mpi.Get_library_version().split(",")[0].splitlines()[0]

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


class Gloo(Contender):
    """PyTorch's Gloo back end."""

    library = "gloo"

    def __init__(self, job: Job) -> None:
        with job.preparing():
            self._torch = _require("torch", self.library, "PyTorch (`pip install torch`)")
        self.version: str = f"Gloo of PyTorch {self._torch.__version__}"
        # OpenMP's workers spin after each operation, and would take cores from the next contender.
        self._torch.set_num_threads(1)
        if not self._torch.distributed.is_initialized():
            self._join(job)

    def _join(self, job: Job) -> None:
        distributed = self._torch.distributed
        one_host = len(set(job.hosts)) == 1
        host = os.environ.get("MASTER_ADDR", "127.0.0.1" if one_host else job.hosts[0])
        patience = timedelta(minutes=2)
        if job.rank == 0:
            store = distributed.TCPStore(host, 0, job.size, True, patience, wait_for_workers=False)
        port = job.allgather(store.port if job.rank == 0 else None)[0]
        with job.preparing():
            try:
                if job.rank != 0:
                    store = distributed.TCPStore(host, port, job.size, False, patience)
                distributed.init_process_group(
                    "gloo", store=store, rank=job.rank, world_size=job.size, timeout=patience
                )
            except RuntimeError as error:
                raise UsageError(
                    f"Gloo cannot connect the ranks ({str(error).splitlines()[0]}): set "
                    "MASTER_ADDR to rank 0's address and GLOO_SOCKET_IFNAME to the interface"
                ) from None
        job.on_exit(distributed.destroy_process_group)

    def _calls(self, source: Floats, own: slice) -> dict[str, Call]:
        group, tensor = self._torch.distributed, self._torch.from_numpy
        whole = tensor(source)
        return {
            "allreduce": lambda x: group.all_reduce(tensor(x)),
            "reduce": lambda x: group.reduce(tensor(x), ROOT),
            "broadcast": lambda x: group.broadcast(tensor(x), ROOT),
            "reduce_scatter": lambda x: group.reduce_scatter_tensor(tensor(x[own]), whole),
            "allgather": lambda x: group.all_gather_into_tensor(tensor(x), whole[own]),
            "alltoall": lambda x: group.all_to_all_single(tensor(x), whole),
        }


class GlooBf16(Gloo):
    """What PyTorch's bf16_compress_hook does: cast, reduce, and cast back."""

    library = "gloo-bf16"
    codec = "bf16"

    def _calls(self, source: Floats, own: slice) -> dict[str, Call]:
        return {"allreduce": self._allreduce}

    def _allreduce(self, values: Floats) -> None:
        wide = self._torch.from_numpy(values)
        narrow = wide.to(self._torch.bfloat16)
        self._torch.distributed.all_reduce(narrow)
        wide.copy_(narrow)


PEERS: dict[str, type[Mpi | Gloo]] = {peer.library: peer for peer in (Mpi, Gloo, GlooBf16)}


def _require(module: str, peer: str, need: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError):  # mpi4py raises the second when it finds no MPI
        raise UsageError(f"--compare {peer} needs {need}") from None
