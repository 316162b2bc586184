"""32 MiB between emulated hosts on shaped links, against Open MPI, MPICH and Gloo.

Needs root, Open MPI and PyTorch. Flags that this script does not know go to the benchmark.
"""

import argparse

import scenario
from scenario import Comparison, Row, Run

from lpcoll.bench._flags import word


def entries(runs: list[Run]) -> list[tuple[Row, Comparison | None]]:
    """Return lpcoll's rows, each beside its float32 baseline, and then the baselines' own."""
    ours = [(comparison.ours, comparison) for comparison in scenario.comparisons(runs)]
    return [*ours, *((row, None) for row in scenario.baseline_rows(runs))]


def speeds(comparison: Comparison, runs: list[Run]) -> list[str]:
    """Return the cells that compare one of lpcoll's rows with float32, and with Gloo in bf16."""
    # Only the first run has Gloo, and a ratio holds only for rows that took turns.
    seconds = {row["name"]: row["seconds"] for row in runs[0]["rows"]}
    against_bf16 = seconds[scenario.GLOO_BF16] / seconds[comparison.ours["name"]]
    return [f"{comparison.speed:.2f}", comparison.baseline["name"], f"{against_bf16:.2f}"]


def table(by_hosts: dict[int, list[Run]]) -> str:
    """Return the times, and the interface's own byte counts."""
    lines = [
        [
            hosts,
            row["name"],
            row["algorithm_used"] or "",
            f"{row['seconds'] * 1e3:.1f}",
            f"{row['seconds_q1'] * 1e3:.1f} to {row['seconds_q3'] * 1e3:.1f}",
            *(speeds(comparison, runs) if comparison else ["", "", ""]),
            f"{row['interface_bytes'] / 2**20:.2f}",
            f"{row['error']:.1e}",
        ]
        for hosts, runs in by_hosts.items()
        for row, comparison in entries(runs)
    ]
    titles = ["Hosts", "Library", "Algorithm", "Time (ms)", "Quartiles (ms)"]
    titles += ["Speed vs float32", "Fastest in float32", "Speed vs Gloo, bf16", "MiB sent", "Error"]
    return scenario.markdown(titles, lines, labels=3)


def plot(path: str, by_hosts: dict[int, list[Run]], rate: str) -> None:
    """Draw a bar for each row, slowest first."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    link = scenario.link_in_words(rate)
    figure.suptitle(
        f"All-reduce of 32 MiB of float32 at {link}, and speed against the best in float32"
    )
    panels = figure.subplots(1, len(by_hosts), squeeze=False)[0]
    for axes, (hosts, runs) in zip(panels, by_hosts.items(), strict=True):
        ordered = sorted(entries(runs), key=lambda entry: entry[0]["seconds"])
        bars = axes.barh(
            [row["name"] for row, _ in ordered],
            [row["seconds"] * 1e3 for row, _ in ordered],
            color=["C0" if comparison else "0.65" for _, comparison in ordered],
        )
        speeds = [f"{comparison.speed:.1f}x" if comparison else "" for _, comparison in ordered]
        axes.bar_label(bars, speeds, padding=3)
        axes.set(title=f"{hosts} emulated hosts", xlabel="time (ms)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rate", type=word, default="1gbit", help="as tc spells it (%(default)s)")
    parser.add_argument("--plot", metavar="FILE")
    flags, others = parser.parse_known_args()
    common = [*scenario.sizes("32M"), "-n", "9", "--counters", "eth0"]
    common += ["--codec", "exact,bf16,int8,adaptive:bits=8,adaptive:bits=4", *others]

    by_hosts = {
        hosts: scenario.with_baselines(
            scenario.netlab(hosts, flags.rate), common, ["gloo", "gloo-bf16"]
        )
        for hosts in flags.hosts
    }
    print(table(by_hosts), scenario.machine(*by_hosts[flags.hosts[0]]), sep="\n\n")
    if flags.plot:
        plot(flags.plot, by_hosts, flags.rate)


if __name__ == "__main__":
    main()
