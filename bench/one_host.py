"""Two ranks on one host, exact, against MPI, from 8 bytes to 32 MiB.

Flags go to the benchmark: `--plot FILE` draws the run, and `--codec exact,int8` adds a codec.
"""

import sys

import scenario


def main() -> None:
    """Run the scenario and print its table."""
    flags = ["-b", "8", "-e", "32M", "-f", "16", "-n", "21", "--codec", "exact", "--compare", "mpi"]
    run = scenario.benchmark(scenario.mpirun(2), [*flags, *sys.argv[1:]])
    print(scenario.against_peer(run["rows"]), scenario.machine(run), sep="\n\n")


if __name__ == "__main__":
    main()
