"""What the scripts behind the published figures share: launching, and Markdown."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lpcoll.bench._flags import format_size

ROOT = Path(__file__).resolve().parent.parent
FLOAT32_PEERS = ("mpi", "gloo")

# Lets Open MPI 4 and 5 run as root and with more ranks than cores. Other MPIs ignore it.
OPEN_MPI_ANYWHERE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

Row = dict[str, Any]


def mpirun(ranks: int) -> list[str]:
    """Return a launcher for ranks on this host."""
    return ["mpirun", "-n", str(ranks)]


def netlab(hosts: int, rate: str) -> list[str]:
    """Return a launcher for one rank on each of so many emulated hosts. It needs root."""
    return [str(ROOT / "tools/netlab"), str(hosts), rate]


def benchmark(launcher: Sequence[str], flags: Sequence[str]) -> dict[str, Any]:
    """Run the benchmark and return its JSON. Its own table goes to standard error."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        command = [*launcher, sys.executable, "-m", "lpcoll.bench", "--json", str(results), *flags]
        environment = os.environ | OPEN_MPI_ANYWHERE | {"PATH": path}
        status = subprocess.run(command, env=environment, stdout=sys.stderr).returncode
        if status != 0:
            sys.exit(f"the benchmark failed with status {status}")
        return json.loads(results.read_text())


def name(row: Row) -> str:
    """Return what to call a row's contender."""
    return f"lpcoll {row['codec']}" if row["library"] == "lpcoll" else row["library"]


def peer_seconds(rows: Iterable[Row], size: int) -> float:
    """Return the time of the fastest float32 peer at one size."""
    return min(r["seconds"] for r in rows if r["library"] in FLOAT32_PEERS and r["bytes"] == size)


def machine(run: dict[str, Any]) -> str:
    """Return a sentence on the hardware and the peers' versions."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    )
    return "; ".join([f"Measured on {processor}", *dict.fromkeys(run["peers"].values())]) + "."


def markdown(titles: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """Return a table. The columns after the first `labels` hold numbers, set on the right."""
    rule = ["---"] * labels + ["---:"] * (len(titles) - labels)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [titles, rule, *rows])


def against_peer(rows: Sequence[Row]) -> str:
    """Return a table of lpcoll's rows, each beside the fastest float32 peer at its size."""
    lines = []
    for row in (row for row in rows if row["library"] == "lpcoll"):
        ours, peer = row["seconds"], peer_seconds(rows, row["bytes"])
        route = [row["codec"], row["algorithm_used"], row["transport_used"]]
        times = [f"{ours * 1e6:,.1f}", f"{peer * 1e6:,.1f}", f"{peer / ours:.2f}"]
        lines.append([format_size(row["bytes"]), *route, *times])
    titles = [
        "Bytes",
        "Codec",
        "Algorithm",
        "Transport",
        "lpcoll (µs)",
        "Peer (µs)",
        "Speed vs peer",
    ]
    return markdown(titles, lines, labels=4)
