"""Every collective on two ranks, exact, as lpcoll's speed over that of the fastest baseline.

TCP joins two emulated hosts with no limit on the rate, which needs root. The times go to standard
error. Flags that this script does not know go to the benchmark.
"""

import argparse
import itertools
from collections.abc import Iterator

import scenario
from scenario import Comparison, Run
from size_sweep import LAYOUTS

from lpcoll.bench._collectives import COLLECTIVES
from lpcoll.bench._flags import format_size, parse_size

SIZES = ("64", "64K", "256K", "1M", "4M", "32M", "256M")
TRANSPORTS = {"host": "shared memory", "tcp": "TCP"}
TIMINGS = {"single": ("One call", ["--single-calls"]), "batch": ("Calls in a row", [])}
# Up to each size, the benchmark's flags. Each range costs another start of the ranks.
RANGES = {
    parse_size("4M"): ["-n", "15"],
    parse_size("32M"): ["-n", "9", "-w", "1"],
    float("inf"): ["-n", "3", "-w", "1"],
}
LARGEST_IN_BATCHES = parse_size("4M")  # a larger call is timed alone either way

Speeds = dict[tuple[str, int], float]  # by collective and size


def sweep(launcher: list[str], sizes: list[int], flags: list[str], backend: bool) -> Iterator[Run]:
    """Measure at these sizes, which ascend."""
    for limit, some in itertools.groupby(sizes, lambda size: min(n for n in RANGES if size <= n)):
        all_flags = [
            "--codec",
            "exact",
            "--sizes",
            ",".join(map(str, some)),
            *RANGES[limit],
            *flags,
        ]
        if backend:
            yield scenario.benchmark(
                launcher, ["--compare", f"gloo,{scenario.BACKEND}", *all_flags]
            )
        else:
            yield from scenario.with_baselines(launcher, all_flags)


def speeds_of(comparisons: list[Comparison]) -> Speeds:
    """Return lpcoll's speed in each case."""
    return {(each.ours["collective"], each.ours["bytes"]): each.speed for each in comparisons}


def table(title: str, sizes: list[int], repeats: list[list[Speeds]]) -> str:
    """Return a line for each collective and repeat. A cell has a speed for each layout."""
    collectives = dict.fromkeys(name for name, _ in repeats[0][0])
    lines = [
        [
            f"`{name}`, run {number}" if len(repeats) > 1 else f"`{name}`",
            *(" / ".join(marked(speeds[name, size]) for speeds in layouts) for size in sizes),
        ]
        for name in collectives
        for number, layouts in enumerate(repeats, 1)
    ]
    return scenario.markdown([title, *map(format_size, sizes)], lines)


def marked(speed: float) -> str:
    """Write a speed, in bold if it is a loss."""
    return f"**{speed:.2f}**" if round(speed, 2) < 1 else f"{speed:.2f}"


def main() -> None:
    """Run the scenario and print its tables."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--collectives", nargs="+", choices=COLLECTIVES, default=list(COLLECTIVES))
    add("--layouts", nargs="+", choices=LAYOUTS, default=list(TRANSPORTS))
    add("--sizes", nargs="+", type=parse_size, default=list(map(parse_size, SIZES)), metavar="SIZE")
    add("--timings", nargs="+", choices=TIMINGS, default=list(TIMINGS))
    add("--runs", type=int, default=1, metavar="N", help="measure N times, and show each")
    add("--backend", action="store_true", help="lpcoll's backend for PyTorch over Gloo instead")
    flags, others = parser.parse_known_args()
    if flags.runs < 1:
        parser.error("--runs is 1 or more")
    if any(size % 8 for size in flags.sizes):
        parser.error("each size must be a multiple of 8: two equal slices of float32")

    ours = scenario.BACKEND if flags.backend else "lpcoll"
    everything: list[Run] = []
    for timing in flags.timings:
        title, timing_flags = TIMINGS[timing]
        sizes = sorted(set(flags.sizes))
        if timing == "batch" and "single" in flags.timings:
            sizes = [size for size in sizes if size <= LARGEST_IN_BATCHES]
        if not sizes:
            continue
        common = ["--collective", ",".join(flags.collectives), *timing_flags, *others]
        repeats: list[list[Speeds]] = [[] for _ in range(flags.runs)]
        for layouts, layout in itertools.product(repeats, flags.layouts):
            launcher = LAYOUTS[layout][1]
            if flags.backend and layout == "host":  # as under torchrun: both have several threads
                launcher = [*launcher, "--bind-to", "none"]
            runs = list(sweep(launcher, sizes, common, flags.backend))
            layouts.append(speeds_of(scenario.comparisons(runs, ours)))
            everything += runs
        print(table(title, sizes, repeats), end="\n\n", flush=True)
    places = " / ".join(TRANSPORTS[layout] for layout in flags.layouts)
    print(f"Each cell: {places}. Bold is slower than the baseline. {scenario.machine(*everything)}")


if __name__ == "__main__":
    main()
