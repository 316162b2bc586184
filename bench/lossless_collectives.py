"""A real model's bf16 tensors between emulated hosts, under `lossless` beside `exact`.

Needs root, Open MPI and, the first time, PyTorch and Transformers to make the tensors.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import real_tensors
import scenario

import lpcoll
from lpcoll.bench._flags import word

MODEL = "SmolLM2-135M"
PARTS = ("weights", "gradients", "before-1e-6", "after-1e-6")
VALUES = 16 << 20
RUN = 1 << 16
ROUNDS = 7


class Case(NamedTuple):
    """A call under a codec, which leaves its result in `out`. `reset` is not timed."""

    name: str
    call: Callable[[str], object]
    out: np.ndarray
    reset: Callable[[], None]


def sample(part: str, shift: int = 0) -> np.ndarray:
    """Return runs from all over the model, so that each layer has its share."""
    bits = real_tensors.load(MODEL, part)
    runs = bits[: len(bits) // RUN * RUN].reshape(-1, RUN)
    chosen = np.linspace(0, len(runs), VALUES // RUN, endpoint=False).astype(int) + shift
    values: np.ndarray = runs.take(chosen, 0, mode="wrap").view(ml_dtypes.bfloat16)
    return values.ravel()


def cases(comm: lpcoll.Communicator) -> list[Case]:
    """Return the calls of this rank."""
    weights, gradients = sample("weights"), sample("gradients", comm.rank)
    before, after = sample("before-1e-6"), sample("after-1e-6")
    shard = np.array_split(weights, comm.size)[comm.rank][: VALUES // comm.size]
    x = np.empty_like(weights)
    gathered = x[: comm.size * len(shard)]

    def update(codec: str) -> None:
        base = before if comm.rank == 0 else x
        comm.broadcast(x, codec=codec, base=None if codec == "exact" else base)

    return [
        Case(
            "All-gather of weights",
            lambda codec: comm.allgather(shard, gathered, codec=codec),
            gathered,
            lambda: x.fill(0),
        ),
        Case(
            "All-reduce of gradients",
            lambda codec: comm.allreduce(gradients, out=x, codec=codec),
            x,
            lambda: x.fill(0),
        ),
        Case(
            "Broadcast with `base=`, after a step at 1e-6",
            update,
            x,
            lambda: np.copyto(x, after if comm.rank == 0 else before),
        ),
    ]


def measure(comm: lpcoll.Communicator, case: Case) -> list[object]:
    """Return a row. The codecs take turns, and the first round only warms up."""
    seconds: dict[str, list[float]] = {"exact": [], "lossless": []}
    for _ in range(1 + ROUNDS):
        results = set()
        for codec, times in seconds.items():
            case.reset()
            comm.barrier()
            start = time.perf_counter()
            case.call(codec)
            elapsed, bits = time.perf_counter() - start, comm.stats().bits_per_value
            times.append(comm.allreduce(elapsed, op="max"))
            results.add(case.out.tobytes())
        if len(results) > 1:
            sys.exit(f"{case.name}: lossless and exact gave different bits")
    exact, lossless = (statistics.median(times[1:]) for times in seconds.values())
    figures = [f"{1e3 * exact:.1f}", f"{1e3 * lossless:.1f}", f"{exact / lossless:.2f}"]
    return [case.name, comm.size, *figures, f"{comm.allreduce(bits) / comm.size:.2f}"]


def be_rank() -> None:
    """Have rank 0 print a line for each case."""
    with lpcoll.Communicator() as comm:
        for case in cases(comm):
            row = measure(comm, case)
            if comm.rank == 0:
                print(*row, sep="\t")


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rate", type=word, default="1gbit", help="as tc spells it (%(default)s)")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.rank:
        be_rank()
        return

    for part in PARTS:  # here, since the emulated hosts cannot download the model
        real_tensors.load(MODEL, part)
    environment = os.environ | scenario.OPEN_MPI_ANYWHERE | {"OMP_NUM_THREADS": "1"}
    lines = []
    for hosts in flags.hosts:
        command = [*scenario.netlab(hosts, flags.rate), sys.executable, __file__, "--rank"]
        output = subprocess.check_output(
            command, env=environment, stdin=subprocess.DEVNULL, text=True
        )
        lines += [line.split("\t") for line in output.splitlines()]
    titles = [f"32 MiB of bf16 from {MODEL}, at {scenario.link_in_words(flags.rate)}", "Hosts"]
    titles += ["`exact` (ms)", "`lossless` (ms)", "Speed-up", "Bits a value"]
    print(scenario.markdown(titles, sorted(lines)), scenario.measured_on([]), sep="\n\n")


if __name__ == "__main__":
    main()
