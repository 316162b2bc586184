"""The time and memory of starting a job on one host, and lpcoll's share of them.

Each job is started twice: by mpirun, and as plain processes that find each other at an address.
"""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import scenario

PROGRAM = [sys.executable, str(Path(__file__).with_name("setup_rank.py"))]

LPCOLL_PHASES = {
    "import": "`import lpcoll`",
    "create": "`Communicator()`",
    "connect": "First `reduce_scatter` and `allgather`",
    "close": "`close()`",
}
PHASES = {
    "python": "Starting Python",
    "numpy": "`import numpy`",
    "mpi": "`import mpi4py`, `MPI_Init`",
    **LPCOLL_PHASES,
}

Environment = dict[str, str]
Launcher = Callable[[int, str, Environment], list[subprocess.Popen[bytes]]]


class Job(NamedTuple):
    """One run. The processor time is that of all its processes, the launcher's too."""

    seconds: float
    cpu: float
    ranks: list[dict[str, dict[str, float]]]  # each one's phases

    def total(self, key: str, *phases: str) -> float:
        """Return the sum over the ranks."""
        return sum(rank[phase][key] for rank in self.ranks for phase in phases)

    def wait(self, phase: str) -> float:
        """Return the seconds from the last rank's entering a phase to the last one's leaving it."""
        began, ended = (max(rank[phase][key] for rank in self.ranks) for key in ("began", "ended"))
        return ended - began


def by_mpirun(size: int, results: str, environment: Environment) -> list[subprocess.Popen[bytes]]:
    """Start a job under the system's mpirun."""
    command = [*scenario.mpirun(size), *PROGRAM, results, "mpi"]
    # A busy mpirun answers MPI_Finalize too late, and then takes the rank's exit for a crash.
    environment = environment | {"OMPI_MCA_orte_allowed_exit_without_sync": "1"}
    return [subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr)]


def by_address(size: int, results: str, environment: Environment) -> list[subprocess.Popen[bytes]]:
    """Start a job with no launcher."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    job = environment | {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": str(port)}
    return [
        subprocess.Popen([*PROGRAM, results], env=job | {"RANK": str(rank)}) for rank in range(size)
    ]


def cpu_of_children() -> float:
    """Return the processor time of all processes that have been waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(launcher: Launcher, size: int, environment: Environment) -> Job:
    """Run one job."""
    with tempfile.NamedTemporaryFile("r") as results:
        began, cpu = time.monotonic(), cpu_of_children()
        processes = launcher(size, results.name, environment)
        try:
            if any(process.wait() for process in processes):
                sys.exit(f"the job of {size} ranks failed")
        finally:
            for process in processes:
                process.terminate()
        seconds, cpu = time.monotonic() - began, cpu_of_children() - cpu
        return Job(seconds, cpu, [json.loads(line) for line in results])


def column(job: Job) -> dict[str, str]:
    """Return a job's figures, by the titles of their rows."""
    size, ours = len(job.ranks), job.total("cpu", *LPCOLL_PHASES)
    cpu = {title: job.total("cpu", phase) for phase, title in PHASES.items()}
    cpu["The launcher, and exit"] = job.cpu - sum(cpu.values())
    memory = {
        "Python, NumPy and MPI": job.total("bytes", "python", "numpy", "mpi"),
        "lpcoll": job.total("bytes", "import", "create", "connect"),
    }
    return {
        "The whole job (s)": f"{job.seconds:.1f}",
        "`Communicator()`, once all have called it (s)": f"{job.wait('create'):.2f}",
        "**Processor time, per rank (ms)**": f"**{1e3 * job.cpu / size:.0f}**",
        **{title: f"{1e3 * seconds / size:.1f}" for title, seconds in cpu.items()},
        "lpcoll's share": f"{ours / job.cpu:.0%}",
        "**Memory, per rank (MiB)**": f"**{sum(memory.values()) / size / 2**20:.1f}**",
        **{title: f"{count / size / 2**20:.1f}" for title, count in memory.items()},
    }


def measure(launchers: Sequence[str], sizes: Sequence[int]) -> dict[str, dict[str, str]]:
    """Return the columns, by their titles."""
    columns = {}
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | scenario.OPEN_MPI_ANYWHERE | {"OMP_NUM_THREADS": "1"}
        # An installed package comes compiled. So does a checkout, after one small job.
        environment |= {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for name in launchers:
            launcher = by_mpirun if name == "mpirun" else by_address
            run(launcher, 2, environment)
            for size in sizes:
                columns[f"{size}, {name}"] = figures = column(run(launcher, size, environment))
                print(size, name, figures, file=sys.stderr)
    return columns


def main() -> None:
    """Run the jobs and print their table."""
    launchers = ["address", "mpirun"]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--launchers", nargs="+", choices=launchers, default=launchers)
    flags = parser.parse_args()
    columns = measure(flags.launchers, flags.ranks)
    titles = next(iter(columns.values()))
    rows = [[title, *(figures[title] for figures in columns.values())] for title in titles]
    print(scenario.markdown(["Ranks, launcher", *columns], rows))
    print(f"\n{scenario.measured_on([])}")


if __name__ == "__main__":
    main()
