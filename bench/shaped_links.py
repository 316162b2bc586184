"""32 MiB between emulated hosts on shaped links, against Open MPI, MPICH and Gloo.

Needs root, Open MPI and PyTorch. Flags that this script does not know go to the benchmark.
"""

import argparse

import scenario
from scenario import Row, Run, Standing


def contenders(runs: list[Run]) -> list[tuple[Row, Standing | None]]:
    """Return lpcoll's rows, each with its standing, and then the peers'."""
    ours = [(standing.ours, standing) for standing in scenario.standings(runs)]
    return [*ours, *((row, None) for row in scenario.peer_rows(runs))]


def table(races: dict[int, list[Run]]) -> str:
    """Return the times, and the interface's own byte counts."""
    lines = [
        [
            hosts,
            row["name"],
            row["algorithm_used"] or "",
            f"{row['seconds'] * 1e3:.1f}",
            *([f"{standing.speed:.2f}", standing.peer["name"]] if standing else ["", ""]),
            f"{row['interface_bytes'] / 2**20:.2f}",
            f"{row['error']:.1e}",
        ]
        for hosts, runs in races.items()
        for row, standing in contenders(runs)
    ]
    titles = ["Hosts", "Contender", "Algorithm", "Time (ms)", "Speed vs peer", "Peer"]
    return scenario.markdown([*titles, "MiB sent", "Error"], lines, labels=3)


def plot(path: str, races: dict[int, list[Run]], rate: str) -> None:
    """Draw a bar for each contender, slowest first."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    link = scenario.link_in_words(rate)
    figure.suptitle(f"All-reduce of 32 MiB of float32 at {link}, and speed against the best peer")
    panels = figure.subplots(1, len(races), squeeze=False)[0]
    for axes, (hosts, runs) in zip(panels, races.items(), strict=True):
        ordered = sorted(contenders(runs), key=lambda entry: entry[0]["seconds"])
        bars = axes.barh(
            [row["name"] for row, _ in ordered],
            [row["seconds"] * 1e3 for row, _ in ordered],
            color=["C0" if standing else "0.65" for _, standing in ordered],
        )
        speeds = [f"{standing.speed:.1f}x" if standing else "" for _, standing in ordered]
        axes.bar_label(bars, speeds, padding=3)
        axes.set(title=f"{hosts} emulated hosts", xlabel="time (ms)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rate", default="1gbit", help="as tc spells it (%(default)s)")
    parser.add_argument("--plot", metavar="FILE")
    flags, others = parser.parse_known_args()
    common = [*scenario.sizes("32M"), "-n", "9", "--counters", "eth0"]
    common += ["--codec", "exact,int8,adaptive:bits=8,adaptive:bits=4", *others]

    races = {
        hosts: scenario.race(scenario.netlab(hosts, flags.rate), common, ["gloo", "gloo-bf16"])
        for hosts in flags.hosts
    }
    print(table(races), scenario.machine(*races[flags.hosts[0]]), sep="\n\n")
    if flags.plot:
        plot(flags.plot, races, flags.rate)


if __name__ == "__main__":
    main()
