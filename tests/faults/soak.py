"""Mixed collectives, open-and-close cycles and kills, each result checked. See `make soak`."""

import argparse
import ctypes
import os
import random
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
from harness import run_ranks
from oracle import ALGORITHMS

import lpcoll

RANKS = 3
TRANSPORTS = ["tcp", "shm"]
OTHERS = ["reduce", "broadcast", "reduce_scatter", "allgather", "alltoall", "gather", "scatter"]
LARGEST = 200_000
NO_DEADLINE = 10**6  # lpcoll's own timeout ends a run that hangs
TIMEOUT = 120

# The most that one rounding may be off, as a share of the largest value.
CODECS = {
    "exact": 0,
    "bf16": 2**-8,
    "fp16": 2**-10,
    "int8": 2**-7,
    "int6:rounding=stochastic": 2**-4,
    "e4m3": 2**-4,
    "e5m10:scale=aps": 2**-10,
    "adaptive:bits=8": 2**-4,
}

# For buffers that are first touched late. A full run exceeds it if 21 bytes leak per call.
SLACK_BYTES = 2**20


class Workload:
    """Random calls, the same on every rank, on whole numbers whose sums are exact."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pool = np.random.default_rng(seed).integers(-100, 101, 8 * LARGEST).astype(np.float32)

    def call(self, comm):
        choose, rank, size = self.random.choice, comm.rank, comm.size
        count = int(LARGEST ** (self.random.random() ** 2)) - 1  # mostly small, and some zero
        codec, root = choose(list(CODECS)), self.random.randrange(size)
        name = choose(["allreduce"] * len(OTHERS) + OTHERS)
        length = count * (size if name in ("reduce_scatter", "alltoall", "scatter") else 1)
        starts = [self.random.randrange(len(self.pool) - length) for _ in range(size)]
        inputs = [self.pool[start : start + length] for start in starts]
        x, own = inputs[rank].copy(), slice(rank * count, (rank + 1) * count)
        one, every = np.empty(count, np.float32), np.empty(count * size, np.float32)

        options = {"codec": codec}
        if name == "allreduce":
            args, result, expected = [x], x, sum(inputs)
            options["algorithm"] = choose(["auto", *ALGORITHMS])
        elif name == "reduce":
            args, result, expected = [x, root], x, sum(inputs) if rank == root else inputs[rank]
        elif name == "broadcast":
            args, result, expected = [x, root], x, inputs[root]
        elif name == "reduce_scatter":
            args, result, expected = [x, one], one, sum(inputs)[own]
        elif name == "allgather":
            args, result, expected = [x, every], every, np.concatenate(inputs)
        elif name == "alltoall":
            args, result, expected = [x, every], every, np.concatenate([i[own] for i in inputs])
        elif name == "scatter":
            args, result, expected, options = [x, one, root], one, inputs[root][own], {}
        else:
            args, options = [x, every, root], {}
            result, expected = (
                (every, np.concatenate(inputs)) if rank == root else (x, inputs[rank])
            )

        if choose([True, False, False]):
            getattr(comm, f"i{name}")(*args, **options).wait()
        else:
            getattr(comm, name)(*args, **options)
        error = np.abs(result - expected).max(initial=0)
        allowed = 100 * size * size * CODECS[options.get("codec", "exact")]
        assert error <= allowed, f"{name} of {count}, {options}, is off by {error}"


def usage():
    time.sleep(0.1)  # a thread that has been joined stays listed for a moment
    ctypes.CDLL(None).malloc_trim(0)
    private = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "bytes": 1024 * int(private[1]),
        "shared segments": Path("/proc/self/maps").read_text().count("memfd:lpcoll"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def growth(step, times):
    """Repeat `step`, and return what grew in the second half, once pools and caches are warm."""
    for number in range(times):
        step(number)
        if number == times // 2:
            before = usage()
    return {name: amount - before[name] for name, amount in usage().items()}


def join(store, rank, size, transport):
    return lpcoll.Communicator.from_store(store, rank, size, transport=transport, timeout=TIMEOUT)


def make_calls(store, rank, size, seed, calls):
    comms = [join(store, rank, size, transport) for transport in TRANSPORTS]
    workload = Workload(seed)
    return growth(lambda number: workload.call(comms[number % 2]), calls)


def open_and_close(store, rank, size, seed, cycles):
    def cycle(number):
        with join(store, rank, size, TRANSPORTS[number % 2]) as comm:
            sent = comm.isend(np.full(3, seed + rank), (rank + 1) % size)
            sender = comm.recv(received := np.empty(3, int))
            sent.wait()
            assert comm.iallreduce(received).wait()[0] == size * seed + sum(range(size))
            assert sender == (rank - 1) % size

    return growth(cycle, cycles)


def kill_after(seconds):
    threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()


def survive_a_kill(store, rank, size, seed, victim):
    workload = Workload(seed)
    comm = join(store, rank, size, workload.random.choice(TRANSPORTS))
    delay = workload.random.uniform(0, 0.2)
    store.barrier("joined", rank, size)
    if rank == victim:
        kill_after(delay)
    try:
        while True:
            workload.call(comm)
    except lpcoll.PeerError as error:
        blamed = error.rank
    assert blamed == victim, f"rank {victim} was killed, but rank {blamed} is blamed"

    smaller = comm.shrink()
    assert smaller.lost_ranks == [victim]
    assert smaller.completed == smaller.allreduce(comm.stats().calls, op="min")
    workload = Workload(seed)
    for _ in range(20):
        workload.call(smaller)


def shrink_through_a_kill(store, rank, size, seed, victim):
    """Return the ranks that this one believes lost, or None if it got an error instead."""
    comm = join(store, rank, size, TRANSPORTS[seed % 2])
    store.barrier("joined", rank, size)
    if rank == victim:
        kill_after(random.Random(seed).uniform(0, 0.05))
    try:
        smaller = comm.shrink()
        assert smaller.allreduce(1) == smaller.size
    except lpcoll.PeerError:
        return None
    return tuple(smaller.lost_ranks)


def check_growth(what, by_rank):
    most = {name: max(grown[name] for grown in by_rank) for name in by_rank[0]}
    print(f"{what}: all right; growth in the second half: {most}", flush=True)
    assert most.pop("bytes") < SLACK_BYTES
    assert max(most.values()) <= 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--calls", "--cycles", "--kills"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--seed", type=int, default=random.randrange(2**31))
    flags = parser.parse_args()
    print(f"seed {flags.seed}", flush=True)

    for name, work, times in (
        ("calls", make_calls, flags.calls),
        ("cycles", open_and_close, flags.cycles),
    ):
        if times:
            by_rank = run_ranks(work, RANKS, flags.seed, times, timeout=NO_DEADLINE)
            check_growth(f"{times} {name}", by_rank)
    for seed in range(flags.seed, flags.seed + flags.kills):
        victim = seed % (RANKS + 1)
        run_ranks(survive_a_kill, RANKS + 1, seed, victim, killed=[victim])
        beliefs = run_ranks(shrink_through_a_kill, RANKS + 1, seed, victim, killed=[victim])
        assert set(beliefs) - {None} in (set(), {()}, {(victim,)}), f"seed {seed}: {beliefs}"
    print(f"{flags.kills} kills among calls, and as many within a shrink: the survivors agreed")


if __name__ == "__main__":
    main()
