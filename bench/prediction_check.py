"""What `lpcoll.bench predict` says, beside what emulated hosts on shaped links do.

Needs root and Open MPI. Flags that this script does not know go to the benchmark.
"""

import argparse

import scenario

from lpcoll.bench._flags import format_size
from lpcoll.bench._model import Link, Model

CODECS = ["exact", "int8", "adaptive:bits=4"]
# Hosts, ranks on each, the link, and the size.
CASES = [
    (2, 1, "1gbit", "32M"),
    (4, 1, "1gbit", "32M"),
    (4, 1, "1gbit", "4M"),
    (2, 2, "1gbit", "32M"),
    (8, 1, "200mbit", "8M"),
    (2, 1, "10gbit", "32M"),
    (4, 1, "500mbit:10ms", "16M"),
    (2, 1, "200mbit:100ms", "32M"),
    (4, 1, "200mbit:100ms", "16M"),
]


def main() -> None:
    """Run the scenario and print its table."""
    _, others = argparse.ArgumentParser(description=__doc__).parse_known_args()
    lines, misses = [], []
    for hosts, ranks_each, link, size in CASES:
        flags = [*scenario.sizes(size), "--codec", ",".join(CODECS), "--link", link, "-w", "1"]
        flags += ["-n", "3" if "100ms" in link else "7", *others]
        run = scenario.benchmark(scenario.netlab(hosts, link, ranks_each), flags)
        size_bytes = run["rows"][0]["bytes"]
        model = Model(hosts * ranks_each, ranks_each, size_bytes // 4, "auto", over_rdma=False)
        cells = [hosts, ranks_each, scenario.link_in_words(link), format_size(size_bytes)]
        for row in run["rows"]:
            predicted, _ = model.predict(Link.parse(link), row["codec"])
            misses.append(predicted / row["seconds"] - 1)
            cells.append(f"{predicted * 1e3:.1f} / {row['seconds'] * 1e3:.1f} ({misses[-1]:+.0%})")
        lines.append(cells)

    titles = ["Hosts", "Ranks each", "Link", "Bytes", *(f"`{codec}`" for codec in CODECS)]
    summary = (
        f"{sum(abs(miss) <= 0.2 for miss in misses)} of {len(misses)} predictions are within 20%, "
        f"and the worst is off by {max(map(abs, misses)):.0%}."
    )
    print(scenario.markdown(titles, lines, 4), f"{summary} {scenario.machine(run)}", sep="\n\n")


if __name__ == "__main__":
    main()
