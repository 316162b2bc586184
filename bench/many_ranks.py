"""1 MiB on 64 ranks of one host, against Open MPI and MPICH.

Flags that this script does not know go to the benchmark.
"""

import argparse

import scenario


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--gloo", action="store_true", help="time Gloo too: each rank loads torch")
    flags, others = parser.parse_known_args()
    common = [*scenario.sizes("1M"), "-n", "11", "--codec", "exact,int8", *others]
    runs = scenario.with_baselines(
        scenario.mpirun(flags.ranks), common, ["gloo"] if flags.gloo else []
    )
    print(scenario.comparison_table(runs), scenario.machine(*runs), sep="\n\n")


if __name__ == "__main__":
    main()
