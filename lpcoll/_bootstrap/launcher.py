"""Finds the ranks of the job from what its launcher put into the environment."""

import datetime
import functools
import os
import sys
from typing import Any, NamedTuple

from lpcoll._bootstrap import variables
from lpcoll._bootstrap.rendezvous import ALONE, Rendezvous, over_mpi, over_store
from lpcoll._errors import Error

# mpirun's come first: within a Slurm job, Slurm's count mpirun's daemons and not its ranks.
_SIZE_VARIABLES = (
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID")

_MPI_FIX = (
    "Launch with the mpirun of the MPI that mpi4py loads, or make mpi4py load the launcher's: set "
    "MPI4PY_LIBMPI to its libmpi.so, remove PyPI's mpich if it is in the way, or rebuild with "
    "`pip install --force-reinstall --no-binary mpi4py mpi4py`. With srun, pass --mpi=pmix or "
    "--mpi=pmi2."
)


class _Evidence(NamedTuple):
    """A variable by which an MPI launcher shows that the job has at least so many ranks."""

    variable: str
    ranks: int

    def __str__(self) -> str:
        return f"{self.variable}={os.environ[self.variable]}"


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else None


def _mpi_evidence() -> _Evidence | None:
    for variable in _SIZE_VARIABLES:
        if size := _number(variable):
            return _Evidence(variable, size)
    for variable in _RANK_VARIABLES:
        if (rank := _number(variable)) is not None:
            return _Evidence(variable, rank + 1)
    # A batch script's own process sees the allocation's task count, though it is alone.
    in_batch_script = "SLURM_JOB_ID" in os.environ and not (
        "SLURM_STEP_ID" in os.environ or _number("SLURM_PROCID")
    )
    if (size := _number("SLURM_NTASKS")) and not in_batch_script:
        return _Evidence("SLURM_NTASKS", size)
    return None


def _is_from_srun(evidence: _Evidence) -> bool:
    """Under pmi2 and on Cray, srun sets PMI_SIZE too, to its own count of tasks."""
    if evidence.variable != "PMI_SIZE":
        return evidence.variable.startswith("SLURM")
    # MPICH's mpirun sets both as well, since it starts its daemons with srun.
    is_from_mpirun = "MPI_LOCALNRANKS" in os.environ
    return evidence.ranks == _number("SLURM_STEP_NUM_TASKS") and not is_from_mpirun


def _is_srun_without_mpi(evidence: _Evidence) -> bool:
    """Whether srun has no MPI plug-in, and the job has named its ranks in torch's way instead."""
    has_plug_in = any(variable in os.environ for variable in ("PMI_SIZE", *_RANK_VARIABLES))
    rank = _number("RANK")
    is_named = rank is not None and rank == _number("SLURM_PROCID") and variables.has_address()
    return _is_from_srun(evidence) and is_named and not has_plug_in


def for_mpi(mpi_comm: Any) -> Rendezvous:
    """Return a rendezvous over `mpi_comm`, unless it is a world that lacks launched ranks."""
    rendezvous = over_mpi(mpi_comm)
    from mpi4py import MPI

    evidence = _mpi_evidence()
    if mpi_comm == MPI.COMM_WORLD and evidence and evidence.ranks > rendezvous.size:
        library = MPI.Get_library_version().splitlines()[0].split(",")[0].strip("\0")
        raise Error(
            f"the launcher started more ranks ({evidence}) than the {rendezvous.size} that MPI "
            f"joined: mpi4py uses {' '.join(library.split())}, which does not match it. {_MPI_FIX}"
        )
    return rendezvous


def _for_mpi_world(evidence: _Evidence | None) -> Rendezvous:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise Error(
            f"this process is one rank of a job ({evidence}), but mpi4py cannot load an MPI "
            f"library: {error}. {_MPI_FIX}"
        ) from error
    return for_mpi(MPI.COMM_WORLD)


def _torch_world() -> tuple[Any, int, int] | None:
    """Return the store, rank and size of torch's default group, if there is one."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    store = distributed.distributed_c10d._get_default_store()  # get_group_store() needs torch 2.9
    return store, distributed.get_rank(), distributed.get_world_size()


def _torch_may_hold_the_port() -> bool:
    """Whether torch has had a store at MASTER_PORT, which outlives its group if a model holds it.

    The answer must be the same on all ranks, so it does not matter that one has imported torch.
    """
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available()):
        return False
    had_group = getattr(distributed.distributed_c10d, "_default_pg_init_method", None) is not None
    rpc = sys.modules.get("torch.distributed.rpc")
    has_rpc = rpc is not None and rpc.is_available() and rpc._is_current_rpc_agent_set()
    return had_group or has_rpc


@functools.cache  # rank 0 may be the store's server, which the others still need
def _join_torch_store(timeout: float) -> tuple[Any, int, int]:
    try:
        from torch.distributed import rendezvous

        limit = datetime.timedelta(seconds=min(timeout, 1e7))
        world: tuple[Any, int, int] = next(rendezvous("env://", timeout=limit))
    except (ImportError, ValueError, RuntimeError) as error:
        raise Error(
            f"WORLD_SIZE={os.environ['WORLD_SIZE']} says that this process is one rank of a torch "
            f"job, but it cannot join the job's store: {error}. Use Communicator.from_address, "
            "with a port that torch does not use, or Communicator.from_store."
        ) from error
    return world


def _for_variables(timeout: float, under_torchrun: bool) -> Rendezvous:
    if torch_world := _torch_world():
        return over_store(*torch_world, prefix="lpcoll/job")
    if not under_torchrun:  # whose own variables need no check
        rendezvous = variables.rendezvous()
        if not _torch_may_hold_the_port():
            return rendezvous
    return over_store(*_join_torch_store(timeout), prefix="lpcoll/job")


def for_job(timeout: float) -> Rendezvous:
    """Return a rendezvous of all ranks of the job: by its launcher or its variables, or alone."""
    evidence = _mpi_evidence()
    mpi_ranks = evidence.ranks if evidence else 1
    world_size = variables.world_size()
    torch_world = _torch_world()
    # Where the two are nested, torchrun is the inner launcher, and so the one that counts.
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun and world_size == 1:
        return ALONE
    if under_torchrun or world_size > mpi_ranks:
        return _for_variables(timeout, under_torchrun)
    # torch's group may be larger, as from spawn. Under srun, it may be there when MPI is not.
    under_srun = evidence is not None and _is_from_srun(evidence)
    if torch_world and (torch_world[2] > mpi_ranks or (torch_world[2] == mpi_ranks and under_srun)):
        return over_store(*torch_world, prefix="lpcoll/job")
    if evidence and world_size == mpi_ranks > 1 and _is_srun_without_mpi(evidence):
        return _for_variables(timeout, under_torchrun=False)
    size_is_unknown = evidence is not None and evidence.variable in _RANK_VARIABLES
    if mpi_ranks > 1 or size_is_unknown or "mpi4py.MPI" in sys.modules:
        return _for_mpi_world(evidence)
    variables.check_alone()
    return ALONE
