"""Many outstanding messages between two ranks of one host. The time for each should be flat."""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scenario

import lpcoll

TRANSPORTS = ("shm", "tcp")


@dataclass(frozen=True)
class Case:
    """What the two ranks do. Receives come in a random order of tags, half from any rank."""

    name: str
    posted_first: bool = False
    one_tag: bool = False
    blocking: bool = False
    count: int = 1  # of int64
    early_mib: str = ""


CASES = (
    Case("Receives first", posted_first=True),
    Case("Sends first"),
    Case("Sends first, one tag", one_tag=True),
    Case("Sends first, blocking calls", blocking=True),
    Case("Sends first, beyond the bound", early_mib="0"),
    Case("Sends first, rendezvous of 65 KiB", count=65 * 128),
)


class Store:
    """A store for the rendezvous, in a dict that both ranks see."""

    def __init__(self, shared: MutableMapping[str, bytes]) -> None:
        self.set, self.get = shared.__setitem__, shared.get


def seconds_for(comm: lpcoll.Communicator, case: Case, messages: int) -> float:
    """Return the time from the first call until both ranks are done."""
    x = np.zeros(case.count, np.int64)
    tags = [0] * messages if case.one_tag else list(range(messages))
    calls: list[tuple[Any, int]] = [(1, tag) for tag in tags]
    call: Any = comm.send if case.blocking else comm.isend
    if comm.rank == 1:
        random.Random(0).shuffle(tags)
        calls = [(None if i % 2 else 0, tag) for i, tag in enumerate(tags)]
        call = comm.recv if case.blocking else comm.irecv
    goes_first = comm.rank == case.posted_first

    comm.barrier()
    start = time.perf_counter()
    if not goes_first:
        comm.barrier()
    requests = [call(x, peer, tag) for peer, tag in calls]
    if goes_first:
        comm.barrier()
    if not case.blocking:
        for request in requests:
            request.wait()
    comm.barrier()
    return time.perf_counter() - start


def be_rank(store: Store, rank: int, transport: str, case: Case, sizes: list[int]) -> list[float]:
    """Return the median of three times for each number of messages."""
    os.environ["LPCOLL_EARLY_MIB"] = case.early_mib
    with lpcoll.Communicator.from_store(store, rank, 2, transport=transport) as comm:
        seconds_for(comm, case, 10)
        return [statistics.median(seconds_for(comm, case, n) for _ in range(3)) for n in sizes]


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, nargs="+", default=[10_000, 100_000])
    sizes = parser.parse_args().messages
    lines = []
    with multiprocessing.Manager() as manager, multiprocessing.Pool(2) as ranks:
        for case in CASES:
            times = []
            for transport in TRANSPORTS:
                store = Store(manager.dict())
                jobs = [(store, rank, transport, case, sizes) for rank in range(2)]
                times += ranks.starmap(be_rank, jobs, chunksize=1)[1]
            lines.append([case.name, *(f"{seconds:.2f}" for seconds in times)])
    titles = [f"{n:,}, `{transport}` (s)" for transport in TRANSPORTS for n in sizes]
    print(scenario.markdown(["Case", *titles], lines), scenario.measured_on([]), sep="\n\n")


if __name__ == "__main__":
    main()
