"""The other libraries, each with its fastest ordinary call of the form that lpcoll's has."""

from functools import partial
from typing import Any

import numpy as np

from lpcoll.bench._cases import Call, Case, Outcome, one_way, ring
from lpcoll.bench._collectives import ROOT, Collective, Place
from lpcoll.bench._dtypes import Dtype
from lpcoll.bench._flags import UsageError, require
from lpcoll.bench._job import Job
from lpcoll.bench._memory import HostMemory
from lpcoll.bench._torch_group import TorchGroup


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

    def runs(self, collective: Collective) -> bool:
        return self.refusal(collective, self._dtype) is None

    def outcome(self, collective: Collective) -> Outcome:
        return Outcome(None, None, 16.0 if self.codec == "bf16" else None, None)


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
        """Naming the datatype saves mpi4py a look-up."""
        if array.itemsize == 2:  # which it only moves
            return [array.view(np.uint16), self._mpi.UINT16_T]
        return [array, self._mpi.FLOAT if array.itemsize == 4 else self._mpi.DOUBLE]

    def bind(self, collective: Collective, place: Place, x: Any, out: Any) -> Call:
        world, in_place = self._world, self._mpi.IN_PLACE
        is_root = place.rank == ROOT
        if collective.name == "send":
            return one_way(place, world.Send, world.Recv, x, out)
        calls: dict[str, tuple[Any, ...]] = {
            "allreduce": (world.Allreduce, in_place, x),
            "reduce": (world.Reduce, in_place, x) if is_root else (world.Reduce, x, None),
            "broadcast": (world.Bcast, x),
            "reduce_scatter": (world.Reduce_scatter_block, x, out),
            "allgather": (world.Allgather, x, out),
            "alltoall": (world.Alltoall, x, out),
            "gather": (world.Gather, x, out if is_root else None),
            "scatter": (world.Scatter, x if is_root else None, out),
            "sendrecv": (world.Sendrecv, x, place.next, 0, out, place.previous, 0),
        }
        function, *arguments = calls[collective.name]
        return partial(function, *arguments)

    def barrier(self) -> None:
        self._world.Barrier()

    def settle(self) -> None:
        # MPI may have buffered a send, and moves it only while this rank is inside MPI.
        self.barrier()


class _Torch(Baseline):
    """torch.distributed, on the very memory that lpcoll's calls get."""

    backend: str | None = None  # of a group of its own; without one, it uses the default group

    def __init__(self, job: Job, memory: HostMemory, dtype: Dtype) -> None:
        super().__init__(job, memory, dtype)
        self._group = TorchGroup(job, memory, f"--compare {self.library}")
        self._dist = self._group.torch.distributed
        self.version = self._group.version
        self._keywords = {"group": self._new_group(job)} if self.backend else {}

    def _new_group(self, job: Job) -> Any:
        return self._dist.new_group(backend=self.backend)

    def _function(self, *names: str) -> Any:
        """Return the first that this torch has: a former name warns, and then calls the new one."""
        name = next(name for name in names if hasattr(self._dist, name))
        return partial(getattr(self._dist, name), **self._keywords)

    def adopt(self, array: Any) -> Any:
        return self._group.tensor(array)

    def bind(self, collective: Collective, place: Place, x: Any, out: Any) -> Call:
        function = self._function

        def slices(whole: Any) -> list[Any] | None:
            return list(whole.tensor_split(place.size)) if place.rank == ROOT else None

        match collective.name:
            case "allreduce":
                return partial(function("all_reduce"), x)
            case "reduce" | "broadcast":
                return partial(function(collective.name), x, ROOT)
            case "reduce_scatter":
                return partial(function("reduce_scatter_single", "reduce_scatter_tensor"), out, x)
            case "allgather":
                return partial(function("all_gather_single", "all_gather_into_tensor"), out, x)
            case "alltoall":
                return partial(function("all_to_all_single"), out, x)
            case "gather":
                return partial(function("gather"), x, slices(out), ROOT)
            case "scatter":
                return partial(function("scatter"), out, slices(x), ROOT)
            case "send":
                return one_way(place, function("send"), function("recv"), x, out)
            case _:
                return self._ring(place, x, out)

    def _ring(self, place: Place, x: Any, out: Any) -> Call:
        return ring(place, self._function("send"), self._function("irecv"), x, out)

    def barrier(self) -> None:
        self._dist.barrier(**self._keywords)

    def synchronize(self) -> None:
        self._group.synchronize()


class _Bf16Hook(_Torch):
    """What PyTorch's bf16_compress_hook does: cast, reduce, and cast back."""

    codec = "bf16"

    @staticmethod
    def refusal(collective: Collective, dtype: Dtype) -> str | None:
        return f"{dtype.name} has 16 bits without the cast" if dtype.itemsize == 2 else None

    def bind(self, collective: Collective, place: Place, x: Any, out: Any) -> Call:
        return partial(self._allreduce, x)

    def _allreduce(self, wide: Any) -> None:
        torch = self._group.torch
        narrow = wide.to(torch.bfloat16)
        torch.distributed.all_reduce(narrow)
        wide.copy_(narrow)


class Gloo(_Torch):
    library = "gloo"
    backend = "gloo"  # so that its calls have the same arguments as those of `Backend`


class Backend(_Torch):
    """lpcoll as a backend of torch.distributed."""

    library = "lpcoll-torch"
    backend = "lpcoll"
    wide_sums = True

    def __init__(self, job: Job, memory: HostMemory, dtype: Dtype) -> None:
        super().__init__(job, memory, dtype)
        self.version = f"lpcoll's backend in PyTorch {self._group.torch.__version__}"

    def _new_group(self, job: Job) -> Any:
        import lpcoll.torch  # noqa: F401  # in case torch does not load backends by itself

        return self._dist.new_group(backend=self.backend, pg_options=job.options())


class GlooBf16(_Bf16Hook):
    library = "gloo-bf16"


class Nccl(_Torch):
    library = "nccl"
    device = "cuda"

    def _ring(self, place: Place, x: Any, out: Any) -> Call:
        """NCCL runs sends and receives one after another, unless they are in one batch."""
        dist = self._dist
        both = [dist.P2POp(dist.isend, x, place.next), dist.P2POp(dist.irecv, out, place.previous)]
        return lambda: [work.wait() for work in dist.batch_isend_irecv(both)]


class NcclBf16(_Bf16Hook):
    library = "nccl-bf16"
    device = "cuda"


BASELINES: dict[str, type[Baseline]] = {
    baseline.library: baseline for baseline in (Mpi, Gloo, GlooBf16, Nccl, NcclBf16, Backend)
}
