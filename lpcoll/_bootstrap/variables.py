"""RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, with which any launcher can describe a job."""

import os
import re
from typing import Any

from _lpcoll import lib

from lpcoll._bootstrap.address import check_address, over_address
from lpcoll._bootstrap.rendezvous import Rendezvous
from lpcoll._errors import Error

_USUAL_PORT = 29500  # torchrun's


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _number(variable: str, least: int, most: int, reason: str = "") -> int | None:
    if not (text := _text(variable)):
        return None
    if not (re.fullmatch(r"\+?[0-9]{1,18}", text) and least <= int(text) <= most):
        wanted = f"a number from {least} to {most}" if least < most else str(least)
        raise ValueError(f'{variable} is "{text}"; give {wanted}{reason}')
    return int(text)


def _says_alone() -> bool:
    """Scripts and containers write "not distributed" in these ways."""
    return _text("WORLD_SIZE") in ("0", "-1") and not has_address()


def world_size() -> int:
    """Return WORLD_SIZE, or 1 if it is not set."""
    if _says_alone():
        return 1
    return _number("WORLD_SIZE", 1, lib.LPCOLL_MAX_RANKS) or 1


def _rank(size: int) -> int | None:
    given = _text("WORLD_SIZE") or "not set"
    return _number("RANK", 0, size - 1, f", since WORLD_SIZE is {given}")


def has_address() -> bool:
    """Whether MASTER_ADDR is set."""
    return bool(_text("MASTER_ADDR"))


def _address(lowest_port: int = 1) -> str | None:
    port = _number("MASTER_PORT", lowest_port, 65535) or _USUAL_PORT
    if not (host := _text("MASTER_ADDR")):
        return None
    address = f"[{host}]:{port}" if ":" in host and host[0] != "[" else f"{host}:{port}"
    try:
        check_address(address)
    except ValueError:
        raise ValueError(
            f'MASTER_ADDR is "{host}"; give the name or the IP address of rank 0\'s host, and any '
            "port in MASTER_PORT"
        ) from None
    return address


def check_alone() -> None:
    """Refuse what would be wrong with more ranks, and a RANK that shows that there are more."""
    is_one_of_several = has_address() and _text("RANK").isdecimal()
    if (_text("WORLD_SIZE") and not _says_alone()) or is_one_of_several:
        if _text("RANK") != "-1":  # which scripts say for "alone"
            _rank(1)
        _address(lowest_port=0)  # with which a lone rank lets torch choose


def rendezvous() -> Rendezvous:
    """Return the rendezvous at MASTER_ADDR, of a job of more than one rank."""
    size = world_size()
    rank, address = _rank(size), _address()
    if rank is None or address is None:
        missing = [variable for variable in ("RANK", "MASTER_ADDR") if not _text(variable)]
        raise Error(
            f"WORLD_SIZE={size} says that this process is one rank of a job, but it lacks "
            f"{' and '.join(missing)}. Set RANK and MASTER_ADDR, or launch with torchrun, or use "
            "Communicator.from_address or Communicator.from_store."
        )
    # As torch's store does. So jobs give rank 0 "localhost", and only the others its real address.
    at_address = over_address(address, rank, size, everywhere=True)

    def allgather(mine: bytes, timeout: float, key: Any = None) -> bytes:
        try:
            return at_address.with_key(key).allgather(mine, timeout)
        except Error as error:  # the program has never seen this address
            names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
            settings = ", ".join(f"{name}={_text(name) or '(unset)'}" for name in names)
            raise type(error)(f"{error} [{settings}]", error.rank) from None

    return Rendezvous(rank, size, allgather, takes_key=True)
