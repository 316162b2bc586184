"""`python -m lpcoll.info`: what was built, what this host offers, and how hosts reach each other.

Under a launcher, it also reports the path between each pair of hosts, and why it is that one.
With `--measure`, it times those paths instead.
"""

import argparse
import contextlib
import os
import resource
import socket
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from _lpcoll import ffi, lib

import lpcoll
from lpcoll._gather import gather_values
from lpcoll._netcheck import report, rounds
from lpcoll.bench._probe import Probe, ranks_by_host

__all__: list[str] = []

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LIMITS = (
    ("open files (ulimit -n)", resource.RLIMIT_NOFILE, 1, ""),
    ("locked memory (ulimit -l)", resource.RLIMIT_MEMLOCK, 1024, " KiB"),
)


def _take_text(pointer: Any) -> str:
    """Return, and free, a string that the core allocated."""
    if not pointer:
        raise MemoryError
    return str(ffi.string(ffi.gc(pointer, lib.free)).decode(errors="replace"))


def _describe_host() -> str:
    lines = [*_take_text(lib.lp_describe_host()).splitlines(), "[limits]"]
    for name, limit, unit, suffix in _LIMITS:
        soft, _ = resource.getrlimit(limit)
        value = "unlimited" if soft == resource.RLIM_INFINITY else f"{soft // unit}{suffix}"
        lines.append(f"{name}: {value}")
    if settings := sorted(name for name in os.environ if name.startswith("LPCOLL_")):
        values = {**os.environ, "LPCOLL_KEY": "(not shown)"}
        lines += ["[settings]", *(f"{name}={values[name]}" for name in settings)]
    return "\n".join(line.strip("[]") if line.startswith("[") else f"  {line}" for line in lines)


def _describe_paths(comm: lpcoll.Communicator) -> list[list[str]]:
    """Return the distinct paths to higher ranks: host, transport, rails, and what failed."""
    # In a large job, a pair connects only once it has something to say.
    comm.alltoall(np.zeros(comm.size, np.uint8), np.empty(comm.size, np.uint8))
    links = (
        _take_text(lib.lp_describe_link(comm._handle.comm, peer)).splitlines()
        for peer in range(comm.rank + 1, comm.size)
    )
    return list({(link[0], link[1]): link for link in reversed(list(links))}.values())[::-1]


def _print_host(name: str, description: str) -> None:
    print(f"\nHost {name}\n{textwrap.indent(description, '  ')}")


def _print_job(reports: list[Any]) -> None:
    descriptions: dict[str, str] = {}
    paths: dict[tuple[str, ...], list[str]] = {}
    for host, description, links in reports:
        descriptions.setdefault(host, description)
        for peer_host, transport, rails, *reasons in links:
            lines = [f"from {host}: {rails}", *reasons] if rails else reasons
            known = paths.setdefault((*sorted((host, peer_host)), transport), lines)
            if rails and lines[0] not in known:
                known.insert(0, lines[0])
    for host, description in descriptions.items():
        _print_host(host, description)
    if not paths:
        print(
            "\nRun this under mpirun, srun or torchrun to see the path between each pair of hosts."
        )
        return
    print(f"\nPaths among {len(reports)} ranks")
    for (host, peer_host, transport), reasons in sorted(paths.items()):
        print(f"  {host} - {peer_host}: {transport}")
        for reason in reasons:
            print(f"    {reason}")


def _connect() -> lpcoll.Communicator:
    # As arguments, these are checked even by a lone rank, which has no use for a network.
    network: dict[str, Any] = {
        name: os.environ.get(f"LPCOLL_{name.upper()}")
        for name in ("interface", "advertise", "ports")
    }
    return lpcoll.Communicator(timeout=120, **network)


def _hosts(comm: lpcoll.Communicator) -> dict[str, list[int]]:
    """Return each host's ranks. As in the core, two machines may have one name."""
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else ""
    found = ranks_by_host([*map(tuple, gather_values(comm, [socket.gethostname(), boot]))])
    counts = Counter(name for name, _ in found)
    return {
        name if counts[name] == 1 else f"{name} (rank {ranks[0]})": ranks
        for (name, _), ranks in found.items()
    }


def _measure(comm: lpcoll.Communicator) -> int:
    hosts = _hosts(comm)
    if len(hosts) == 1:
        if comm.rank == 0:
            who = f"all {comm.size} ranks are" if comm.size > 1 else "this is the only rank,"
            print(
                f"There is no link to measure: {who} on {socket.gethostname()}. Start it on two "
                "or more hosts, with mpirun, srun or torchrun.",
                file=sys.stderr,
                flush=True,
            )
        comm.barrier()  # a launcher ends all ranks once one has failed
        return 1
    started = time.monotonic()

    def clock() -> float:
        return float(comm.allreduce(time.monotonic() - started, op="max"))

    with contextlib.closing(Probe(comm, list(hosts.values()))) as probe:
        paths = rounds.measure_paths(len(hosts), probe.measure, clock)
    if comm.rank == 0:
        print(f"lpcoll {lpcoll.__version__}\n")
        print(report.describe(list(hosts), probe.streams, paths))
    return 0


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lpcoll.info", description=__doc__)
    parser.add_argument(
        "--measure",
        action="store_true",
        help="instead, measure the rate and the round trip between the hosts of the job, name any "
        "link that is slower than the rest, and give the link= to declare",
    )
    if parser.parse_args().measure:
        try:
            with _connect() as comm:
                return _measure(comm)
        except (lpcoll.Error, ValueError) as error:
            print(f"The links cannot be measured: {error}", file=sys.stderr)
            return 1

    host, description = socket.gethostname(), _describe_host()
    try:
        with _connect() as comm:
            reports = gather_values(comm, [host, description, _describe_paths(comm)])
    except (lpcoll.Error, ValueError) as error:
        print(f"lpcoll {lpcoll.__version__}")
        _print_host(host, description)
        print(f"\nThe ranks cannot connect: {error}", file=sys.stderr)
        return 1
    if comm.rank == 0:
        print(f"lpcoll {lpcoll.__version__}")
        _print_job(reports)
    return 0


if __name__ == "__main__":
    sys.exit(_main())
