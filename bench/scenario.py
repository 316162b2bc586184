"""What the scripts behind the published figures share: launching, baselines, and Markdown."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lpcoll.bench._flags import format_size

ROOT = Path(__file__).resolve().parent.parent
OPEN_MPI_ANYWHERE = dict(
    line.split("=") for line in (ROOT / "tools/open-mpi-anywhere.env").read_text().split()
)

GLOO_BF16 = "Gloo, bf16"
BACKEND = "lpcoll-torch"

_CASE = ("collective", "bytes", "codec", "algorithm", "transport", "threads", "rails")

Row = dict[str, Any]
Run = dict[str, Any]  # the benchmark's JSON


def mpirun(ranks: int, *options: str) -> list[str]:
    """Return a launcher for ranks on this host."""
    return ["mpirun", "-n", str(ranks), *options]


def netlab(hosts: int, link: str, ranks_each: int = 1, rails: int = 1) -> list[str]:
    """Return a launcher for emulated hosts, with a link such as 200mbit:100ms. It needs root."""
    return [
        "env",
        f"SLOTS={ranks_each}",
        f"RAILS={rails}",
        str(ROOT / "tools/netlab"),
        str(hosts),
        link,
    ]


def shape_own_link(megabits: int) -> None:
    """From a rank under `netlab`, give its host's link another rate, in both directions."""
    lab, _, host = subprocess.check_output(["ip", "netns", "identify"], text=True).partition("-")
    shape = ["root", "tbf", "rate", f"{megabits}mbit", "burst", "128kb", "limit", "16mb"]
    for namespace, interface in (
        (f"{lab}-{int(host)}", "eth0"),
        (f"{lab}-hub", f"port{int(host)}-0"),
    ):
        subprocess.run(
            ["tc", "-n", namespace, "qdisc", "change", "dev", interface, *shape], check=True
        )


def sizes(smallest: str, largest: str | None = None, factor: int = 2) -> list[str]:
    """Return the benchmark's flags for one size, or for a range."""
    return ["-b", smallest, "-e", largest or smallest, "-f", str(factor)]


def benchmark(launcher: Sequence[str], flags: Sequence[str]) -> Run:
    """Run the benchmark and return its JSON. Its own table goes to standard error."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        command = [*launcher, sys.executable, "-m", "lpcoll.bench", "--json", str(results), *flags]
        # The idle threads of BLAS and OpenMP spin, and would take the cores from the ranks.
        environment = os.environ | OPEN_MPI_ANYWHERE | {"PATH": path, "OMP_NUM_THREADS": "1"}
        status = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr
        ).returncode
        if status != 0:
            sys.exit(f"the benchmark failed with status {status}")
        run: Run = json.loads(results.read_text())
    for row in run["rows"]:
        row["name"] = _name(row, run["peers"])
    return run


def _name(row: Row, versions: dict[str, str]) -> str:
    if row["library"] == "mpi":
        return re.split(r" v?\d| Version", versions["mpi"])[0]
    gloo = {"gloo": "Gloo", "gloo-bf16": GLOO_BF16}
    return gloo.get(row["library"], f"lpcoll {row['codec']}")


def with_baselines(
    launcher: Sequence[str], flags: Sequence[str], gloo: Sequence[str] = ("gloo",)
) -> list[Run]:
    """Run against the system's MPI and Gloo, and again against MPICH: a process has one MPI."""
    return [
        benchmark(launcher, ["--compare", ",".join(["mpi", *gloo]), *flags]),
        benchmark([str(ROOT / "tools/with-mpich"), *launcher], ["--compare", "mpi", *flags]),
    ]


@dataclass(frozen=True)
class Comparison:
    """One of lpcoll's rows, and the fastest float32 baseline that took turns with it."""

    ours: Row
    baseline: Row

    @property
    def speed(self) -> float:
        """Return how many times as fast as the baseline lpcoll was."""
        return float(self.baseline["seconds"] / self.ours["seconds"])


def comparisons(runs: Iterable[Run], library: str = "lpcoll") -> list[Comparison]:
    """Return each of lpcoll's cases once, beside the baseline that it did worst against."""
    cases: dict[tuple[object, ...], list[Comparison]] = {}
    for run in runs:
        baselines = [row for row in baseline_rows([run]) if row["codec"] == "exact"]
        for row in (row for row in run["rows"] if row["library"] == library):
            alike = [each for each in baselines if _call(each) == _call(row)]
            case = tuple(row[key] for key in _CASE)
            cases.setdefault(case, []).extend(Comparison(row, each) for each in alike)
    return [min(found, key=lambda comparison: comparison.speed) for found in cases.values()]


def _call(row: Row) -> tuple[str, int]:
    return row["collective"], row["bytes"]


def baseline_rows(runs: Iterable[Run]) -> list[Row]:
    """Return the rows that are not lpcoll's."""
    return [row for run in runs for row in run["rows"] if row["library"] not in ("lpcoll", BACKEND)]


def machine(*runs: Run) -> str:
    """Return a sentence on the hardware and the baselines' versions."""
    return measured_on(version for run in runs for version in run["peers"].values())


def measured_on(baselines: Iterable[str]) -> str:
    """Return that sentence for these versions."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    )
    versions = [re.sub(r" Version:\s*", " ", version) for version in baselines]
    return "; ".join([f"Measured on {processor}", *dict.fromkeys(versions)]) + "."


def markdown(titles: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """Return a table. The columns after the first `labels` hold numbers, set on the right."""
    rule = ["---"] * labels + ["---:"] * (len(titles) - labels)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [titles, rule, *rows])


def link_in_words(link: str) -> str:
    """Write 200mbit:100ms as "200 Mbit/s, 100 ms"."""
    for unit, words in (("gbit", " Gbit/s"), ("mbit", " Mbit/s"), (":", ", "), ("ms", " ms")):
        link = link.replace(unit, words)
    return link


def comparison_table(runs: Iterable[Run]) -> str:
    """Return a table of lpcoll's cases, each beside its baseline."""
    lines = [
        [
            format_size(comparison.ours["bytes"]),
            f"`{comparison.ours['codec']}`",
            comparison.ours["algorithm_used"],
            comparison.baseline["name"],
            *(f"{row['seconds'] * 1e6:,.1f}" for row in (comparison.ours, comparison.baseline)),
            f"{comparison.speed:.2f}",
        ]
        for comparison in comparisons(runs)
    ]
    titles = ["Bytes", "Codec", "Algorithm", "Baseline", "lpcoll (µs)", "Baseline (µs)"]
    return markdown([*titles, "Speed vs baseline"], lines, labels=4)
