"""Fit a linear model by gradient descent on NumPy arrays, with 8-bit gradients.

mpirun -n 4 python examples/numpy_mpi4py.py
"""

import numpy as np
from mpi4py import MPI

import lpcoll

FEATURES, ROWS_PER_RANK = 8192, 64

with lpcoll.Communicator(MPI.COMM_WORLD) as comm:
    truth = np.random.default_rng(0).standard_normal(FEATURES, np.float32)
    rows = np.random.default_rng(1 + comm.rank).standard_normal(
        (ROWS_PER_RANK, FEATURES), np.float32
    )
    targets = rows @ truth
    weights = np.zeros(FEATURES, np.float32)
    feedback = lpcoll.ErrorFeedback()

    for step in range(21):
        errors = rows @ weights - targets
        gradient = rows.T @ errors / FEATURES
        comm.allreduce(gradient, op="avg", codec="int8", feedback=feedback)
        bits = comm.stats().bits_per_value
        weights -= gradient

        loss = comm.allreduce(float(np.mean(errors**2)), op="avg")  # exact: no codec was named
        if comm.rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.4g}, {bits:.2f} bits per value")
