"""32 MiB on one host, by ranks and by threads for each rank, as far as there are cores.

Flags that this script does not know go to the benchmark.
"""

import argparse
import os

import scenario
from scenario import Row

CODECS = "exact,int8,adaptive:bits=4"
CORES = len(os.sched_getaffinity(0))


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    powers = [1 << exponent for exponent in range(max(2, CORES).bit_length())]
    parser.add_argument("--ranks", type=int, nargs="+", default=sorted({*powers[:5], 4}))
    parser.add_argument("--threads", type=int, nargs="+", default=powers[:4])
    flags, others = parser.parse_known_args()
    common = [*scenario.sizes("32M"), "-n", "21", "--codec", CODECS]
    common += ["--threads", ",".join(map(str, flags.threads)), *others]

    lines = []
    for ranks in flags.ranks:
        # Threads stay within a rank's affinity mask, which Open MPI would narrow to one core.
        run = scenario.benchmark(scenario.mpirun(ranks, "--bind-to", "none"), common)
        codecs: dict[str, list[Row]] = {}
        for row in run["rows"]:
            if ranks > 1 or row["codec"] != "exact":  # one rank still quantizes, but adds nothing
                codecs.setdefault(row["codec"], []).append(row)
        for codec, rows in codecs.items():
            times = [f"{row['seconds'] * 1e3:.1f}" for row in rows]
            speeds = [f"{rows[0]['seconds'] / row['seconds']:.2f}" for row in rows[1:]]
            lines.append([ranks, f"`{codec}`", *times, *speeds])
    titles = ["Ranks", "Codec", *(f"`threads={count}` (ms)" for count in flags.threads)]
    titles += [f"Speed-up with {count}" for count in flags.threads[1:]]
    print(scenario.markdown(titles, lines, labels=2), scenario.machine(run), sep="\n\n")


if __name__ == "__main__":
    main()
