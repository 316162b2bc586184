import sys

from adapter_jobs import EXAMPLES, check_on_ranks, figure, under_mpirun
from harness import mpirun

# Rank 0 exits with a sum pending on each communicator. Rank 1 joins only the first.
EXIT_EARLY = """
import time, numpy as np, lpcoll.mpi, lpcoll._drain
from mpi4py import MPI
lpcoll._drain._STALL_SECONDS = 1
late, never = (lpcoll.mpi.wrap(MPI.COMM_WORLD) for _ in range(2))
if late.rank == 0:
    requests = [comm.Iallreduce(MPI.IN_PLACE, np.ones(5000)) for comm in (late, never)]
else:
    time.sleep(0.1)
    late.Allreduce(MPI.IN_PLACE, x := np.ones(5000))
    print(x[0], never._lpcoll._handle.wait_for_failure().rank)
"""


def test_on_three_ranks():
    check_on_ranks(under_mpirun, 3, "test_wrapped_comm.py")


def test_exit_finishes_a_late_sum_and_abandons_a_stuck_one():
    done = mpirun(2, sys.executable, "-c", EXIT_EARLY)
    assert (done.returncode, done.stdout) == (0, "2.0 1\n"), done.stderr
    assert done.stderr.count("in its exit, abandoned pending calls (1 allreduce)") == 1


def test_example():
    output = under_mpirun(2, EXAMPLES / "mpi4py_wrap.py")
    assert 0 < figure("relative error", output) < 0.02
    assert figure("bits per value", output) == 8.25
