"""Mixed collectives, open-and-close cycles, kills and network faults. See `make soak`."""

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
from soak_faults import run_with_faults
from soak_workload import Workload

import lpcoll

RANKS = 3
TRANSPORTS = ["tcp", "shm"]
NO_DEADLINE = 10**6  # lpcoll's own timeout ends a run that hangs
TIMEOUT = 120

# For buffers that are first touched late. A full run exceeds it if 21 bytes leak per call.
SLACK_BYTES = 2**20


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
    parser.add_argument("--fault-minutes", type=float, required=True)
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
    if flags.fault_minutes:
        run_with_faults(flags.seed, flags.fault_minutes)


if __name__ == "__main__":
    main()
