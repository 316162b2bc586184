"""Average an array over Ray actors, on whichever nodes Ray puts them.

python examples/ray_actors.py
"""

import numpy as np
import ray

import lpcoll

RANKS, COUNT, PORT = 3, 1_000_000, 29400


def values_of(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal(COUNT, np.float32)


class Worker:
    def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    def connect(self, address: str, rank: int) -> None:
        self.comm = lpcoll.Communicator.from_address(address, rank, RANKS, timeout=120)

    def average(self) -> np.ndarray:
        x = values_of(self.comm.rank)
        self.comm.allreduce(x, op="avg", codec="int8")
        return x


ray.init()
workers = [ray.remote(Worker).remote() for _ in range(RANKS)]
address = f"{ray.get(workers[0].host.remote())}:{PORT}"
# Start a collective call on every actor before waiting for any of them.
ray.get([worker.connect.remote(address, rank) for rank, worker in enumerate(workers)])
results = ray.get([worker.average.remote() for worker in workers])

exact = np.mean([values_of(rank) for rank in range(RANKS)], axis=0)
error = np.linalg.norm(results[0] - exact) / np.linalg.norm(exact)
agreeing = sum(np.array_equal(result, results[0]) for result in results)
print(f"{agreeing} ranks have the same bits, with a relative error of {error:.4f}")
