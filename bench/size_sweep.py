"""Two ranks at 8 bytes and from 4 KiB to 256 MiB, over TCP and on one host, against the baselines.

TCP joins two emulated hosts with no limit on the rate, which needs root. Flags that this script
does not know go to the benchmark.
"""

import argparse

import scenario
from scenario import Run

from lpcoll.bench._flags import format_size, parse_size

LAYOUTS = {
    "tcp": ("Over TCP", scenario.netlab(2, "none")),
    "host": ("On one host", scenario.mpirun(2)),
}
# From, to, and iterations. Checking a large result takes much longer than making it.
RANGES = (("8", "8", 41), ("4K", "2M", 31), ("4M", "32M", 15), ("64M", "256M", 5))


def sweep(launcher: list[str], smallest: int, largest: int, others: list[str]) -> list[Run]:
    """Measure at every size from `smallest` to `largest`."""
    runs = []
    for start, stop, iterations in RANGES:
        low, high = max(parse_size(start), smallest), min(parse_size(stop), largest)
        if low <= high:
            flags = [*scenario.sizes(str(low), str(high)), "-n", str(iterations)]
            runs += scenario.with_baselines(launcher, [*flags, "--codec", "exact,int8", *others])
    return runs


def by_codec(runs: list[Run]) -> dict[str, list[scenario.Comparison]]:
    """Return each codec's comparisons, smallest size first."""
    codecs: dict[str, list[scenario.Comparison]] = {}
    for comparison in scenario.comparisons(runs):
        codecs.setdefault(comparison.ours["codec"], []).append(comparison)
    return codecs


def table(title: str, runs: list[Run]) -> str:
    """Return a line for each size: the first codec's times, and every codec's speed."""
    codecs = by_codec(runs)
    lines = [
        [
            format_size(first.ours["bytes"]),
            first.ours["algorithm_used"],
            first.baseline["name"],
            *(f"{row['seconds'] * 1e6:,.1f}" for row in (first.baseline, first.ours)),
            *(f"{comparison.speed:.2f}" for comparison in (first, *rest)),
        ]
        for first, *rest in zip(*codecs.values(), strict=True)
    ]
    titles = [title, "Algorithm", "Baseline", "Baseline (µs)", f"`{next(iter(codecs))}` (µs)"]
    titles += [f"`{codec}` speed vs baseline" for codec in codecs]
    return scenario.markdown(titles, lines, labels=3)


def plot(path: str, sweeps: dict[str, list[Run]]) -> None:
    """Draw each codec's speed against the size."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.7), layout="constrained")
    panels = figure.subplots(1, len(sweeps), squeeze=False, sharey=True)[0]
    for axes, (title, runs) in zip(panels, sweeps.items(), strict=True):
        for codec, comparisons in by_codec(runs).items():
            sizes = [comparison.ours["bytes"] for comparison in comparisons]
            speeds = [comparison.speed for comparison in comparisons]
            axes.plot(speeds, "o-", markersize=4, label=codec)
        ticks = sorted({0, *range(len(sizes) - 1, 0, -4)})
        axes.set_xticks(ticks, [format_size(sizes[tick]) for tick in ticks])
        axes.set(title=f"{title}, 2 ranks", xlabel="bytes of float32")
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:.3g}x")
        axes.axhline(1, color="0.3", linewidth=1)
        axes.grid(alpha=0.3)
    limits = panels[0].get_ylim()
    for axes in panels:
        axes.axhspan(limits[0], 1, color="0.92", zorder=0, label="slower than the baseline")
    panels[0].set(ylabel="speed against the best baseline", ylim=limits)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(legend[0]), frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    """Run the scenario and print its tables."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("-b", dest="smallest", type=parse_size, default="8", metavar="SIZE")
    parser.add_argument("-e", dest="largest", type=parse_size, default="256M", metavar="SIZE")
    parser.add_argument("--plot", metavar="FILE")
    flags, others = parser.parse_known_args()

    sweeps = {
        title: sweep(launcher, flags.smallest, flags.largest, others)
        for title, launcher in (LAYOUTS[name] for name in flags.layouts)
    }
    runs = [run for runs in sweeps.values() for run in runs]
    if not runs:
        parser.error("there is no size from -b to -e: the sweep has 8, and 4K to 256M")
    print(*(table(*entry) for entry in sweeps.items()), scenario.machine(*runs), sep="\n\n")
    if flags.plot:
        plot(flags.plot, sweeps)


if __name__ == "__main__":
    main()
