"""Unedited C programs under liblpcoll-mpi.so: what a large sum gains, and what other calls lose.

Needs root and Open MPI.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import scenario

PREFIXES = {"Open MPI": [], "MPICH": [str(scenario.ROOT / "tools/with-mpich")]}


@dataclass
class Mpi:
    """One MPI, and a folder for what is built with it."""

    name: str
    folder: Path

    def run(self, *command: str | Path) -> str:
        """Return the output of a command that sees this MPI."""
        return subprocess.run(
            [*PREFIXES[self.name], *command],
            cwd=scenario.ROOT,
            env=os.environ | scenario.OPEN_MPI_ANYWHERE,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout

    def compile(self, source: str) -> Path:
        """Build a program."""
        program = self.folder / Path(source).stem
        self.run("mpicc", "-O2", source, "-ldl", "-o", program)
        return program

    def preload(self) -> list[str]:
        """Return the words to put before a launcher."""
        return ["env", f"LD_PRELOAD={self.folder}/liblpcoll-mpi.so", "LPCOLL_CODEC=int8"]

    def version(self) -> str:
        """Return its name and version."""
        numbers = re.findall(r"\d+\.\d+\.\d+", self.run("mpirun", "--version"))
        return f"{self.name} {numbers[0]}"


def gain(mpis: list[Mpi]) -> str:
    """Return the table of a 32 MiB sum between two hosts at 1 Gbit/s."""
    lines = []
    for mpi in mpis:
        job = [*scenario.netlab(2, "1gbit"), str(mpi.compile("examples/plain_mpi.c"))]
        alone, preloaded = float(mpi.run(*job)), float(mpi.run(*mpi.preload(), *job))
        times = (f"{seconds * 1e3:.1f}" for seconds in (alone, preloaded))
        lines.append([mpi.name, *times, f"{alone / preloaded:.2f}"])
    return scenario.markdown(["MPI", "Alone (ms)", "Preloaded, `int8` (ms)", "Speed-up"], lines)


def loss(mpis: list[Mpi]) -> str:
    """Return the table of calls that are passed on, through shared memory."""
    cells: dict[str, list[str]] = {}
    for mpi in mpis:
        launcher = scenario.mpirun(2, "--bind-to", "core")
        program = mpi.compile("bench/preload_passed_on.c")
        for line in mpi.run(*mpi.preload(), *launcher, program).splitlines():
            call, seconds, ratio = line.split("\t")
            cells.setdefault(call, [])
            cells[call] += [f"{float(seconds) * 1e6:.3f}", f"{float(ratio) - 1:+.1%}"]
    titles = [title for mpi in mpis for title in (f"{mpi.name} (µs)", "Preloaded")]
    return scenario.markdown(["Call", *titles], ([call, *row] for call, row in cells.items()))


def main() -> None:
    """Build everything for each MPI, and print the tables."""
    tables = {"gain": gain, "loss": loss}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="print this table alone")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        mpis = [Mpi(name, Path(folder) / str(index)) for index, name in enumerate(PREFIXES)]
        for mpi in mpis:
            print(mpi.run("make", "-s", "mpi-library", f"MPI_BUILD={mpi.folder}"), file=sys.stderr)
        results = [table(mpis) for name, table in tables.items() if only in (None, name)]
        print(*results, scenario.measured_on(mpi.version() for mpi in mpis), sep="\n\n")


if __name__ == "__main__":
    main()
