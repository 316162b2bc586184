"""An mpi4py communicator whose large floating-point sums go through lpcoll."""

import ctypes
import operator
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from lpcoll._arrays import host, views
from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.immutable import is_immutable
from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._request import Request
from lpcoll._stats import Stats
from lpcoll._waiter import Waiter

__all__ = ["wrap"]

_FLOAT_TYPECODES = ("e", "f", "d", "F", "D")
_FEWEST_VALUES = 4096  # fewer stay exact under a communicator's codec, so MPI may as well sum them
_POLL_SECONDS = 5e-5
_UNLIKELY_TAG = 32749
_OPTIONAL = ("Reduce", "Reduce_scatter_block")

_Start = Callable[[], Request]  # a call that lpcoll takes


def wrap(
    comm: MPI.Intracomm,
    codec: str | Codec = "exact",
    *,
    also: str | Iterable[str] = (),
    **options: Any,
) -> "_Wrapped":
    """Return a stand-in for `comm` whose `Allreduce` and `Iallreduce` use `codec`. Collective.

    lpcoll takes `MPI.SUM` over 4,096 or more floats, on the host or on a GPU. All other reductions
    and methods are `comm`'s own. `stats()` is added.

    Args:
        comm: an mpi4py intracommunicator.
        codec: the codec of the sums that lpcoll takes.
        also: further methods to take, each with its nonblocking form: `"Reduce"`,
            `"Reduce_scatter_block"`, or both. All ranks must name the same.
        **options: those of `lpcoll.Communicator`.
    """
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(
            f"wrap takes an mpi4py intracommunicator, such as MPI.COMM_WORLD, not {comm!r}"
        )
    methods = _optional_methods(also)
    communicator = Communicator(comm, codec=codec, **options)
    # Otherwise some would wait in MPI for those that wait in lpcoll.
    if len(set(comm.allgather(methods))) > 1:
        communicator.close()
        raise ValueError(f"also= must be the same on all ranks; here it is {sorted(methods)}")
    wrapped = _Wrapped(comm)
    wrapped._mpi, wrapped._lpcoll, wrapped._also = comm, communicator, methods
    wrapped._waiter = Waiter(communicator._handle)
    weakref.finalize(wrapped, wrapped._waiter.close).atexit = False
    return wrapped


def _optional_methods(also: str | Iterable[str]) -> frozenset[str]:
    names = list(also) if isinstance(also, Iterable) and not isinstance(also, str) else [also]
    methods = frozenset(str(name).strip().capitalize() for name in names)
    if not methods.issubset(_OPTIONAL):
        raise ValueError(f"also is {also!r}; give one or both of {_OPTIONAL}")
    return methods


class _Wrapped(MPI.Intracomm):
    """It shares the communicator's handle, so that compiled libraries accept it too."""

    _mpi: MPI.Intracomm
    _lpcoll: Communicator
    _also: frozenset[str]
    _waiter: Waiter

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in vars(_Wrapped):
            return super().__getattribute__(name)
        return getattr(self._mpi, name)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        """As mpi4py's."""
        self._run(self._allreduce(sendbuf, recvbuf, op), "Allreduce", sendbuf, recvbuf, op)

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> MPI.Request:
        """As mpi4py's. The request is a real one, which may be waited for among others."""
        start = self._allreduce(sendbuf, recvbuf, op)
        return self._start(start, "Iallreduce", sendbuf, recvbuf, op)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> None:
        """As mpi4py's."""
        self._run(self._reduce(sendbuf, recvbuf, op, root), "Reduce", sendbuf, recvbuf, op, root)

    def Ireduce(
        self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0
    ) -> MPI.Request:
        """As mpi4py's."""
        start = self._reduce(sendbuf, recvbuf, op, root)
        return self._start(start, "Ireduce", sendbuf, recvbuf, op, root)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        """As mpi4py's."""
        start = self._reduce_scatter(sendbuf, recvbuf, op)
        self._run(start, "Reduce_scatter_block", sendbuf, recvbuf, op)

    def Ireduce_scatter_block(
        self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM
    ) -> MPI.Request:
        """As mpi4py's."""
        start = self._reduce_scatter(sendbuf, recvbuf, op)
        return self._start(start, "Ireduce_scatter_block", sendbuf, recvbuf, op)

    def _allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op) -> _Start | None:
        operands = _operands(sendbuf, recvbuf, op)
        return operands and partial(self._lpcoll.iallreduce, operands[0], out=operands[1])

    def _reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op, root: int) -> _Start | None:
        if "Reduce" not in self._also or root not in range(self._mpi.size):
            return None
        is_root = root == self._mpi.rank
        operands = _operands(sendbuf, recvbuf, op, receives=is_root)
        source = recvbuf if _is_in_place(sendbuf) else sendbuf
        # The others cannot see the root's recvbuf, and would wait in lpcoll while it waits in MPI.
        if is_root and not operands and _operands(source, None, op, receives=False):
            raise ValueError(
                "lpcoll takes this Reduce, so recvbuf must be writable and contiguous, with "
                "sendbuf's count and type, and in the same place: the host, or the same GPU"
            )
        return operands and partial(self._lpcoll.ireduce, operands[0], root, out=operands[1])

    def _reduce_scatter(self, sendbuf: Any, recvbuf: Any, op: MPI.Op) -> _Start | None:
        if "Reduce_scatter_block" not in self._also:
            return None
        operands = _operands(sendbuf, recvbuf, op, blocks=self._mpi.size)
        return operands and partial(self._lpcoll.ireduce_scatter, *operands)

    def _run(self, start: _Start | None, method: str, *arguments: Any) -> None:
        """Make a blocking call in lpcoll or, without `start`, in MPI."""
        if start is None:
            getattr(self._mpi, method)(*arguments)
            return
        request = start()
        try:
            while not request.test():
                # A peer may first have to receive an Isend of ours, which moves only inside MPI.
                # MPICH makes progress only for a probe that misses, and not on COMM_SELF.
                self._mpi.Iprobe(self._mpi.rank, _UNLIKELY_TAG)
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            self._lpcoll.abort()
            raise

    def _start(self, start: _Start | None, method: str, *arguments: Any) -> MPI.Request:
        """Make a nonblocking call in the same way."""
        if start is not None:
            if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
                return self._as_mpi_request(start())
            warnings.warn(
                f"{method} is left to MPI, uncompressed: lpcoll needs MPI.THREAD_MULTIPLE for it",
                RuntimeWarning,
                stacklevel=3,
            )
        request: MPI.Request = getattr(self._mpi, method)(*arguments)
        return request

    def _as_mpi_request(self, request: Request) -> MPI.Request:
        outcome = self._waiter.submit(request)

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
        """Free the wrapped communicator. As in MPI, pending requests still complete."""
        self._mpi.Free()
        self._follow_free()

    def free(self) -> None:
        """As `Free`, but a predefined communicator, such as COMM_WORLD, is only let go of."""
        self._mpi.free()
        self._follow_free()

    def _follow_free(self) -> None:
        self._waiter.close()
        ctypes.memmove(MPI._addressof(self), MPI._addressof(MPI.COMM_NULL), MPI._sizeof(MPI.Comm))


class _Floats(NamedTuple):
    """A message's values. If they lie `within` a GPU's array, only their addresses may be used."""

    values: NDArray[Any]
    within: DeviceArray | None
    read_only: bool

    def __repr__(self) -> str:
        return f"<{self.values.size} {self.values.dtype}>"  # a debugger must not read them either

    @property
    def gpu(self) -> int | None:
        return self.within.device if self.within else None

    def operand(self) -> Any:
        """Return the values as a communicator takes them."""
        if self.within is None:
            return self.values
        return replace(
            self.within,
            address=self.values.ctypes.data,
            dtype=host.view(self.values).dtype,
            shape=self.values.shape,
            strides=self.values.strides,
            new_like=None,
        )


def _operands(
    sendbuf: Any, recvbuf: Any, op: MPI.Op, *, receives: bool = True, blocks: int = 1
) -> tuple[Any, Any] | None:
    """Return the input and output of a reduction for lpcoll, or None to leave it to MPI.

    The input has `blocks` times the output's size. A rank that `receives` nothing has no output.
    """
    in_place = _is_in_place(sendbuf)
    if op != MPI.SUM or (in_place and not receives):
        return None
    try:
        sending = _floats(recvbuf if in_place else sendbuf, blocks)
        receiving = _floats(recvbuf) if receives and not in_place else sending
    except (TypeError, ValueError):  # MPI can serve it, or else knows best how to refuse it
        return None
    source, target = sending.values, receiving.values
    count = source.size // blocks
    if count * (2 if source.dtype.kind == "c" else 1) < _FEWEST_VALUES:
        return None
    if not receives:
        return sending.operand(), None
    if receiving.read_only or sending.gpu != receiving.gpu:
        return None
    if in_place and blocks > 1:
        # MPI puts every rank's block first, where lpcoll may still have to read.
        return None if sending.within else (source.copy(), target[:count])
    if (source.dtype, count) != (target.dtype, target.size):
        return None
    return sending.operand(), receiving.operand()


def _is_in_place(sendbuf: Any) -> bool:
    return sendbuf is None or sendbuf is MPI.IN_PLACE


def _floats(message: Any, blocks: int = 1) -> _Floats:
    """View `buffer` or `[buffer, count, datatype]`, where count may be `(count, displacement)`.

    Either of the last two may be missing. As in MPI, elements pair in the order of their memory.
    The count is that of each of `blocks` equal blocks.
    """
    buffer, *details = message if isinstance(message, list | tuple) else [message]
    array = views.anywhere(buffer)
    values, on_gpu = (
        (array.footprint(), array) if isinstance(array, DeviceArray) else (array.values, None)
    )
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
    offset = (first or 0) * dtype.itemsize
    floats = np.frombuffer(memory, dtype, -1 if count is None else count * blocks, offset)
    if floats.size % blocks:
        raise ValueError("unequal blocks")
    return _Floats(floats, on_gpu, not floats.flags.writeable or is_immutable(buffer))
