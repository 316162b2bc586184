"""Each MPI, with the library as `make install-mpi` builds it. One that is missing fails."""

import functools
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import OPEN_MPI_ANYWHERE, ROOT
from launcher import run

PROGRAMS = Path(__file__).parent / "programs"
WITH_MPICH = ROOT / "tools/with-mpich"
PREFIXES = {"Open MPI": (), "MPICH 5": (WITH_MPICH,), "Debian MPICH": (WITH_MPICH, "--debian")}


@dataclass(frozen=True)
class Mpi:
    name: str
    folder: Path

    def run(self, *command, env=None, **options):
        return run(*PREFIXES[self.name], *command, env=OPEN_MPI_ANYWHERE | (env or {}), **options)

    @functools.cached_property
    def library(self):
        places = f"MPI_BUILD={self.folder}/build", f"DESTDIR={self.folder}", "PREFIX=/opt"
        self.run("make", "install-mpi", "MPICC=mpicc", *places, timeout=900)
        return self.folder / "opt/lib/liblpcoll-mpi.so"

    def compile(self, source, *flags, name="program"):
        compiler = "mpifort" if source.endswith(".F90") else "mpicc"
        self.run(compiler, PROGRAMS / source, *flags, "-lm", "-o", self.folder / name)
        return self.folder / name

    @functools.cached_property
    def c_program(self):
        return self.compile("sums.c", name="sums")

    def preloaded(self, ranks, *command, codec="int8", env=None, **options):
        """As the guide has it: the variables come before mpirun, which so gets them too."""
        env = {"LD_PRELOAD": str(self.library), "LPCOLL_CODEC": codec} | (env or {})
        variables = [f"{name}={value}" for name, value in env.items() if value is not None]
        return self.run("env", *variables, "mpirun", "-n", ranks, *command, **options)


@pytest.fixture(scope="session")
def mpis(tmp_path_factory):
    return {name: Mpi(name, tmp_path_factory.mktemp("mpi")) for name in PREFIXES}


@pytest.fixture
def mpi(request, mpis):
    return mpis[request.param]
