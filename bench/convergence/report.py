"""Prints the convergence study's tables, and plots it. Fails if a codec misses its target."""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

Runs = dict[int, dict[str, Any]]  # by seed
Settings = dict[str, Runs]

TITLES = {"cnn": "CNN, SGD", "transformer": "Transformer, AdamW"}
# These must end within TOLERANCE of exact's mean loss, or within its spread over seeds.
TARGETS = ("adaptive:bits=8", "adaptive:bits=4 + feedback")
TOLERANCE = 0.005


def read(path: Path) -> dict[str, Settings]:
    tasks: dict[str, Settings] = defaultdict(lambda: defaultdict(dict))
    for run in map(json.loads, path.read_text().splitlines()):
        tasks[run["task"]][run["setting"]][run["seed"]] = run
    for task, settings in tasks.items():
        if any(runs.keys() != settings.get("exact", {}).keys() for runs in settings.values()):
            sys.exit(f"every setting of {task} must have run with the same seeds as exact")
    return tasks


def average(runs: Runs, key: str) -> float:
    return float(mean(run[key] for run in runs.values()))


def spread(runs: Runs) -> float:
    losses: list[float] = [run["loss"] for run in runs.values()]
    return max(losses) - min(losses)


def changes(runs: Runs, exact: Runs) -> list[float]:
    """Return each seed's loss in percent above that of the exact run with the same seed."""
    return [100 * (runs[seed]["loss"] / exact[seed]["loss"] - 1) for seed in exact]


def print_table(task: str, settings: Settings) -> None:
    exact = settings["exact"]
    print(f"### {TITLES[task]}\n")
    print("| Setting | kB a step | Loss | Spread | Against exact | By seed, % | Accuracy |")
    print("|---|--:|--:|--:|--:|---|--:|")
    for setting, runs in settings.items():
        cells = (
            re.sub(r"^[a-z]\S*", r"`\g<0>`", setting),  # codecs are set as code
            f"{average(runs, 'bytes_per_step') / 1000:.0f}",
            f"{average(runs, 'loss'):.4f}",
            f"{spread(runs):.4f}",
            f"{average(runs, 'loss') / average(exact, 'loss') - 1:+.2%}"
            if runs is not exact
            else "",
            ", ".join(f"{change:+.2f}" for change in changes(runs, exact) if runs is not exact),
            f"{average(runs, 'accuracy'):.1%}",
        )
        print("|", " | ".join(cells), "|")
    print()


def plot(tasks: dict[str, Settings], path: Path) -> None:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    panels = figure.subplots(1, len(tasks), squeeze=False)[0]
    for axes, (task, settings) in zip(panels, tasks.items(), strict=True):
        exact = settings["exact"]
        labels = []
        for row, setting in enumerate(name for name in settings if name != "exact"):
            runs = settings[setting]
            colour = "tab:gray" if setting.startswith("PyTorch") else "tab:blue"
            axes.plot(changes(runs, exact), [row] * len(runs), "o-", color=colour, alpha=0.7)
            share = average(runs, "bytes_per_step") / average(exact, "bytes_per_step")
            labels.append(f"{setting} ({share:.0%})")
        axes.axvspan(-100 * TOLERANCE, 100 * TOLERANCE, color="tab:green", alpha=0.2, linewidth=0)
        axes.set_yticks(range(len(labels)), labels)
        axes.invert_yaxis()
        axes.grid(alpha=0.25)
        axes.set(title=TITLES[task], xlabel="Validation loss above exact's, %")
    figure.supxlabel(
        f"One dot a seed. The band is ±{TOLERANCE:.1%}. In brackets: bytes, against exact's.",
        fontsize="medium",
    )
    figure.savefig(path, dpi=100)


def missed_targets(settings: Settings) -> list[str]:
    exact = average(settings["exact"], "loss")
    limit = exact + max(TOLERANCE * exact, spread(settings["exact"]))
    return [t for t in TARGETS if t in settings and not average(settings[t], "loss") <= limit]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file that run.py wrote")
    parser.add_argument("--plot", type=Path, help="where to write a picture")
    arguments = parser.parse_args()
    tasks = read(arguments.results)
    for task, settings in tasks.items():
        print_table(task, settings)
    if arguments.plot:
        plot(tasks, arguments.plot)
    if missed := [f"{t} on {task}" for task in tasks for t in missed_targets(tasks[task])]:
        sys.exit(f"missed the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
