"""Time per byte from 32 MiB to 1 GiB, for two ranks on one host. It should be flat.

Flags go to the benchmark: `-e 256M` needs less memory.
"""

import sys

import scenario

from lpcoll.bench._flags import format_size


def main() -> None:
    """Run the scenario and print its table."""
    flags = ["-b", "32M", "-e", "1G", "-f", "2", "-n", "5", "-w", "1", "--codec", "exact,int8"]
    run = scenario.benchmark(scenario.mpirun(2), [*flags, "--transport", "shm,tcp", *sys.argv[1:]])
    columns: dict[str, dict[int, float]] = {}
    for row in run["rows"]:
        if row["library"] == "lpcoll":
            column = columns.setdefault(f"{row['codec']}, {row['transport_used']} (ns/byte)", {})
            column[row["bytes"]] = 1e9 * row["seconds"] / row["bytes"]

    lines = [
        [format_size(size), *(f"{column[size]:.3f}" for column in columns.values())]
        for size in sorted({row["bytes"] for row in run["rows"]})
    ]
    spreads = (max(column.values()) / min(column.values()) for column in columns.values())
    lines.append(["Slowest / fastest", *(f"{spread:.2f}" for spread in spreads)])
    print(scenario.markdown(["Bytes", *columns], lines), scenario.machine(run), sep="\n\n")


if __name__ == "__main__":
    main()
