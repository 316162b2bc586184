import fcntl
import os

import pytest
from harness import Lab
from launcher import require, run

# For the ranks: the idle threads of BLAS and OpenMP spin, and would take the cores from them.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

# tests/mpi needs a launcher: test_mpi_suite.py gives it one. The others have make targets.
collect_ignore = ["mpi", "cuda", "faults", "docs", "slurm", "preload", "ray_cluster"]


@pytest.fixture
def lab():
    with Lab() as hosts:
        yield hosts


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Where `make install` has put the library."""
    require("make")
    stage = tmp_path_factory.mktemp("stage")
    with open(__file__) as lock:  # pytest's other process may be building it too
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("make", "install", f"DESTDIR={stage}", "PREFIX=/opt/lpcoll")
    return stage / "opt/lpcoll"
