"""The table of what codecs do to each parameter."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, overload


class ReportRow(NamedTuple):
    """One parameter of a `Report`. A figure that is not known is NaN.

    Attributes:
        name: the parameter's.
        values: how many it has.
        codec: of its gradient, in the latest step. Under `auto`, the one that was chosen. It is
            empty if only the weights are sent, as for a frozen parameter.
        bits: that this codec sends for each value.
        error: the norm of the averaged gradient's error, over that of the gradient.
        added_variance: the squared error, over the variance that sampling leaves in the averaged
            gradient. One rank cannot know it. Where ranks hold the same data, that variance counts
            as the least that could be measured.
        weight_codec: of its weights, or None if lpcoll does not send them.
        weight_bits: that this codec sends for each value.
        weight_error: the norm of the gathered weights' error, over that of the weights.
    """

    name: str
    values: int
    codec: str
    bits: float
    error: float
    added_variance: float
    weight_codec: str | None = None
    weight_bits: float = math.nan
    weight_error: float = math.nan


class Report(Sequence[ReportRow]):
    """A row for each parameter, by position or by name. It prints as a table.

    Errors and variances are running averages over about eight steps. The totals are means over all
    values that are sent, of the rows in which the figure is known.
    """

    def __init__(self, rows: Iterable[ReportRow]) -> None:
        self._rows = list(rows)

    @property
    def bits(self) -> float:
        """The gradients' bits for each value, exact parameters included."""
        return self._mean("bits")

    @property
    def error(self) -> float:
        """The gradients' relative error."""
        return self._mean("error")

    @property
    def added_variance(self) -> float:
        """The gradients' added variance."""
        return self._mean("added_variance")

    def _mean(self, field: str) -> float:
        of_weights = field.startswith("weight")
        rows = [row for row in self._rows if (row.weight_codec if of_weights else row.codec)]
        figures = [getattr(row, field) for row in rows]
        if field.endswith("bits") and any(map(math.isnan, figures)):
            return math.nan  # the known ones are those of exact parameters
        return mean_by_values([row.values for row in rows], figures)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[ReportRow]:
        return iter(self._rows)

    def __contains__(self, item: object) -> bool:
        return any(item in (row.name, row) for row in self._rows)

    @overload
    def __getitem__(self, key: int | str) -> ReportRow: ...
    @overload
    def __getitem__(self, key: slice) -> "Report": ...
    def __getitem__(self, key: int | str | slice) -> "ReportRow | Report":
        if isinstance(key, str):
            return {row.name: row for row in self._rows}[key]
        return Report(self._rows[key]) if isinstance(key, slice) else self._rows[key]

    def __eq__(self, other: object) -> bool:
        # By their text, in which one NaN is as good as another.
        return isinstance(other, Report) and repr(self._rows) == repr(other._rows)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        total = ReportRow(
            "total",
            sum(row.values for row in self._rows),
            "",
            *(self.bits, self.error, self.added_variance),
            *("", self._mean("weight_bits"), self._mean("weight_error")),
        )
        header = ["parameter", "values", "bits", "error", "added variance"]
        if any(row.weight_codec for row in self._rows):
            header += ["weight bits", "weight error"]
        lines = [[*header, "codec"]]
        lines += [[*_cells(row)[: len(header)], row.codec] for row in (*self._rows, total)]
        room = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(room[0]), *map(str.rjust, figures, room[1:]), codec]).rstrip()
            for name, *figures, codec in lines
        )


def mean_by_values(values: Sequence[int], figures: Sequence[float]) -> float:
    """Return the mean of the figures that are known, for parameters of so many values."""
    known = [(n, x) for n, x in zip(values, figures, strict=True) if not math.isnan(x)]
    if len(known) < len(figures) and not any(x for _, x in known):
        return math.nan  # the exact parameters alone would say that all is well
    return math.fsum([n * x for n, x in known]) / max(sum([n for n, _ in known]), 1)


def _cells(row: ReportRow) -> list[str]:
    return [
        *(row.name, f"{row.values:,}", _cell(row.bits, ".2f")),
        *(_cell(row.error, ".2%"), _cell(row.added_variance, ".2%")),
        *(_cell(row.weight_bits, ".2f"), _cell(row.weight_error, ".2%")),
    ]


def _cell(figure: float, form: str) -> str:
    if math.isnan(figure):
        return "-"
    return "<0.01%" if 0 < figure < 1e-4 else format(figure, form)
