import pytest
from harness import Lab

# tests/mpi needs a launcher: test_mpi_suite.py gives it one.
collect_ignore = ["mpi"]


@pytest.fixture
def lab():
    with Lab() as hosts:
        yield hosts
