"""32 MiB between two emulated hosts that have two links each, on one rail and on both.

Needs root and Open MPI. Flags that this script does not know go to the benchmark.
"""

import argparse

import scenario


def main() -> None:
    """Run the scenario and print its table."""
    _, others = argparse.ArgumentParser(description=__doc__).parse_known_args()
    flags = [*scenario.sizes("32M"), "-n", "9", "--codec", "exact,int8,adaptive:bits=4"]
    run = scenario.benchmark(
        scenario.netlab(2, "1gbit", rails=2), [*flags, "--rails", "1,2", *others]
    )
    lines = [
        [
            f"`{one['codec']}`",
            *(f"{row['seconds'] * 1e3:.1f}" for row in (one, two)),
            f"{one['seconds'] / two['seconds']:.2f}",
        ]
        for one, two in zip(run["rows"][::2], run["rows"][1::2], strict=True)
    ]
    titles = ["Codec", "`rails=1` (ms)", "`rails=2` (ms)", "Speed-up"]
    print(scenario.markdown(titles, lines), scenario.machine(run), sep="\n\n")


if __name__ == "__main__":
    main()
