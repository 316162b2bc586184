"""Prints the convergence study's tables, and plots it. Fails if `auto` misses a target."""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

Runs = list[dict[str, Any]]  # one for each seed
Settings = dict[str, Runs]

TITLES = {"scratch": "From scratch", "fine-tuning": "Fine-tuning"}
CONDITIONS = {
    "scratch": "From scratch",
    "fine-tuning": "Fine-tuning",
    "large-batch": "16 times the batch",
    "many-ranks": "64 ranks",
}
BUDGET = 0.02  # auto's added variance
TOLERANCE = 0.005  # of its loss, in the tasks of TITLES
MOST_BITS = 4.5  # from scratch
_LEAST_PLOTTED = 2e-5  # added variance; less is drawn at this


def read(path: Path) -> dict[str, Settings]:
    """Give each run its `change`: its loss against that of the exact run with the same seed."""
    runs = sorted(map(json.loads, path.read_text().splitlines()), key=lambda run: run["seed"])
    exact = {(run["task"], run["seed"]): run["loss"] for run in runs if run["setting"] == "exact"}
    tasks: dict[str, Settings] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if (run["task"], run["seed"]) not in exact:
            sys.exit(f"{run['task']} has no exact run with seed {run['seed']} to compare with")
        run["change"] = run["loss"] / exact[run["task"], run["seed"]] - 1
        tasks[run["task"]][run["setting"]].append(run)
    return dict(tasks)


def average(runs: Runs, key: str) -> float:
    return float(mean(run[key] for run in runs))


def in_order(settings: Settings) -> list[tuple[str, Runs]]:
    """Sort by added variance, with the runs that do not measure it last."""

    def key(item: tuple[str, Runs]) -> tuple[bool, float, str]:
        setting, runs = item
        is_measured = "added_variance" in runs[0]
        return not is_measured, average(runs, "added_variance") if is_measured else 0, setting

    return sorted(settings.items(), key=key)


def as_code(setting: str) -> str:
    return re.sub(r"^[a-z][^\s,]*", r"`\g<0>`", setting)


def percent(runs: Runs, key: str) -> str:
    if key not in runs[0]:
        return ""
    share = average(runs, key)
    return "<0.01%" if 0 < share < 1e-4 else format(share, ".2%" if share < 0.1 else ".0%")


def print_table(title: str, header: str, alignments: str, rows: Iterable[Iterable[str]]) -> None:
    print(f"### {title}\n\n{header}\n{alignments}")
    for cells in rows:
        print("|", " | ".join(cells), "|")
    print()


def loss_rows(settings: Settings) -> Iterator[list[str]]:
    for setting, runs in in_order(settings):
        changes = [
            f"{average(runs, 'change'):+.2%}",
            ", ".join(f"{100 * run['change']:+.2f}" for run in runs),
        ]
        yield [
            as_code(setting),
            f"{average(runs, 'bits'):.2f}",
            percent(runs, "added_variance"),
            f"{average(runs, 'loss'):.4f}",
            *(["", ""] if setting == "exact" else changes),
        ]


def budget_rows(tasks: dict[str, Settings]) -> Iterator[list[str]]:
    keys = ("late_added_variance", "late_reported_added_variance", "late_worst_added_variance")
    for task, title in CONDITIONS.items():
        for setting in ("auto", "adaptive:bits=4"):
            if runs := tasks.get(task, {}).get(setting):
                yield [
                    *(title, as_code(setting), f"{average(runs, 'late_bits'):.2f}"),
                    *(percent(runs, key) for key in keys),
                    f"{average(runs, 'change'):+.2%}",
                ]


def print_tables(tasks: dict[str, Settings]) -> None:
    for task in (task for task in TITLES if task in tasks):
        header = "| Setting | Bits | Added variance | Loss | Against exact | By seed, % |"
        print_table(TITLES[task], header, "|---|--:|--:|--:|--:|---|", loss_rows(tasks[task]))
    print_table(
        "The budget, in the second half of each run",
        "| Task | Codec | Bits | Added variance | As reported | Worst tensor | Against exact |",
        "|---|---|--:|--:|--:|--:|--:|",
        budget_rows(tasks),
    )
    runs = [run for settings in tasks.values() for each in settings.values() for run in each]
    minutes = sum(run["seconds"] for run in runs) / 60
    print(f"These {len(runs)} runs took {minutes:.0f} minutes of processor time.")


def plot_task(axes: Axes, settings: Settings) -> None:
    def point(runs: Runs) -> tuple[float, float]:
        added = max(average(runs, "added_variance"), _LEAST_PLOTTED)
        return 100 * added, 100 * average(runs, "change")

    measured = {s: runs for s, runs in in_order(settings) if "added_variance" in runs[0]}
    if yardstick := [point(runs) for s, runs in measured.items() if s.startswith("exact,")]:
        label = "exact, with a smaller batch"
        axes.plot(*zip(*yardstick, strict=True), "x--", color="gray", label=label)
    codecs = {s: runs for s, runs in measured.items() if not s.startswith("exact")}
    for index, (setting, runs) in enumerate(codecs.items()):
        x, y = point(runs)
        changes = [100 * run["change"] for run in runs]
        colour = "black" if setting == "auto" else f"C{index % 10}"
        axes.plot([x, x], [min(changes), max(changes)], color=colour, linewidth=1)
        marker, size = ("*", 12) if setting == "auto" else ("os^D"[index % 4], 6)
        label = f"{setting} ({average(runs, 'bits'):.1f} bits)"
        axes.plot(x, y, marker, color=colour, markersize=size, label=label)
    axes.axvline(100 * BUDGET, color="tab:green", linestyle=":")
    axes.set_xscale("log")
    axes.set_yscale("symlog", linthresh=1)
    axes.set_yticks([t for t in (-0.5, 0, 0.5, 1, 2, 5, 10, 20) if t < axes.get_ylim()[1]])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="Added variance, %", ylabel="Validation loss above exact's, %")
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", fontsize="small")


def plot(tasks: dict[str, Settings], path: Path) -> None:
    shown = [task for task in TITLES if task in tasks]
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    for axes, task in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        axes.set_title(TITLES[task])
        plot_task(axes, tasks[task])
    figure.supxlabel(
        "Bars span the seeds. The dotted line is auto's budget. Loss is linear up to 1%. "
        f"Added variance below {_LEAST_PLOTTED:.3%} is drawn there.",
        fontsize="medium",
    )
    figure.savefig(path, dpi=100)


def missed_targets(tasks: dict[str, Settings]) -> Iterator[str]:
    for task, settings in tasks.items():
        limits = {"late_added_variance": BUDGET}
        if task in TITLES:
            limits["change"] = TOLERANCE
        if task == "scratch":
            limits["bits"] = MOST_BITS
        for key, limit in limits.items():
            if "auto" in settings and not (figure := average(settings["auto"], key)) <= limit:
                yield f"auto's {key} on {task} is {figure:.4f}, above {limit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file that run.py wrote")
    parser.add_argument("--plot", type=Path, help="where to write a picture")
    arguments = parser.parse_args()
    tasks = read(arguments.results)
    print_tables(tasks)
    if arguments.plot:
        plot(tasks, arguments.plot)
    if missed := list(missed_targets(tasks)):
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
