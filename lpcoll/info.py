"""`python -m lpcoll.info`: what was built, what this host offers, and how hosts reach each other.

Under a launcher, it also reports the path between each pair of hosts, and why it is that one.
"""

import argparse
import os
import resource
import socket
import sys
import textwrap
from typing import Any

import numpy as np
from _lpcoll import ffi, lib

import lpcoll
from lpcoll._gather import gather_values

__all__: list[str] = []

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
        lines += ["[settings]", *(f"{name}={os.environ[name]}" for name in settings)]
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


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lpcoll.info", description=__doc__)
    parser.parse_args()
    host, description = socket.gethostname(), _describe_host()
    # As arguments, these are checked even by a lone rank, which has no use for a network.
    network: dict[str, Any] = {
        name: os.environ.get(f"LPCOLL_{name.upper()}")
        for name in ("interface", "advertise", "ports")
    }
    try:
        with lpcoll.Communicator(timeout=120, **network) as comm:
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
