"""`lpcoll.mpi.wrap` on GPU arrays. The test runs this file under mpirun."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu_tools import assert_same_bits, values_for
from harness import IMPORTABLE, mpirun

import lpcoll

COUNT = 20_000


@pytest.mark.mpirun
def test_sums_of_gpu_arrays_have_the_cpus_bits(gpu):
    command = sys.executable, "-m", "mpi4py", __file__, pickle.dumps(gpu).hex()
    paths = [IMPORTABLE["PYTHONPATH"], str(Path(__file__).parent)]
    done = mpirun(2, *command, env={"PYTHONPATH": ":".join(paths)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("checked") == 2


def run_rank(gpu):
    from mpi4py import MPI

    from lpcoll.mpi import _operands, wrap

    def total(part=slice(None)):
        return lpcoll.simulate([values_for(rank, COUNT)[part] for rank in range(2)], "int8")

    comm = wrap(MPI.COMM_WORLD, "int8")
    mine = values_for(comm.rank, COUNT)
    with gpu.side_stream():
        x, out = gpu.array(mine), gpu.array(np.zeros_like(mine))
        comm.Iallreduce(x, [out, MPI.FLOAT]).Wait()
        assert_same_bits(gpu.numpy(out), total())
        assert_same_bits(gpu.numpy(x), mine)

    # Elements pair in the order of their memory, and a rank on the host may be among the others.
    for message in (lambda x: x.reshape(100, -1).T, lambda x: (x, COUNT, "f")):
        x = gpu.array(mine) if comm.rank else mine.copy()
        comm.Allreduce(MPI.IN_PLACE, message(x))
        assert_same_bits(gpu.numpy(x) if comm.rank else x, total())

    x, expected = gpu.array(mine.view(np.uint8)), mine.copy()
    expected[100:5100] = total(slice(100, 5100))
    comm.Allreduce(MPI.IN_PLACE, [x, (5000, 100), MPI.FLOAT])
    assert_same_bits(gpu.numpy(x).view(np.float32), expected)

    # These are MPI's, which may not be built for CUDA.
    x = gpu.array(mine)
    for source, target in ((None, x[:100]), (None, x[::2]), (None, [x, COUNT + 1]), (mine, x)):
        assert _operands(source, target, MPI.SUM) is None
    comm.free()
    print("checked")


if __name__ == "__main__":
    run_rank(pickle.loads(bytes.fromhex(sys.argv[1])))
