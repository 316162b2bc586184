"""A rank dies, the others go on without it, and then a new one joins: python recover.py

It starts its own processes, since mpirun and torchrun end a job in which one dies.
"""

import multiprocessing
import os
import signal
from typing import Any

import numpy as np

import lpcoll

RANKS = 4
STEPS, DEATH_STEP, JOIN_STEP = 30, 10, 20
TARGET = np.linspace(-1, 1, 10_000, dtype=np.float32)


class Store:
    """Anything with `set` and `get` will do, such as torch.distributed.TCPStore."""

    def __init__(self, shared_dict: Any) -> None:
        self.set, self.get = shared_dict.__setitem__, shared_dict.get


def train(comm: lpcoll.Communicator, weights: np.ndarray, steps: range, dies: bool = False) -> Any:
    """Take the steps, whoever dies meanwhile. Return the communicator that is left."""
    step = first_step = steps.start  # each step is one call, so calls count steps
    before_last_step = weights.copy()
    while step < steps.stop:
        if dies and step == DEATH_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            gradient = comm.allreduce(weights - TARGET, op="avg")
        except lpcoll.PeerError as error:
            print(f"rank {comm.rank}, step {step}: {error}", flush=True)
            comm = comm.shrink()
            first_step += comm.completed
            if step > first_step:  # this rank finished an all-reduce that another did not
                weights[:], step = before_last_step, first_step
            print(f"rank {comm.rank} of {comm.size} lost ranks {comm.lost_ranks}", flush=True)
            continue
        before_last_step[:] = weights
        weights -= 0.1 * gradient
        step += 1
    return comm


def finish(store: Store, rank: int, weights: np.ndarray) -> None:
    """Form the second generation, of the survivors and the newcomer, and train to the end."""
    with lpcoll.Communicator.from_store(store, rank, RANKS, generation=1) as comm:
        comm.broadcast(weights, root=0)
        train(comm, weights, range(JOIN_STEP, STEPS))
    assert np.allclose(weights, TARGET * (1 - 0.9**STEPS), atol=1e-5)
    print(f"rank {rank} of {RANKS} finished with the right weights", flush=True)


def founder(store: Store, rank: int) -> None:
    weights = np.zeros_like(TARGET)
    comm = lpcoll.Communicator.from_store(store, rank, RANKS)
    with train(comm, weights, range(JOIN_STEP), dies=rank == 2) as survivors:
        finish(store, survivors.rank, weights)


def main() -> None:
    with multiprocessing.Manager() as manager:
        store = Store(manager.dict())
        ranks = [multiprocessing.Process(target=founder, args=(store, r)) for r in range(RANKS)]
        for process in ranks:
            process.start()
        ranks[2].join()
        ranks[2] = multiprocessing.Process(
            target=finish, args=(store, RANKS - 1, np.empty_like(TARGET))
        )
        ranks[2].start()
        for process in ranks:
            process.join()
    raise SystemExit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
