"""The rendezvous at an address, which the core carries out."""

from typing import Any

from _lpcoll import ffi, lib

from lpcoll._arguments import c_string
from lpcoll._bootstrap.rendezvous import Rendezvous
from lpcoll._callbacks import new_options, set_up_logging
from lpcoll._errors import check


def check_address(address: str) -> None:
    """Raise unless it has the form "host:port"."""
    if not isinstance(address, str):
        raise TypeError(
            f'address must be a string such as "node1:29400", not {type(address).__name__}'
        )
    check(lib.lp_rendezvous_check_address(c_string("address", address)))


def over_address(address: str, rank: int, size: int, *, everywhere: bool = False) -> Rendezvous:
    """Return a rendezvous for which rank 0 listens at `address`, or on its port `everywhere`."""
    check_address(address)

    def allgather(mine: bytes, timeout: float, key: Any = ffi.NULL) -> bytes:
        options = new_options(timeout=timeout, log_level=set_up_logging(), key=key)
        everyone = ffi.new("char[]", size * len(mine))
        where = c_string("address", address), everywhere
        check(lib.lp_rendezvous_allgather(*where, rank, size, options, mine, everyone, len(mine)))
        return bytes(ffi.buffer(everyone))

    return Rendezvous(rank, size, allgather, takes_key=True)
