"""An mpi4py program whose sums travel in 8 bits: mpirun -n 2 python mpi4py_wrap.py"""

import numpy as np
from mpi4py import MPI

import lpcoll.mpi

comm = lpcoll.mpi.wrap(MPI.COMM_WORLD, codec="int8")

x = np.random.default_rng(comm.rank).standard_normal(1 << 20, np.float32)
exact = np.empty_like(x)
MPI.COMM_WORLD.Allreduce(x, exact)
comm.Allreduce(MPI.IN_PLACE, x, op=MPI.SUM)

if comm.rank == 0:
    error = np.linalg.norm(x - exact) / np.linalg.norm(exact)
    print(f"relative error {error:.4f}, bits per value {comm.stats().bits_per_value:.2f}")
