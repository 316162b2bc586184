"""Runs a command under a time limit, and leaves none of its processes to hold the GPU."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import ROOT

GRACE_SECONDS = 3.0  # after SIGINT, in which pytest tells what has failed so far


class Finished(NamedTuple):
    """`status` is None if the time ran out. `output` has both streams."""

    status: int | None
    output: str


def run(
    command: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None
) -> Finished:
    """Run a command in the checkout, with more environment variables."""
    # Not a pipe, which a process that is stuck in the driver would keep open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return Finished(127, f"{error}\n")
        try:
            status = process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end(process)
        output.seek(0)
        return Finished(status, output.read())


def _end(process: "subprocess.Popen[bytes]") -> None:
    groups = {process.pid}
    if process.poll() is None:
        groups |= _groups_below(process.pid)  # torchrun gives each rank one of its own
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)


def _groups_below(ancestor: int) -> set[int]:
    """Return the process groups of all descendants."""
    children: dict[int, list[tuple[int, int]]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            _, parent, group, *_ = stat.read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(parent), []).append((int(stat.parent.name), int(group)))
    family = list(children.pop(ancestor, []))
    for pid, _ in family:
        family += children.pop(pid, [])
    return {group for _, group in family}
