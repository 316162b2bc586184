"""A job in which rank 1 is slow to load its data.

Run it with: mpirun -n 2 env LPCOLL_TRACE=trace python examples/late_rank.py
"""

import time

import numpy as np

import lpcoll

with lpcoll.Communicator() as comm:
    gradients = np.ones(1_000_000, np.float32)
    for _ in range(20):
        time.sleep(0.1 if comm.rank == 1 else 0.01)
        comm.allreduce(gradients, op="avg")
    stats = comm.stats()
    print(f"rank {comm.rank} waited for {stats.wait_seconds / stats.seconds:.0%} of its last call")
