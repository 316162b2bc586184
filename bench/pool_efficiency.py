"""One rank's threads on 32 MiB, beside the most that this machine's cores can give.

That is the same work cut into equal shares, for communicators that have one thread each and share
nothing. Cores that are hyperthreads, or that lack memory bandwidth, lower both alike.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import scenario

import lpcoll

CODECS = ["int8", "adaptive:bits=8", "adaptive:bits=4", "adaptive:tol=0.01"]
VALUES, ROUNDS, CALLS = 8 << 20, 15, 8
CORES = sorted(os.sched_getaffinity(0))


def timed(function: Callable[[], object]) -> float:
    """Return the seconds that it takes."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(codec: str, threads: int) -> list[float]:
    """Return the median seconds of one thread, of the pool, and of the independent shares."""
    x = np.random.default_rng(0).standard_normal(VALUES, dtype=np.float32)
    out = np.empty_like(x)
    pooled = lpcoll.Communicator(codec=codec, threads=threads)
    singles = [lpcoll.Communicator(codec=codec, threads=1) for _ in range(threads)]

    def reduce(comm: lpcoll.Communicator, share: slice = slice(None)) -> None:
        for _ in range(CALLS):
            comm.allreduce(x[share], out=out[share])

    def reduce_share(index: int) -> None:
        os.sched_setaffinity(0, [CORES[index]])
        reduce(singles[index], slice(index * VALUES // threads, (index + 1) * VALUES // threads))

    with ThreadPoolExecutor(threads) as helpers:
        cases: list[Callable[[], object]] = [
            partial(reduce, singles[0]),
            partial(reduce, pooled),
            lambda: list(helpers.map(reduce_share, range(threads))),
        ]
        rounds = [[timed(case) / CALLS for case in cases] for _ in range(ROUNDS)]
    for comm in (pooled, *singles):
        comm.close()
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    """Run the cases and print the table."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = []
    for codec in CODECS:
        for threads in (1 << exponent for exponent in range(1, len(CORES).bit_length())):
            one, pool, shares = measure(codec, threads)
            times = f"{one * 1e3:.2f}", f"{pool * 1e3:.2f}"
            lines.append(
                [f"`{codec}`", threads, *times, f"{one / pool:.2f}", f"{one / shares:.2f}"]
            )
    titles = [
        "Codec",
        "Threads",
        "One thread (ms)",
        "Pool (ms)",
        "Speed-up",
        "Of independent shares",
    ]
    print(scenario.markdown(titles, lines), scenario.measured_on([]), sep="\n\n")


if __name__ == "__main__":
    main()
