"""Run these as `mpirun -n 3 python -m pytest --with-mpi tests/mpi`."""

import sys
import time

import pytest
from harness import DEADLINE
from mpi4py import MPI
from oracle import assert_same_bits

import lpcoll


@pytest.fixture(scope="session", params=["tcp", "auto"])
def comm(request):
    with lpcoll.Communicator(MPI.COMM_WORLD, transport=request.param, timeout=DEADLINE) as comm:
        yield comm


@pytest.fixture
def allreduce(comm):
    """Reduce this rank's row of `inputs`, which every rank holds in full.

    The result must be the simulator's, bit for bit. So it is also the same on every rank, and over
    every transport.
    """

    def checked(inputs, **options):
        expected = lpcoll.simulate(inputs, call=comm.stats().calls, **options)
        result = comm.allreduce(inputs[comm.rank].copy(), **options)
        assert_same_bits(result, expected)
        return result

    return checked


def pytest_runtest_logreport(report):
    """End the job at the first failure, since the other ranks may be waiting for this one."""
    if report.failed and MPI.COMM_WORLD.size > 1:
        heading = f"{report.nodeid} failed on rank {MPI.COMM_WORLD.rank}"
        print(f"\n{heading}\n{report.longreprtext}", file=sys.stderr, flush=True)
        time.sleep(1)  # MPICH's launcher drops the output that it has not passed on by the abort
        MPI.COMM_WORLD.Abort(1)
