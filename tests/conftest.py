import os

import pytest
from harness import Lab

# For the ranks: the idle threads of BLAS and OpenMP spin, and would take the cores from them.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

# tests/mpi needs a launcher: test_mpi_suite.py gives it one. The others have make targets.
collect_ignore = ["mpi", "cuda", "faults", "docs"]


@pytest.fixture
def lab():
    with Lab() as hosts:
        yield hosts
