"""Jobs under a real Slurm, on the emulated nodes of tools/slurmlab."""

import json
import re
import sys

import pytest
from harness import OPEN_MPI_ANYWHERE, PATH, ROOT, run

WITH_MPICH = ROOT / "tools/with-mpich"
# Over UCX, MPICH pads its address with whatever is in memory, and that can overrun Slurm's lines.
MPICHS_SRUN = f"MPIR_CVAR_CH4_NETMOD=ofi {WITH_MPICH} srun --mpi=pmi2"

# `sbatch --wait` would look only after 2, 10 and 42 seconds.
SUBMIT = """
job=$(sbatch --parsable --output=output job.sh)
while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
scontrol show job "$job"
"""

WHO = """
import os, socket, sys, lpcoll
with lpcoll.Communicator() as comm:
    way = "MPI" if "mpi4py.MPI" in sys.modules else "no MPI"
    total = comm.allreduce(1)
    os.write(1, f"{socket.gethostname()}: rank {comm.rank} of {total}, {way}\\n".encode())
"""

TORCHS_GROUP = """
import os, torch.distributed as dist
rank = int(os.environ.get("PMI_RANK") or os.environ["SLURM_PROCID"])
dist.init_process_group("lpcoll", init_method="tcp://node1:29500", rank=rank, world_size=2)
"""


def sbatch(folder, script, nodes):
    """Run a batch script with `folder` as the home; return its final state and its output."""
    (folder / "job.sh").write_text(script)
    env = {**OPEN_MPI_ANYWHERE, "PATH": f"{folder}/bin:{PATH}", "HOME": str(folder)}
    done = run(
        ROOT / "tools/slurmlab", nodes, "sh", "-ec", SUBMIT, cwd=folder, env=env, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return re.search(r"JobState=(\w+)", done.stdout)[1], (folder / "output").read_text()


def launch(folder, launcher, program=WHO):
    (folder / "who.py").write_text(program)
    script = f"#!/bin/sh\n#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=1\n{launcher} python who.py"
    return sbatch(folder, script, nodes=2)


def check_ranks(done, size, way):
    state, output = done
    ranks = [f"node{rank + 1}: rank {rank} of {size}, {way}" for rank in range(size)]
    assert state == "COMPLETED", output
    assert sorted(re.findall(r"^node\d: rank .*", output, re.M)) == ranks, output


def test_the_script_of_the_guide(tmp_path):
    guide = (ROOT / "docs/guides/launching.md").read_text()
    (script,) = (text for text in re.findall(r"```sh\n(.*?)```", guide, re.S) if "#SBATCH" in text)
    # What a site provides: its modules, which are on the path here, and the reader's environment.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/module").symlink_to("/bin/true")
    (tmp_path / "lpcoll-env").symlink_to(sys.prefix)

    state, output = sbatch(tmp_path, script, nodes=4)

    assert state == "COMPLETED", output
    assert "Every result passed its check" in output
    (path,) = tmp_path.glob("bench-*.json")
    report = json.loads(path.read_text())
    assert (report["ranks"], report["hosts"]) == (4, 4)
    assert {row["library"] for row in report["rows"]} == {"lpcoll", "mpi"}


@pytest.mark.parametrize(
    "launcher",
    ["srun --mpi=pmix", MPICHS_SRUN, "mpirun", f"{WITH_MPICH} mpirun"],
    ids=["Open MPI's srun", "MPICH's srun", "Open MPI's mpirun", "MPICH's mpirun"],
)
def test_ranks_join_through_mpi(tmp_path, launcher):
    check_ranks(launch(tmp_path, launcher), 2, "MPI")


@pytest.mark.parametrize("plug_in", ["pmi2", "pmix", "none"])
def test_under_srun_torchs_group_needs_no_mpi(tmp_path, plug_in):
    check_ranks(launch(tmp_path, f"srun --mpi={plug_in}", TORCHS_GROUP + WHO), 2, "no MPI")


def test_under_mpirun_mpi_counts_though_it_starts_as_many_tasks(tmp_path):
    check_ranks(launch(tmp_path, f"{WITH_MPICH} mpirun", TORCHS_GROUP + WHO), 2, "MPI")


def test_the_batch_script_itself_is_one_rank(tmp_path):
    check_ranks(launch(tmp_path, ""), 1, "no MPI")


def test_an_mpi_that_srun_does_not_serve_is_an_error(tmp_path):
    state, output = launch(tmp_path, f"{WITH_MPICH} srun --mpi=none")
    assert state == "FAILED"
    assert "started more ranks (SLURM_STEP_NUM_TASKS=2) than the 1 that MPI joined" in output
