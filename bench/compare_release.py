"""Time all-reduce on two ranks with an earlier commit and with this Python's lpcoll, in one run.

The builds take turns every few milliseconds, so that a noisy machine slows both alike. Where a
process's memory happens to lie changes its speed for as long as it lives, so the run consists of
many trials, each with new processes. It exits with 1 if some case is clearly over the limit.
"""

import argparse
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lpcoll

ROOT = Path(__file__).resolve().parents[1]
RANKS = 2
LIMIT = 1.03
TURNS = 2  # of each build, for each case in a trial
FEWEST_TRIALS = 6  # with fewer, not even their whole range is a 95% interval for the median


class Size(NamedTuple):
    bytes: int
    calls: int  # timed together; each doubles the values, so there must not be many
    samples: int  # in a turn
    every: int  # how many trials: slow cases would leave no time for the many that fast ones need


SIZES = {"8B": Size(8, 64, 21, 1), "1MiB": Size(1 << 20, 4, 7, 1), "32MiB": Size(32 << 20, 1, 2, 2)}


class Case(NamedTuple):
    transport: str
    size: str
    codec: str


class Times(NamedTuple):
    """Median seconds for a call."""

    old: float
    new: float


class FileStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def set(self, key: str, value: bytes) -> None:
        draft = self._folder / f"draft{os.getpid()}"
        draft.write_bytes(value)
        draft.replace(self._folder / key.encode().hex())

    def get(self, key: str) -> bytes | None:
        path = self._folder / key.encode().hex()
        return path.read_bytes() if path.exists() else None


def serve(rank: int, folder: Path) -> None:
    """Be a rank: answer each case on standard input with the times of one turn."""
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    comms: dict[str, lpcoll.Communicator] = {}
    arrays: dict[str, np.ndarray] = {}
    values = np.random.default_rng(rank).standard_normal(1 << 18, np.float32)
    for line in sys.stdin:
        transport, size_name, codec = line.split()
        size = SIZES[size_name]
        if transport not in comms:
            comms[transport] = lpcoll.Communicator.from_store(
                FileStore(folder),
                rank,
                RANKS,
                generation=len(comms),
                transport=transport,
                interface="lo",
                timeout=60,
            )
        if size_name not in arrays:
            arrays[size_name] = np.empty(size.bytes // values.itemsize, values.dtype)
        comm, x, seconds = comms[transport], arrays[size_name], []
        pattern = values[: x.size]
        for _ in range(1 + size.samples):
            x.reshape(-1, pattern.size)[:] = pattern
            comm.barrier()
            start = time.perf_counter()
            for _ in range(size.calls):
                comm.allreduce(x, codec=codec)
            seconds.append((time.perf_counter() - start) / size.calls)
        print(json.dumps(seconds[1:]), flush=True)  # the first wakes the core and fills its caches


Job = Sequence["subprocess.Popen[str]"]


@contextmanager
def start_job(python: Path) -> Iterator[Job]:
    """The ranks end with their standard input."""
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # its idle threads spin
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        commands = ([str(python), __file__, "--serve", str(rank), folder] for rank in range(RANKS))
        pipe = subprocess.PIPE
        yield [
            stack.enter_context(subprocess.Popen(c, stdin=pipe, stdout=pipe, text=True, env=env))
            for c in commands
        ]


def take_turn(job: Job, case: Case) -> list[float]:
    """Return each sample's time on the slower rank."""
    for process in job:
        print(*case, file=process.stdin, flush=True)
    answers = [process.stdout.readline() for process in job if process.stdout]
    if not all(answers):
        sys.exit(f"a rank failed in {' '.join(case)}")
    return [max(seconds) for seconds in zip(*map(json.loads, answers), strict=True)]


def run_trial(old: Path, new: Path, cases: Sequence[Case]) -> dict[Case, Times]:
    order = random.sample([0, 1], 2)
    times = {}
    with ExitStack() as stack:
        jobs = {build: stack.enter_context(start_job((old, new)[build])) for build in order}
        for case in cases:
            samples: tuple[list[float], list[float]] = ([], [])
            for _ in range(TURNS):
                for build in order:
                    samples[build].extend(take_turn(jobs[build], case))
                order.reverse()
            times[case] = Times(*map(statistics.median, samples))
    return times


def run_trials(old: Path, new: Path, cases: Sequence[Case], end: float) -> dict[Case, list[Times]]:
    trials: dict[Case, list[Times]] = {case: [] for case in cases}
    number = 0
    while time.monotonic() < end or min(map(len, trials.values())) < FEWEST_TRIALS:
        if due := [case for case in cases if number % SIZES[case.size].every == 0]:
            for case, times in run_trial(old, new, due).items():
                trials[case].append(times)
        number += 1
    return trials


def median_with_interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """Return the median and its 95% confidence interval, which assumes no distribution."""
    count, ordered = len(ratios), sorted(ratios)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    outside = sum(tail <= 0.025 for tail in tails) - 1
    return statistics.median(ordered), ordered[outside], ordered[-1 - outside]


def verdict(low: float, high: float) -> str:
    if low > LIMIT:
        return "slower"
    return "ok" if high <= LIMIT else "unclear"


def report(trials: dict[Case, list[Times]]) -> list[str]:
    """Print a row for each case, and return the verdicts."""
    print(f"{'':30}{'trials':>6}{'old, us':>10}{'new, us':>10}{'new/old':>9}  95% interval")
    verdicts = []
    for case, times in trials.items():
        old, new = (1e6 * statistics.median(column) for column in zip(*times, strict=True))
        ratio, low, high = median_with_interval([each.new / each.old for each in times])
        verdicts.append(verdict(low, high))
        print(
            f"{case.transport:5}{case.size:>6}  {case.codec:17}{len(times):6}{old:10.2f}{new:10.2f}"
            f"{ratio:9.3f}  {low:.3f} to {high:.3f}  {verdicts[-1]}"
        )
    print(f"Times and ratios are medians over the trials. The limit is {LIMIT}.")
    if "unclear" in verdicts:
        print("To settle an unclear case, give it the whole time: --transport, --size and --codec.")
    return verdicts


def build(commit: str) -> Path:
    """Return a Python that has the commit's lpcoll, and this one's NumPy and cffi."""
    query = ["git", "-C", str(ROOT), "rev-parse", "--quiet", "--verify", f"{commit}^{{commit}}"]
    full_name = subprocess.run(query, stdout=subprocess.PIPE, text=True).stdout.strip()
    if not full_name:
        sys.exit(f"this clone has no commit {commit}; fetch it, or give --python")
    folder = ROOT / "build/releases" / full_name
    python = folder / "bin/python"
    pins = [f"{package}=={version(package)}" for package in ("numpy", "cffi")]
    if not (folder / "lpcoll-installed").exists():
        print(f"Building {commit} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pins.append(f"git+{ROOT.as_uri()}@{full_name}")
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *pins], check=True)
    (folder / "lpcoll-installed").touch()
    return python


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    old = parser.add_mutually_exclusive_group()
    old.add_argument("--commit", default="59d8ee4", help="to build, in build/ (%(default)s)")
    old.add_argument("--python", type=Path, help="one that has the earlier lpcoll already")
    old.add_argument("--control", action="store_true", help="compare this build with itself")
    parser.add_argument("--seconds", type=float, default=120, help="to time for (%(default)s)")
    parser.add_argument("--transport", nargs="+", choices=["shm", "tcp"], default=["shm", "tcp"])
    parser.add_argument("--size", nargs="+", choices=SIZES, default=list(SIZES))
    codecs = ["exact", "int8", "adaptive:bits=8"]
    parser.add_argument("--codec", nargs="+", type=lpcoll.Codec, default=codecs)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.python and not arguments.python.is_file():
        parser.error(f"there is no {arguments.python}")
    if len(os.sched_getaffinity(0)) < RANKS:
        parser.error("each of the two ranks needs a processor of its own")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if arguments.serve:
        serve(int(arguments.serve[0]), Path(arguments.serve[1]))
        return 0
    new = Path(sys.executable)
    old = new if arguments.control else arguments.python or build(arguments.commit)
    print(f"old: {old}\nnew: {new}", flush=True)
    choices = itertools.product(arguments.transport, arguments.size, map(str, arguments.codec))
    cases = [Case(*choice) for choice in choices]
    trials = run_trials(old, new, cases, end=time.monotonic() + arguments.seconds)
    return 1 if "slower" in report(trials) else 0


if __name__ == "__main__":
    sys.exit(main())
