"""The core's communicator: creating it, owning it, and closing it at exit."""

import atexit
import math
import weakref
from dataclasses import dataclass
from typing import Any

from _lpcoll import HandleBase, ffi, lib

from lpcoll._bootstrap.rendezvous import Rendezvous
from lpcoll._callbacks import new_options, set_up_logging
from lpcoll._errors import Error, check, keep_interrupt, last_error

_open_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


@dataclass
class _Gathering:
    """One use of a rendezvous by the core, and the exception that it raised, if any."""

    rendezvous: Rendezvous
    timeout: float
    error: BaseException | None = None


@ffi.def_extern(error=1, onerror=keep_interrupt)  # type: ignore[untyped-decorator]
def on_allgather(context: Any, mine: Any, everyone: Any, size: int) -> int:
    """Run the all-gather of the rendezvous."""
    gathering = ffi.from_handle(context)
    try:
        gathered = gathering.rendezvous.allgather(ffi.buffer(mine, size)[:], gathering.timeout)
        if len(gathered) != gathering.rendezvous.size * size:
            raise Error("the store gave back other bytes than the ranks put in")
        ffi.memmove(everyone, gathered, len(gathered))
    except BaseException as error:
        gathering.error = error
        return 1
    return 0


def _new_slot() -> Any:
    return ffi.gc(ffi.new("lpcoll_comm **"), lib.lp_free_comm_slot)


class Handle(HandleBase):  # type: ignore[misc]
    """Owns an `lpcoll_comm`, whose memory lasts as long as the handle, even once closed."""

    def __init__(self, slot: Any) -> None:
        self._slot = slot
        self.comm = slot[0]
        self.address = int(ffi.cast("uintptr_t", self.comm))
        self.rank: int = lib.lpcoll_comm_rank(self.comm)
        self.size: int = lib.lpcoll_comm_size(self.comm)
        _open_handles.add(self)

    @classmethod
    def create(cls, rendezvous: Rendezvous, timeout: float, **fields: Any) -> "Handle":
        """Connect the ranks of a rendezvous. `fields` are those of `lpcoll_options`."""
        options = new_options(timeout=timeout, log_level=set_up_logging(), **fields)
        gathering, slot = _Gathering(rendezvous.with_key(options.key), timeout), _new_slot()
        context = ffi.new_handle(gathering)
        result = lib.lpcoll_comm_create(
            rendezvous.rank, rendezvous.size, lib.on_allgather, context, options, slot
        )
        if gathering.error:
            raise gathering.error
        check(result)
        return cls(slot)

    def split(self, color: int, key: int) -> "Handle | None":
        """Return this rank's part, or None for a negative color."""
        slot = _new_slot()
        check(lib.lpcoll_comm_split(self.comm, color, key, slot))
        return Handle(slot) if slot[0] else None

    def shrink(self, timeout: float) -> "Handle":
        """Return the survivors' communicator."""
        slot = _new_slot()
        check(lib.lpcoll_comm_shrink(self.comm, timeout, slot))
        return Handle(slot)

    def set_nonce(self, nonce: int) -> None:
        """Have later calls round at random by this number, and not by their own; 0 undoes it."""
        lib.lp_comm_set_nonce(self.comm, nonce)

    def set_timeout(self, seconds: float) -> None:
        """Change the timeout, also for the calls in progress."""
        lib.lp_comm_set_timeout(self.comm, seconds)

    def limit_timeout(self, seconds: float) -> None:
        """Lower the timeout, also for the calls in progress."""
        lib.lp_comm_limit_timeout(self.comm, seconds)

    def wait_for_failure(self, seconds: float = math.inf) -> Exception | None:
        """Return the error once any rank has failed or vanished, without ending anything.

        Return None after `seconds`, or once this rank has closed. A rank that has closed is no
        failure. No signal ends the wait, so a long one belongs on a thread of its own.
        """
        result = lib.lp_comm_await_failure(self.comm, seconds)
        return last_error(result) if result else None

    def close(self) -> None:
        """Abort pending calls and leave the group."""
        lib.lp_comm_close(self.comm)


@atexit.register
def _close_all() -> None:
    # No thread of the core may call back, or use an array, once the interpreter is going down.
    for handle in list(_open_handles):
        handle.close()
