"""The algorithm that `auto` picks against the best fixed one, by layout, codec and size.

Emulated hosts need root. Flags that this script does not know go to the benchmark.
"""

import argparse
import itertools

import scenario
from scenario import Row

from lpcoll.bench._flags import format_size

ALGORITHMS = "auto,direct,ring,tree,doubling"
# From, to, iterations on one host, and the burst that an idle link lets through. A wide one would
# carry a small call for free, and a narrow one costs much processor time on a large call.
RANGES = (("2K", "128K", 75, "4kb"), ("1M", "8M", 24, "128kb"))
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


def measure(hosts: int, ranks_each: int, link: str | None, others: list[str]) -> list[scenario.Run]:
    """Time every algorithm on one layout."""
    algorithms = ALGORITHMS
    if hosts > 1 and ranks_each > 1:  # elsewhere it is `direct`, or does not apply the codec
        algorithms += ",hierarchical"
    runs = []
    for smallest, largest, iterations, burst in RANGES:
        flags = [*scenario.sizes(smallest, largest, 8), "--codec", "exact,int8"]
        flags += ["--algorithm", algorithms]
        launcher = scenario.mpirun(ranks_each)
        if link is not None:
            launcher = ["env", f"BURST={burst}", *scenario.netlab(hosts, link, ranks_each)]
            flags += ["--link", link]
            iterations //= 8 if ":" in link else 3
        runs.append(scenario.benchmark(launcher, [*flags, "-n", str(iterations), *others]))
    return runs


def verdict(rows: list[Row]) -> tuple[float, str]:
    """Return the time of auto's choice over the best algorithm's, and the names of the two."""
    fixed = {row["algorithm"]: row["seconds"] for row in rows if row["algorithm"] != "auto"}
    chosen = next(row["algorithm_used"] for row in rows if row["algorithm"] == "auto")
    best = min(fixed, key=fixed.__getitem__)
    return fixed[chosen] / fixed[best], " / ".join(dict.fromkeys([chosen, best]))


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    flags, others = parser.parse_known_args()

    lines, ratios = [], []
    for hosts, ranks_each, link in (LAYOUTS[name] for name in flags.layouts):
        runs = measure(hosts, ranks_each, link, others)
        rows = [row for run in runs for row in run["rows"]]
        sizes, codecs = (dict.fromkeys(r[key] for r in rows) for key in ("bytes", "codec"))
        cases: dict[tuple[str, int], list[Row]] = {c: [] for c in itertools.product(codecs, sizes)}
        for row in rows:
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
    print(table, f"{summary} {scenario.machine(*runs)}", sep="\n\n")


if __name__ == "__main__":
    main()
