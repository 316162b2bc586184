"""As many bfloat16 as float32 values: on one rank, and between two emulated hosts at 10 Gbit/s.

Needs root and Open MPI. Flags that this script does not know go to the benchmark.
"""

import argparse

import scenario

CODECS = ["exact", "int8", "adaptive:bits=8", "adaptive:bits=4"]
SIZES = {"float32": "32M", "bfloat16": "16M"}


def main() -> None:
    """Run the scenario and print its table."""
    _, others = argparse.ArgumentParser(description=__doc__).parse_known_args()
    flags = ["-n", "21", "--codec", ",".join(CODECS), *others]
    runs = [
        scenario.benchmark(launcher, [*flags, *scenario.sizes(size), "--dtype", dtype])
        for launcher in (scenario.mpirun(1), scenario.netlab(2, "10gbit"))
        for dtype, size in SIZES.items()
    ]
    lines = [
        [f"`{codec}`", *(f"{run['rows'][index]['seconds'] * 1e3:.1f}" for run in runs)]
        for index, codec in enumerate(CODECS)
    ]
    titles = [f"{where}, {dtype} (ms)" for where in ("One rank", "Two hosts") for dtype in SIZES]
    print(scenario.markdown(["Codec", *titles], lines), scenario.machine(*runs), sep="\n\n")


if __name__ == "__main__":
    main()
