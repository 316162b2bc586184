"""The share of a link with a long round trip that 32 MiB reach, with and without declaring it.

Needs root, Open MPI and PyTorch. Flags that this script does not know go to the benchmark.
"""

import argparse

import scenario
from scenario import Row

from lpcoll.bench._flags import word
from lpcoll.bench._model import Link


def bits_per_second(link: str) -> float:
    """Return the rate of a link such as 200mbit:100ms."""
    if ":" not in link:
        raise ValueError(f"{link!r} is not a rate and a round trip, such as 200mbit:100ms")
    return Link.parse(link).bits_per_second


def share(row: Row, rate: float) -> float:
    """Return the time that the least possible payload needs on the link, over the call's time."""
    return float(row["busbw"] * 8 * (row["bits_per_value"] / 32) / rate)


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, nargs="+", default=[2])
    parser.add_argument(
        "--link", type=word, default="200mbit:100ms", help="to emulate (%(default)s)"
    )
    parser.add_argument("--alone", action="store_true", help="leave out the baselines")
    flags, others = parser.parse_known_args()
    try:
        rate = bits_per_second(flags.link)
    except ValueError as error:
        parser.error(str(error))
    common = [*scenario.sizes("32M"), "-w", "1", "-n", "3", "--codec", "exact,int8", *others]
    declaring = [*common, "--link", flags.link]

    lines = []
    for hosts in flags.hosts:
        launcher = scenario.netlab(hosts, flags.link)
        if flags.alone:
            runs = [scenario.benchmark(launcher, declaring)]
            entries = [(row, "yes", "", "") for row in runs[0]["rows"]]
        else:
            runs = scenario.with_baselines(launcher, declaring)
            comparisons = scenario.comparisons(runs)
            entries = [(s.ours, "yes", f"{s.speed:.2f}", s.baseline["name"]) for s in comparisons]
        entries += [(row, "no", "", "") for row in scenario.benchmark(launcher, common)["rows"]]
        entries += [(row, "", "", "") for row in scenario.baseline_rows(runs)]
        for row, declared, *comparison in entries:
            labels = [hosts, row["name"], declared, row["algorithm_used"] or ""]
            lines.append([*labels, f"{row['seconds']:.2f}", f"{share(row, rate):.0%}", *comparison])
    titles = ["Hosts", "Library", "`link=`", "Algorithm", "Time (s)", "Share of the link"]
    table = scenario.markdown([*titles, "Speed vs baseline", "Baseline"], lines, labels=4)
    print(table, scenario.machine(*runs), sep="\n\n")


if __name__ == "__main__":
    main()
