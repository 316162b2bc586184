"""How often the warning names the right one, when a rank is late or a host's link is slow.

Each run is a new communicator on eight emulated hosts, and another rank's turn to be the culprit.
It goes on for some calls after the first warning, so that a second would show.
"""

import argparse
import json
import logging.handlers
import os
import re
import statistics
import subprocess
import sys
import time

import numpy as np
import scenario

import lpcoll

HOSTS = 8
ALGORITHMS = ("ring", "tree", "direct", "doubling", "hierarchical")
CASES = {
    "late": "One rank 50 ms late",
    "slow": "One link at a tenth",
    "healthy": "Healthy",
}
MEGABITS, VALUES, DELAY = 1000, 2**18, 0.05
MOST_CALLS, HEALTHY_CALLS, CALLS_AFTER = 200, 30, 3


def is_right(case: str, culprit: int, warnings: list[str]) -> bool:
    """Whether there is just the one warning that there should be."""
    host = f"host{culprit + 1}"
    wanted = {
        "late": rf"rank {culprit} on {host} is a straggler",
        "slow": rf"the link of {host} \(rank {culprit}\) is slow",
    }
    if case == "healthy":
        return not warnings
    return len(warnings) == 1 and bool(re.search(wanted[case], warnings[0]))


def run(world: lpcoll.Communicator, algorithm: str, case: str, culprit: int) -> tuple[bool, int]:
    """Return whether the verdict is right, and after how many calls it came."""
    log = logging.handlers.BufferingHandler(1000)
    logging.getLogger("lpcoll").handlers = [log]
    is_culprit = world.rank == culprit
    if is_culprit and case == "slow":
        scenario.shape_own_link(MEGABITS // 10)
    x, calls, warned_in = np.zeros(VALUES, np.float32), 0, 0
    last = HEALTHY_CALLS if case == "healthy" else MOST_CALLS
    with lpcoll.Communicator(algorithm=algorithm) as comm:
        while calls < last:
            time.sleep(DELAY * (is_culprit and case == "late"))
            x[0] = len(log.buffer)
            if comm.allreduce(x)[0] and not warned_in:
                warned_in, last = calls, calls + CALLS_AFTER
            calls += 1
    if is_culprit and case == "slow":
        scenario.shape_own_link(MEGABITS)
    warnings = [record.getMessage() for record in log.buffer]
    right = is_right(case, culprit, warnings) if world.rank == 0 else not warnings
    if not right:
        print(algorithm, case, culprit, warnings, file=sys.stderr)
    return bool(world.allreduce(np.array([int(right)]), op="min")[0]), warned_in


def serve(runs: int) -> None:
    """Be a rank."""
    with lpcoll.Communicator() as world:
        results = {
            algorithm: {
                case: [run(world, algorithm, case, number % HOSTS) for number in range(runs)]
                for case in CASES
            }
            for algorithm in ALGORITHMS
        }
        if world.rank == 0:
            print(json.dumps(results))


def cell(case: str, runs: list[tuple[bool, int]]) -> str:
    """Return such as "20 of 20, in 9 calls"."""
    right = [calls for is_good, calls in runs if is_good]
    speed = f", in {statistics.median(right):.0f} calls" if right and case != "healthy" else ""
    return f"{len(right)} of {len(runs)}{speed}"


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        serve(flags.runs)
        return
    rank = [sys.executable, __file__, "--serve", "--runs", str(flags.runs)]
    output = subprocess.check_output(
        [*scenario.netlab(HOSTS, f"{MEGABITS}mbit"), *rank],
        env=os.environ | scenario.OPEN_MPI_ANYWHERE,
        stdin=subprocess.DEVNULL,
    )
    rows = [
        [f"`{algorithm}`", *(cell(case, cases[case]) for case in CASES)]
        for algorithm, cases in json.loads(output).items()
    ]
    print(scenario.markdown(["Algorithm", *CASES.values()], rows))
    print(f"\n{scenario.measured_on([])}")


if __name__ == "__main__":
    main()
