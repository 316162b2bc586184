"""Tables on the terminal, and the files that --json and --plot name."""

import importlib.util
import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lpcoll
from lpcoll.bench._flags import UsageError

JSON_FORMAT = 1
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Table:
    """Columns of fixed width, so that rows can appear as they finish.

    Each column is a title and a format such as "<8" (on the left, 8 wide) or ">10".
    """

    def __init__(self, columns: Sequence[tuple[str, str]]) -> None:
        self._formats = [f"{spec[0]}{max(int(spec[1:]), len(title))}" for title, spec in columns]
        self.print(title for title, _ in columns)

    def print(self, cells: Iterable[object]) -> None:
        """Print a row, with a dash for None."""
        texts = ("-" if cell is None else str(cell) for cell in cells)
        padded = (format(*pair) for pair in zip(texts, self._formats, strict=True))
        print("  ".join(padded).rstrip(), flush=True)


def check_destinations(
    json_path: str | None, plot_path: str | None, sources: Sequence[str | None]
) -> None:
    """Refuse now what would fail only after the run. Existing files are left as they are."""
    for flag, name in (("--json", json_path), ("--plot", plot_path)):
        if name is None:
            continue
        path = Path(name)
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"{flag} {name}: name a file in a folder that exists")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"{flag} {name}: no permission to write there")
        others = (*sources, plot_path if flag == "--json" else None)
        if any(other and path.resolve() == Path(other).resolve() for other in others):
            raise UsageError(f"{flag} {name}: another flag names the same file")
    if plot_path is not None:
        if not plot_path.lower().endswith(_PLOT_SUFFIXES):
            raise UsageError(f"--plot {plot_path}: end the name in {', '.join(_PLOT_SUFFIXES)}")
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("--plot needs Matplotlib (`pip install matplotlib`)")


def save_json(path: str, description: dict[str, Any], rows: Iterable[Any]) -> None:
    """Save a run. JSON has no Inf or NaN, so those become null."""
    plain = [{key: _finite(value) for key, value in asdict(row).items()} for row in rows]
    document = {"format": JSON_FORMAT, "lpcoll": lpcoll.__version__, **description, "rows": plain}
    try:
        Path(path).write_text(json.dumps(document, indent=1) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
