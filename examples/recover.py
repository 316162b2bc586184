"""A rank dies, the others go on without it, and then a new one joins: python recover.py

It starts its own processes, since mpirun and torchrun end a job in which one dies.
"""

import multiprocessing
import os
import signal
import time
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


def finish(comm: lpcoll.Communicator, weights: np.ndarray) -> None:
    """Give the newcomer the weights, and train to the end."""
    with comm:
        comm.broadcast(weights, root=0)
        train(comm, weights, range(JOIN_STEP, STEPS))
    assert np.allclose(weights, TARGET * (1 - 0.9**STEPS), atol=1e-5)
    print(f"rank {comm.rank} of {comm.size} finished with the right weights", flush=True)


def founder(store: Store, rank: int) -> None:
    weights = np.zeros_like(TARGET)
    comm = lpcoll.Communicator.from_store(store, rank, RANKS)
    store.set(f"address {rank}", comm.address)
    comm = train(comm, weights, range(JOIN_STEP), dies=rank == 2)
    while comm.size < RANKS:  # a long job would go on training, and call grow() between steps
        time.sleep(0.01)
        comm = comm.grow()
    finish(comm, weights)


def newcomer(addresses: list[str]) -> None:
    finish(lpcoll.Communicator.join(addresses), np.empty_like(TARGET))


def main() -> None:
    with multiprocessing.Manager() as manager:
        store = Store(manager.dict())
        ranks = [multiprocessing.Process(target=founder, args=(store, r)) for r in range(RANKS)]
        for process in ranks:
            process.start()
        ranks[2].join()
        addresses = [store.get(f"address {rank}") for rank in range(RANKS)]  # one is dead by now
        ranks[2] = multiprocessing.Process(target=newcomer, args=(addresses,))
        ranks[2].start()
        for process in ranks:
            process.join()
    raise SystemExit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
