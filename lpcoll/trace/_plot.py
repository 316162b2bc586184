"""A picture of a job: its ranks over time, and the speeds of its links."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lpcoll.trace._files import Process, Span
from lpcoll.trace._job import Job
from lpcoll.trace._links import link_rates

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLORS = {
    "outside calls": "#e3e3e3",
    "wait": "#d55e00",
    "codec": "#009e73",
    "transfer": "#0072b2",
    "unfinished or failed": "#000000",
}
_MOST_CALLS = 60  # of a rank, or they could not be told apart
_MOST_LABELS = 32


def _pieces(span: Span) -> list[tuple[str, float, float]]:
    if not span.succeeded:
        return [("unfinished or failed", span.start, span.end)]
    if "tag" in span.args:
        return [("wait", span.end - span.seconds("wait"), span.end)]
    return [(phase.name, phase.start, phase.end) for phase in span.phases if phase.name in _COLORS]


def _window(job: Job) -> tuple[float, float]:
    """Return the time of the last calls of the busiest communicator."""
    trace = max(job.traces, key=lambda trace: sum(span.end - span.start for span in trace.spans()))
    starts = sorted(span.start for span in trace.spans())
    start = job.time(trace.process, starts[-_MOST_CALLS]) if len(starts) > _MOST_CALLS else 0.0
    return start, max(job.seconds, start + 1e-6)


def _label(axes: "Axes", axis: str, labels: list[str]) -> None:
    step = -(-len(labels) // _MOST_LABELS)
    getattr(axes, f"set_{axis}ticks")(range(0, len(labels), step), labels[::step])


def _draw_ranks(axes: "Axes", job: Job) -> None:
    from matplotlib.patches import Patch

    first, last = _window(job)
    rows = {process: row for row, process in enumerate(job.processes)}
    bars: dict[tuple[str, Process], list[tuple[float, float]]] = defaultdict(list)
    for trace in job.traces:
        pieces = [piece for span in trace.spans() for piece in _pieces(span)]
        starts = job.times(trace.process, [start for _, start, _ in pieces])
        for (name, start, end), at in zip(pieces, starts, strict=True):
            if at + end - start >= first:
                bars[name, trace.process].append((at, max(end - start, (last - first) / 2000)))
    for process, row in rows.items():
        bars["outside calls", process] = [(first, last - first)]
        for name, color in _COLORS.items():
            axes.broken_barh(bars[name, process], (row - 0.4, 0.8), color=color, linewidth=0)
    _label(axes, "y", [job.name(process) for process in job.processes])
    axes.set(xlim=(first, last), ylim=(len(rows) - 0.5, -0.5), xlabel="seconds")
    axes.set_title("The ranks over time")
    drawn = {name for (name, _), each in bars.items() if each}
    handles = [Patch(color=color, label=name) for name, color in _COLORS.items() if name in drawn]
    axes.legend(
        handles=handles, ncols=5, loc="upper center", bbox_to_anchor=(0.5, -0.14), frameon=False
    )


def _draw_links(axes: "Axes", job: Job) -> None:
    from matplotlib.colors import LogNorm

    index = {process: row for row, process in enumerate(job.processes)}
    matrix = np.full((len(index), len(index)), np.nan)
    for (sender, receiver), rate in link_rates(job).items():
        matrix[index[sender], index[receiver]] = max(rate, 1e3) / 1e6
    labels = [job.rank_of(process).removeprefix("rank ") for process in job.processes]
    if np.isnan(matrix).all():
        axes.imshow(matrix)
        axes.text(0.5, 0.5, "No call was large\nenough", ha="center", transform=axes.transAxes)
    else:
        # A scale of at least ten to one keeps noise from looking like a slow link.
        most = np.nanmax(matrix)
        image = axes.imshow(matrix, norm=LogNorm(min(np.nanmin(matrix), most / 10), most))
        axes.figure.colorbar(image, ax=axes, label="Mbit/s", shrink=0.8)
    _label(axes, "x", labels)
    _label(axes, "y", labels)
    axes.set(title="The links' speeds", xlabel="receiver", ylabel="sender")


def plot(job: Job, path: Path) -> None:
    """Save the picture, in the format that the name ends in."""
    from matplotlib.figure import Figure

    height = min(3.2 + 0.12 * len(job.processes), 9)
    figure = Figure(figsize=(8 + height, height), layout="constrained")
    ranks, links = figure.subplots(1, 2, width_ratios=[8, height])
    _draw_ranks(ranks, job)
    _draw_links(links, job)
    figure.savefig(path, dpi=110)
