"""64 ranks on one host: how long the benchmark takes with no flags, and 1 MiB against MPI.

Flags go to the second run: `--plot FILE` draws it.
"""

import sys
import time

import scenario

RANKS = 64


def main() -> None:
    """Run the scenario and print its table."""
    start = time.monotonic()
    rows = scenario.benchmark(scenario.mpirun(RANKS), [])["rows"]
    seconds = time.monotonic() - start
    flags = ["-b", "1M", "-e", "1M", "-n", "11", "--codec", "exact,int8", "--compare", "mpi"]
    run = scenario.benchmark(scenario.mpirun(RANKS), [*flags, *sys.argv[1:]])
    print(
        f"With no flags, {RANKS} ranks gave {len(rows)} rows in {seconds:.0f} s, start included.\n"
    )
    print(scenario.against_peer(run["rows"]), scenario.machine(run), sep="\n\n")


if __name__ == "__main__":
    main()
