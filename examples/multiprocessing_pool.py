"""Average an array over processes that multiprocessing starts, with neither torch nor MPI.

python examples/multiprocessing_pool.py [HOST:PORT]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np

import lpcoll

RANKS, COUNT = 3, 1_000_000


def values_of(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal(COUNT, np.float32)


def average(address: str, rank: int) -> np.ndarray:
    x = values_of(rank)
    with lpcoll.Communicator.from_address(address, rank, RANKS, timeout=120) as comm:
        comm.allreduce(x, op="avg", codec="int8")
    return x


if __name__ == "__main__":
    address = sys.argv[1] if len(sys.argv) > 1 else "localhost:29400"
    # All ranks must run at once, so the pool needs a worker for each.
    with ProcessPoolExecutor(RANKS, get_context("spawn")) as pool:
        results = list(pool.map(partial(average, address), range(RANKS)))

    exact = np.mean([values_of(rank) for rank in range(RANKS)], axis=0)
    error = np.linalg.norm(results[0] - exact) / np.linalg.norm(exact)
    agreeing = sum(np.array_equal(result, results[0]) for result in results)
    print(f"{agreeing} ranks have the same bits, with a relative error of {error:.4f}")
