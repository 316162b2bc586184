"""The examples that need neither torch nor MPI."""

import re
import sys

import numpy as np
from at_address import free_address, in_thread, results
from harness import DEADLINE, ROOT
from launcher import require, run

import lpcoll


def test_multiprocessing(tmp_path):
    for absent in ("torch", "mpi4py"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError('it is not installed')")
    example = ROOT / "examples/multiprocessing_pool.py"
    line = run(sys.executable, example, free_address(), env={"PYTHONPATH": str(tmp_path)}).stdout
    error = re.fullmatch(r"3 ranks have the same bits, with a relative error of (\S+)\n", line)[1]
    assert 0.001 < float(error) < 0.01


def test_c_in_one_job_with_python(prefix, tmp_path):
    require("cc")
    program, address = tmp_path / "allreduce_address", free_address()
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{prefix / 'include'}"]
    library = [f"-L{prefix / 'lib'}", f"-Wl,-rpath,{prefix / 'lib'}", "-llpcoll"]
    run("cc", *flags, ROOT / "examples/allreduce_address.c", *library, "-o", program)

    ranks = [in_thread(run, program, address, rank, 3) for rank in (0, 1)]
    with lpcoll.Communicator.from_address(address, 2, 3, timeout=DEADLINE) as comm:
        total = comm.allreduce(np.full(2**20, 3, np.float32), codec="int8")
    assert np.allclose(total, 6, rtol=0.01)
    lines = [done.stdout for done in results(*ranks)]
    assert lines == ["rank 0 of 3 has 6.0\n", "rank 1 of 3 has 6.0\n"]
