"""What gets timed: lpcoll in each configuration, and its baselines behind the same interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import lpcoll
from lpcoll.bench._collectives import ROOT, Collective
from lpcoll.bench._dtypes import BFLOAT16, Dtype
from lpcoll.bench._flags import UsageError, require
from lpcoll.bench._inputs import Floats
from lpcoll.bench._job import Job
from lpcoll.bench._memory import HostMemory, part
from lpcoll.bench._torch_group import TorchGroup

Call = Callable[[Floats], object]

PROCESS_GROUP = "process_group"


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
    threads: int | str | None = None
    rails: int | str | None = None
    wide_sums = True  # of 16-bit arrays, which are then rounded once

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
        raise NotImplementedError


class Lpcoll(Case):
    """lpcoll, over a communicator that was made with `transport`, `threads` and `rails`."""

    library = "lpcoll"

    def __init__(
        self,
        comm: lpcoll.Communicator,
        codec: str,
        algorithm: str,
        transport: str,
        threads: int | str | None,
        rails: int | str | None,
    ) -> None:
        self._comm = comm
        self.codec = codec
        self.algorithm = algorithm
        self.transport = transport
        self.threads = threads
        self.rails = rails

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
    wide_sums = False
    version: str

    def __init__(self, job: Job, memory: HostMemory, dtype: Dtype) -> None:
        self._dtype = dtype

    @staticmethod
    def refusal(collective: Collective, dtype: Dtype) -> str | None:
        """Return why it has no such call, or None if it has."""
        return None

    def outcome(self) -> Outcome:
        on_wire = BFLOAT16 if self.codec == "bf16" else self._dtype
        return Outcome(None, None, 8.0 * on_wire.itemsize, None)


class Mpi(Baseline):
    """MPI, through mpi4py."""

    library = "mpi"

    def __init__(self, job: Job, memory: HostMemory, dtype: Dtype) -> None:
        super().__init__(job, memory, dtype)
        with job.preparing():
            self._mpi = require(
                "mpi4py.MPI", "--compare mpi", "an MPI library (`pip install mpich`)"
            )
            self._world = self._mpi.COMM_WORLD
            if self._world.size != job.size:
                raise UsageError(
                    f"MPI joined {self._world.size} of the {job.size} ranks: "
                    "start the benchmark with mpirun or srun to compare with mpi"
                )
        self.version = self._mpi.Get_library_version().split(",")[0].splitlines()[0]

    @staticmethod
    def refusal(collective: Collective, dtype: Dtype) -> str | None:
        lacks_it = collective.sums and dtype.itemsize == 2
        return f"standard MPI cannot sum {dtype.name}" if lacks_it else None

    def adopt(self, array: Any) -> Any:
        return array.view(np.uint16) if array.itemsize == 2 else array  # which it only moves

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
    """PyTorch's back end for the device, on the very memory that lpcoll's calls get."""

    def __init__(self, job: Job, memory: HostMemory, dtype: Dtype) -> None:
        super().__init__(job, memory, dtype)
        self._group = TorchGroup(job, memory, f"--compare {self.library}")
        self.version = self._group.version

    def adopt(self, array: Any) -> Any:
        return self._group.tensor(array)

    def _calls(self, source: Any, own: slice) -> dict[str, Call]:
        group = self._group.torch.distributed
        return {
            "allreduce": lambda x: group.all_reduce(x),
            "reduce": lambda x: group.reduce(x, ROOT),
            "broadcast": lambda x: group.broadcast(x, ROOT),
            "reduce_scatter": lambda x: group.reduce_scatter_tensor(x[own], source),
            "allgather": lambda x: group.all_gather_into_tensor(x, source[own]),
            "alltoall": lambda x: group.all_to_all_single(x, source),
        }

    def synchronize(self) -> None:
        self._group.synchronize()


class _Bf16Hook(_Torch):
    """What PyTorch's bf16_compress_hook does: cast, reduce, and cast back."""

    codec = "bf16"

    @staticmethod
    def refusal(collective: Collective, dtype: Dtype) -> str | None:
        return f"{dtype.name} has 16 bits without the cast" if dtype.itemsize == 2 else None

    def _calls(self, source: Floats, own: slice) -> dict[str, Call]:
        return {"allreduce": self._allreduce}

    def _allreduce(self, wide: Any) -> None:
        torch = self._group.torch
        narrow = wide.to(torch.bfloat16)
        torch.distributed.all_reduce(narrow)
        wide.copy_(narrow)


class Gloo(_Torch):
    library = "gloo"


class GlooBf16(_Bf16Hook):
    library = "gloo-bf16"


class Nccl(_Torch):
    library = "nccl"
    device = "cuda"


class NcclBf16(_Bf16Hook):
    library = "nccl-bf16"
    device = "cuda"


BASELINES: dict[str, type[Baseline]] = {
    baseline.library: baseline for baseline in (Mpi, Gloo, GlooBf16, Nccl, NcclBf16)
}
