"""The default communicator finds all ranks of the job, or says why it cannot."""

import importlib.util
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from harness import DEADLINE, OPEN_MPI_ANYWHERE, mpirun, run, run_ranks

import lpcoll
from lpcoll._bootstrap import launcher

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = {**SBATCH, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


def test_without_a_launcher_there_is_one_rank_and_neither_mpi_nor_torch():
    program = (
        "import sys, lpcoll\n"
        "print(lpcoll.allreduce(5), [m for m in ('mpi4py', 'torch') if m in sys.modules])"
    )
    done = run(sys.executable, "-c", program)
    assert done.stdout == "5 []\n", done.stderr


def test_mpirun_needs_no_mention_of_mpi_and_outranks_an_allocation():
    # Without SLURM_JOB_ID, which would have mpirun look for a real allocation.
    allocation = ["env", "SLURM_NTASKS=16", "SLURM_STEP_NUM_TASKS=16", "SLURM_STEP_ID=0"]
    program = "import os, lpcoll; os.write(1, b'%d ' % lpcoll.allreduce(1))"
    done = mpirun(3, *allocation, sys.executable, "-c", program)
    assert (done.returncode, done.stdout.split()) == (0, ["3"] * 3), done.stderr


LATE_RANK = """
import pytest, lpcoll
from mpi4py import MPI

world, aside = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()
if world.rank == 2:
    aside.Barrier()
    timeout, message = 100, "the time that rank 0 waited"
else:
    timeout, message = 0.1, "not all 3 ranks created the communicator within"
with pytest.raises(lpcoll.TimeoutError, match=message):
    lpcoll.Communicator(world, timeout=timeout)
if world.rank != 2:
    aside.Barrier()
with lpcoll.Communicator(world) as comm:
    assert comm.allreduce(1) == 3
"""


def test_a_rank_that_comes_too_late_learns_so_and_all_can_try_again():
    done = mpirun(3, sys.executable, "-m", "mpi4py", "-c", LATE_RANK)
    assert done.returncode == 0, done.stderr


def size_of_job(store, rank, size):
    with lpcoll.Communicator() as comm:
        return comm.size, "mpi4py" in sys.modules


@pytest.mark.parametrize(
    "env",
    [
        SBATCH,
        {**SRUN, "SLURM_STEP_NUM_TASKS": "1"},
        {**SRUN, "TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "1"},
    ],
    ids=["batch script", "srun -n 1", "a lone torchrun in srun"],
)
def test_a_process_that_is_alone_in_an_allocation_is_one_rank(env):
    assert run_ranks(size_of_job, 1, env=env) == [(1, False)]


def errors_under(store, rank, size, launchers):
    from mpi4py import MPI  # first, since MPI itself might act on the made-up variables

    messages = []
    for variables in launchers:
        with mock.patch.dict(os.environ, variables), pytest.raises(lpcoll.Error) as caught:
            lpcoll.allreduce(1)
        messages.append(str(caught.value))
    MPI.Finalize()
    return messages


def test_a_launcher_that_started_more_ranks_than_joined_is_an_error():
    launchers = {
        "OMPI_COMM_WORLD_SIZE=4": {"OMPI_COMM_WORLD_SIZE": "4"},
        "PMI_SIZE=2": {"PMI_SIZE": "2"},
        "PMIX_RANK=3": {"PMIX_RANK": "3"},
        "SLURM_STEP_NUM_TASKS=4": SRUN,
    }
    [messages] = run_ranks(errors_under, 1, list(launchers.values()), env=OPEN_MPI_ANYWHERE)
    for evidence, message in zip(launchers, messages, strict=True):
        assert evidence in message
        assert "MPI4PY_LIBMPI" in message


def size_of_job_without(store, rank, size, package):
    sys.modules[package] = None
    return size_of_job(store, rank, size)


def test_an_mpi_job_that_cannot_be_joined_is_an_error():
    with pytest.raises(lpcoll.Error, match=r"SLURM_STEP_NUM_TASKS=4.*--mpi=pmix"):
        run_ranks(size_of_job_without, 1, "mpi4py", env=SRUN)


def test_a_torch_job_that_cannot_be_joined_is_an_error():
    with pytest.raises(lpcoll.Error, match=r"WORLD_SIZE=2.*from_store"):
        run_ranks(size_of_job_without, 1, "torch", env={"WORLD_SIZE": "2"})


@needs_torch
def test_torchrun_before_and_after_init_process_group(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys, lpcoll, torch, torch.distributed as dist\n"
        "mine = int(os.environ['RANK']) + 1\n"
        "before = lpcoll.allreduce(mine)\n"
        "dist.init_process_group('gloo')\n"
        "with lpcoll.Communicator() as comm:\n"
        "    after = comm.allreduce(torch.tensor(10 * mine)).item()\n"
        "assert comm.rank == dist.get_rank() and 'mpi4py' not in sys.modules\n"
        "os.write(1, b'%d %d ' % (before, after))\n"
        "dist.destroy_process_group()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = run(*torchrun, *loopback, tmp_path / "train.py", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (done.returncode, done.stdout) == (0, "3 30 " * 2), done.stderr


def rendezvous_in_torchs_ways(store, rank, size):
    import torch.distributed as dist

    if rank == 0:
        tcp = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        store.set("port", str(tcp.port))
    else:
        tcp = dist.TCPStore("127.0.0.1", int(store.get("port")))
    file = dist.FileStore(str(store.path / "file"), size)
    comms = [lpcoll.Communicator.from_store(each, rank, size) for each in (tcp, tcp, file)]

    dist.init_process_group("gloo", store=tcp, rank=rank, world_size=size)
    comms.append(lpcoll.Communicator())  # as under torch.multiprocessing.spawn
    os.environ.update(SRUN, SLURM_STEP_NUM_TASKS=str(size))
    comms.append(lpcoll.Communicator())
    os.environ.update(PMI_SIZE=str(size), PMI_RANK=str(rank))  # as with --mpi=pmi2
    comms.append(lpcoll.Communicator())
    return [comm.allreduce(rank + 1) for comm in comms], "mpi4py" in sys.modules


@needs_torch
def test_torchs_stores_and_its_default_group():
    results = run_ranks(rendezvous_in_torchs_ways, 2, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert results == [([3] * 6, False)] * 2


def choices_beside_torchs_group(store, rank, size, launchers):
    sys.modules["mpi4py"] = None
    choices = []
    for variables in launchers:
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(launcher, "_torch_world", return_value=(store, rank, size)),
        ):
            try:
                choices.append(lpcoll.Communicator().allreduce(1))
            except lpcoll.Error as error:
                choices.append("MPI" if "mpi4py cannot load" in str(error) else error)
    return choices


def test_srun_under_pmi2_is_told_from_an_mpirun_that_has_used_srun():
    step = {**SRUN, "SLURM_STEP_NUM_TASKS": "2"}
    launchers = [
        {**step, "PMI_SIZE": "2"},
        {**step, "PMI_SIZE": "2", "SLURM_STEP_NUM_TASKS": "1"},
        {**step, "PMI_SIZE": "2", "MPI_LOCALNRANKS": "1"},
        {**step, "OMPI_COMM_WORLD_SIZE": "2"},
    ]
    assert run_ranks(choices_beside_torchs_group, 2, launchers) == [[2, "MPI", "MPI", "MPI"]] * 2


class MinimalStore(dict):
    set = dict.__setitem__


def test_threads_rendezvous_twice_through_a_store_with_only_set_and_get():
    store = MinimalStore()

    def total(rank):
        with lpcoll.Communicator.from_store(store, rank, 3, timeout=DEADLINE) as comm:
            return comm.allreduce(rank + 1)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            assert list(pool.map(total, range(3))) == [6] * 3


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(lpcoll.TimeoutError, match="rank 1 of 2") as caught:
        lpcoll.Communicator.from_store(MinimalStore(), 0, 2, timeout=0.05)
    assert pickle.loads(pickle.dumps(caught.value)).rank == 1
