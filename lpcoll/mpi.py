"""An mpi4py communicator whose large floating-point sums go through lpcoll."""

import ctypes
import operator
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from lpcoll import _arrays
from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._request import Request, Stats

__all__ = ["wrap"]

_FLOAT_TYPECODES = ("e", "f", "d", "F", "D")
_FEWEST_VALUES = 4096  # fewer stay exact under a communicator's codec, so MPI may as well sum them
_POLL_SECONDS = 5e-5
_UNLIKELY_TAG = 32749


def wrap(comm: MPI.Intracomm, codec: str | Codec = "exact", **options: Any) -> "_Wrapped":
    """Return a stand-in for `comm` whose `Allreduce` and `Iallreduce` use `codec`. Collective.

    lpcoll takes `MPI.SUM` over 4,096 or more floats in host memory. All other reductions and
    methods are `comm`'s own. `stats()` is added, and `options` are those of `Communicator`.
    """
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(
            f"wrap takes an mpi4py intracommunicator, such as MPI.COMM_WORLD, not {comm!r}"
        )
    communicator = Communicator(comm, codec=codec, **options)
    wrapped = _Wrapped(comm)
    wrapped._mpi, wrapped._lpcoll = comm, communicator
    wrapped._waiter = ThreadPoolExecutor(1, "lpcoll-mpi")
    return wrapped


class _Wrapped(MPI.Intracomm):
    """It shares the communicator's handle, so that compiled libraries accept it too."""

    _mpi: MPI.Intracomm
    _lpcoll: Communicator
    _waiter: ThreadPoolExecutor

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in vars(_Wrapped):
            return super().__getattribute__(name)
        return getattr(self._mpi, name)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        """As mpi4py's."""
        operands = _operands(sendbuf, recvbuf, op)
        if operands is None:
            self._mpi.Allreduce(sendbuf, recvbuf, op)
            return
        request = self._lpcoll.iallreduce(operands[0], out=operands[1])
        try:
            while not request.test():
                # A peer may first have to receive an Isend of ours, which moves only inside MPI.
                # MPICH makes progress only for a probe that misses, and not on COMM_SELF.
                self._mpi.Iprobe(self._mpi.rank, _UNLIKELY_TAG)
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            self._lpcoll.abort()
            raise

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> MPI.Request:
        """As mpi4py's. The request is a real one, which may be waited for among others."""
        operands = _operands(sendbuf, recvbuf, op)
        if operands is not None and MPI.Query_thread() != MPI.THREAD_MULTIPLE:
            warnings.warn(
                "Iallreduce is left to MPI, uncompressed: lpcoll needs MPI.THREAD_MULTIPLE for it",
                RuntimeWarning,
                stacklevel=2,
            )
            operands = None
        if operands is None:
            return self._mpi.Iallreduce(sendbuf, recvbuf, op)
        return self._as_mpi_request(self._lpcoll.iallreduce(operands[0], out=operands[1]))

    def _as_mpi_request(self, request: Request) -> MPI.Request:
        outcome: Future[Any] = self._waiter.submit(request.wait)

        def report(status: MPI.Status) -> None:
            # Open MPI reads the failure from the status, and MPICH from what is raised.
            status.Set_error(MPI.ERR_OTHER if outcome.exception() else MPI.SUCCESS)
            outcome.result()

        mpi_request = MPI.Grequest.Start(report)
        outcome.add_done_callback(lambda _: mpi_request.Complete())
        return mpi_request

    def stats(self) -> Stats:
        """Return `Communicator.stats` for the reductions that lpcoll took."""
        return self._lpcoll.stats()

    def Free(self) -> None:
        """Free the wrapped communicator, and close lpcoll's once its requests have ended."""
        self._mpi.Free()
        self._follow_free()

    def free(self) -> None:
        """As `Free`, but a predefined communicator, such as COMM_WORLD, is only let go of."""
        self._mpi.free()
        self._follow_free()

    def _follow_free(self) -> None:
        self._waiter.shutdown()
        self._lpcoll.close()
        ctypes.memmove(MPI._addressof(self), MPI._addressof(MPI.COMM_NULL), MPI._sizeof(MPI.Comm))


def _operands(sendbuf: Any, recvbuf: Any, op: MPI.Op) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return the input and output of a reduction for lpcoll, or None to leave it to MPI."""
    if op != MPI.SUM:
        return None
    try:
        target = _floats(recvbuf)
        source = target if _is_in_place(sendbuf) else _floats(sendbuf)
    except (TypeError, ValueError):  # MPI can serve it, or else knows best how to refuse it
        return None
    fits = (source.dtype, source.size) == (target.dtype, target.size) and target.flags.writeable
    values = target.size * (2 if target.dtype.kind == "c" else 1)
    return (source, target) if fits and values >= _FEWEST_VALUES else None


def _is_in_place(sendbuf: Any) -> bool:
    return sendbuf is None or sendbuf is MPI.IN_PLACE


def _floats(message: Any) -> NDArray[Any]:
    """View `buffer` or `[buffer, count, datatype]`, where count may be `(count, displacement)`.

    Either of the last two may be missing. As in MPI, elements pair in the order of their memory.
    """
    buffer, *details = message if isinstance(message, list | tuple) else [message]
    values = _arrays.view(buffer).values
    datatype = details.pop() if details and isinstance(details[-1], MPI.Datatype | str) else None
    if isinstance(datatype, str):
        datatype = MPI.Datatype.fromcode(datatype)
    typecode = values.dtype.char if datatype is None else datatype.typechar
    if typecode not in _FLOAT_TYPECODES or not values.flags.forc or not values.dtype.isnative:
        raise TypeError("not contiguous floats")

    (extent,) = details or [None]
    count, first = extent if isinstance(extent, list | tuple) else (extent, None)
    if count is not None and operator.index(count) < 0:
        raise ValueError("a negative count")
    dtype = np.dtype(typecode)
    memory = values.ravel(order="K").view(np.uint8)
    return np.frombuffer(
        memory, dtype, -1 if count is None else count, (first or 0) * dtype.itemsize
    )
