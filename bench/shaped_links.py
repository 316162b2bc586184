"""32 MiB between emulated hosts on shaped links, against MPI and Gloo.

Needs root, Open MPI and PyTorch. Flags that this script does not know go to the benchmark.
"""

import argparse

import scenario
from scenario import Row

SIZE = 32 << 20


def table(runs: dict[int, list[Row]]) -> str:
    """Return the times, and the interface's own byte counts as a share of exact's."""
    lines = []
    for hosts, rows in runs.items():
        peer = scenario.peer_seconds(rows, SIZE)
        exact_bytes = rows[0]["interface_bytes"]
        lines += [
            [
                hosts,
                scenario.name(row),
                row["algorithm_used"] or "",
                f"{row['seconds'] * 1e3:.1f}",
                f"{peer / row['seconds']:.2f}",
                f"{row['interface_bytes'] / 2**20:.2f}",
                f"{row['interface_bytes'] / exact_bytes:.3f}",
                f"{row['error']:.1e}",
            ]
            for row in rows
        ]
    titles = ["Hosts", "Contender", "Algorithm", "Time (ms)", "Speed vs the faster peer"]
    return scenario.markdown([*titles, "MiB sent", "vs exact", "Error"], lines, labels=3)


def plot(path: str, runs: dict[int, list[Row]], rate: str) -> None:
    """Draw a bar for each contender, slowest first."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    speed = rate.replace("gbit", " Gbit/s").replace("mbit", " Mbit/s")
    figure.suptitle(
        f"All-reduce of 32 MiB of float32 at {speed}, and speed against the faster peer"
    )
    panels = figure.subplots(1, len(runs), squeeze=False)[0]
    for axes, (hosts, rows) in zip(panels, runs.items(), strict=True):
        peer = scenario.peer_seconds(rows, SIZE)
        ordered = sorted(rows, key=lambda row: row["seconds"])
        bars = axes.barh(
            [scenario.name(row) for row in ordered],
            [row["seconds"] * 1e3 for row in ordered],
            color=["C0" if row["library"] == "lpcoll" else "0.65" for row in ordered],
        )
        axes.bar_label(bars, [f"{peer / row['seconds']:.1f}x" for row in ordered], padding=3)
        axes.set(title=f"{hosts} emulated hosts", xlabel="time (ms)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rate", default="1gbit", help="as tc spells it (%(default)s)")
    parser.add_argument("--lossy", default="int8,adaptive:bits=4", help="codecs (%(default)s)")
    parser.add_argument("--plot", metavar="FILE")
    flags, others = parser.parse_known_args()
    common = ["-b", str(SIZE), "-e", str(SIZE), "-n", "11", "--codec", f"exact,{flags.lossy}"]
    common += ["--compare", "mpi,gloo,gloo-bf16", "--counters", "eth0", *others]

    runs = {}
    for hosts in flags.hosts:
        run = scenario.benchmark(scenario.netlab(hosts, flags.rate), common)
        runs[hosts] = run["rows"]
    print(table(runs), scenario.machine(run), sep="\n\n")
    if flags.plot:
        plot(flags.plot, runs, flags.rate)


if __name__ == "__main__":
    main()
