"""The timing tables and their plot."""

from collections.abc import Sequence

from lpcoll.bench._flags import format_size
from lpcoll.bench._output import Table
from lpcoll.bench._timing import Row

COUNTS = ("threads", "rails")  # each has a column if its flag is given


class SpeedTable:
    """One line for each row, with its speed as a multiple of each baseline's."""

    def __init__(
        self,
        codecs: Sequence[str],
        transports: Sequence[str],
        baselines: Sequence[str],
        counters: str | None,
        counts: Sequence[str],
    ) -> None:
        self._counts = counts
        self._baselines = baselines
        self._counters = counters
        self._table = Table(
            [
                ("size", ">8"),
                ("codec", f"<{max(map(len, [*codecs, *baselines]))}"),
                ("algorithm", "<12"),
                ("transport", f"<{max(map(len, transports))}"),
                *((name, ">0") for name in counts),
                ("time (us)", ">11"),
                ("IQR", ">4"),
                ("algbw (GB/s)", ">0"),
                ("busbw (GB/s)", ">0"),
                ("bits", ">5"),
                ("error", ">7"),
                *([(f"{counters} bytes", ">11")] if counters else []),
                *((f"vs {baseline}", ">7") for baseline in baselines),
                ("check", "<0"),
            ]
        )

    def print(self, rows: Sequence[Row]) -> None:
        """Print the rows of one size."""
        seconds = {row.library: row.seconds for row in rows}
        for row in rows:
            self._table.print(
                [
                    format_size(row.bytes),
                    _name(row),
                    row.algorithm_used,
                    row.transport_used,
                    *(getattr(row, name) for name in self._counts),
                    f"{row.seconds * 1e6:.1f}",
                    _spread(row),
                    f"{row.algbw / 1e9:.3f}",
                    f"{row.busbw / 1e9:.3f}",
                    f"{row.bits_per_value:.2f}",
                    f"{row.error:.1e}",
                    *([row.interface_bytes] if self._counters else []),
                    *(f"{seconds[baseline] / row.seconds:.2f}x" for baseline in self._baselines),
                    f"WRONG: {row.fault}" if row.fault else "ok",
                ]
            )


def print_transports(rows: Sequence[Row], transports: Sequence[str]) -> None:
    """Print the transports side by side, each with its speed as a multiple of the first's."""
    counts = [name for name in COUNTS if any(getattr(row, name) for row in rows)]
    cases: dict[tuple[str | int | None, ...], dict[str, float]] = {}
    for row in rows:
        if row.transport is not None:
            case = (
                format_size(row.bytes),
                row.codec,
                row.algorithm,
                *(getattr(row, n) for n in counts),
            )
            cases.setdefault(case, {})[row.transport] = row.seconds
    print()
    table = Table(
        [
            ("size", ">8"),
            ("codec", f"<{max(len(row.codec) for row in rows)}"),
            ("algorithm", "<12"),
            *((name, ">0") for name in counts),
            *((f"{transport} (us)", ">11") for transport in transports),
            *((f"{transport} vs {transports[0]}", ">0") for transport in transports[1:]),
        ]
    )
    for case_cells, by_transport in cases.items():
        first, *others = times = [*map(by_transport.get, transports)]  # one may lack a case
        microseconds = [seconds and f"{seconds * 1e6:.1f}" for seconds in times]
        ratios = [first and seconds and f"{first / seconds:.2f}x" for seconds in others]
        table.print([*case_cells, *microseconds, *ratios])


def plot(path: str, rows: Sequence[Row], title: str) -> None:
    """Draw bandwidth against size or, for a single size, a bar for each case."""
    from matplotlib.figure import Figure

    ours = [row for row in rows if row.library == "lpcoll"]
    labels = {"algorithm": "{}", "transport": "{}"} | {name: f"{name}={{}}" for name in COUNTS}
    varied = [field for field in labels if len({getattr(row, field) for row in ours}) > 1]
    several = len({row.collective for row in rows}) > 1
    lines: dict[str, list[Row]] = {}
    for row in rows:
        details = [labels[field].format(getattr(row, field)) for field in varied if row in ours]
        collective = [row.collective] if several else []
        lines.setdefault(", ".join([*collective, _name(row), *details]), []).append(row)

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title)
    sizes = sorted({row.bytes for row in rows})
    if len(sizes) == 1:
        colors = ["C0" if row.library == "lpcoll" else "0.6" for row in rows]
        bars = axes.barh(list(lines), [row.seconds * 1e3 for row in rows], color=colors)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.invert_yaxis()
        axes.set_xlabel(f"time for {format_size(sizes[0])} (ms)")
    else:
        for label, line in lines.items():
            style = "o-" if line[0].library == "lpcoll" else "x--"
            axes.plot([r.bytes for r in line], [r.algbw / 1e9 for r in line], style, label=label)
        axes.set_xscale("log", base=2)
        ticks = [size for size in sizes if size][:: 1 + len(sizes) // 12]
        axes.set_xticks(ticks, [format_size(size) for size in ticks])
        axes.set(xlabel="size (bytes)", ylabel="algbw (GB/s)", ylim=(0, None))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)


def _spread(row: Row) -> str | None:
    """One iteration has none to show."""
    return f"{(row.seconds_q3 - row.seconds_q1) / row.seconds:.0%}" if row.iterations > 1 else None


def _name(row: Row) -> str:
    return row.codec if row.library == "lpcoll" else row.library
