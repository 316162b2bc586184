"""The algorithm that `auto` picks against the best fixed one, by layout, codec and size.

Emulated hosts need root. Flags that this script does not know go to the benchmark.
"""

import argparse
import itertools

import scenario
from scenario import Row

from lpcoll.bench._flags import format_size

ALGORITHMS = "auto,direct,ring,tree,doubling,hierarchical"
# Hosts, ranks on each, and the link, which is both shaped and declared.
LAYOUTS = {
    "1x2": (1, 2, None),
    "1x4": (1, 4, None),
    "1x8": (1, 8, None),
    "2x1": (2, 1, "1gbit"),
    "4x1": (4, 1, "1gbit"),
    "2x2": (2, 2, "1gbit"),
    "4x1-far": (4, 1, "1gbit:10ms"),
}


def measure(hosts: int, ranks_each: int, link: str | None, others: list[str]) -> scenario.Run:
    """Time every algorithm on one layout."""
    flags = [*scenario.sizes("2K", "8M", 8), "--codec", "exact,int8", "--algorithm", ALGORITHMS]
    if link is None:
        return scenario.benchmark(scenario.mpirun(ranks_each), [*flags, "-n", "15", *others])
    flags += ["--link", link, "-n", "3" if ":" in link else "7"]
    return scenario.benchmark(scenario.netlab(hosts, link, ranks_each), [*flags, *others])


def verdict(rows: list[Row]) -> tuple[float, str]:
    """Return auto's time over the best fixed algorithm's, and the names of the two."""
    auto = next(row for row in rows if row["algorithm"] == "auto")
    best = min((row for row in rows if row is not auto), key=lambda row: row["seconds"])
    names = dict.fromkeys(row["algorithm_used"] for row in (auto, best))
    return auto["seconds"] / best["seconds"], " / ".join(names)


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    flags, others = parser.parse_known_args()

    lines, ratios = [], []
    for hosts, ranks_each, link in map(LAYOUTS.get, flags.layouts):
        run = measure(hosts, ranks_each, link, others)
        sizes, codecs = (dict.fromkeys(r[key] for r in run["rows"]) for key in ("bytes", "codec"))
        cases: dict[tuple[str, int], list[Row]] = {c: [] for c in itertools.product(codecs, sizes)}
        for row in run["rows"]:
            cases[row["codec"], row["bytes"]].append(row)
        layout = [hosts, ranks_each, scenario.link_in_words(link or "")]
        for codec in codecs:
            verdicts = [verdict(cases[codec, size]) for size in sizes]
            ratios += [ratio for ratio, _ in verdicts]
            lines.append([*layout, f"`{codec}`", *(f"{r:.2f} {names}" for r, names in verdicts)])

    titles = ["Hosts", "Ranks each", "Link", "Codec", *map(format_size, sizes)]
    summary = (
        f"`auto` is within 10% of the best in {sum(ratio <= 1.1 for ratio in ratios)} of "
        f"{len(ratios)} cases, and takes at most {max(ratios):.2f} times as long."
    )
    table = scenario.markdown(titles, lines, labels=len(titles))
    print(table, f"{summary} {scenario.machine(run)}", sep="\n\n")


if __name__ == "__main__":
    main()
