"""The communicator."""

import operator
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

from _lpcoll import ffi, lib

from lpcoll import _launcher, _meeting
from lpcoll._codec import Codec, codec_text
from lpcoll._handle import Handle, c_string, check, checked_timeout
from lpcoll._operands import Codecs, Feedback, Reduction, op_code
from lpcoll._request import Request, Stats, read_stats


class Communicator:
    """A group of ranks that make the same collective calls in the same order.

    Creating one is itself collective. With no `mpi_comm`, it joins all ranks of the job, under
    mpirun, srun or torchrun, or is one rank if there is no launcher.

    Args:
        mpi_comm: an mpi4py communicator, used only to meet.
        transport: "auto", "tcp", "ipoib", "shm" or "verbs".
        codec: the default for calls that name none. Integers, ops other than sum and avg, and
            arrays of fewer than 4,096 values stay exact under it.
        algorithm: "auto", "ring", "tree", "direct", "doubling" or "hierarchical".
        timeout: seconds without progress before a call raises `lpcoll.TimeoutError`.
        interface: network interfaces to use, as names or CIDR ranges with commas between them.
        advertise: the address, and perhaps port, at which peers reach this rank through NAT.
        ports: the port or range ("50000-50100") to listen on.
    """

    __module__ = "lpcoll"

    def __init__(
        self,
        mpi_comm: Any = None,
        *,
        transport: str = "auto",
        codec: str | Codec = "exact",
        algorithm: str = "auto",
        timeout: float = 1800.0,
        interface: str | None = None,
        advertise: str | None = None,
        ports: str | int | None = None,
    ) -> None:
        timeout = checked_timeout(timeout)
        options = {
            "transport": c_string("transport", transport),
            "codec": codec_text(codec),
            "algorithm": c_string("algorithm", algorithm),
            "network_interface": c_string("interface", interface),
            "advertise": c_string("advertise", advertise),
            "ports": c_string("ports", str(ports) if isinstance(ports, int) else ports),
        }
        if isinstance(mpi_comm, _meeting.Meeting):
            meeting = mpi_comm
        elif mpi_comm is None:
            meeting = _launcher.meet_job(timeout)
        else:
            meeting = _launcher.meet_mpi(mpi_comm)
        self._rank, self._size = meeting.rank, meeting.size
        self._handle = Handle(meeting, timeout, **options)

    @classmethod
    def from_store(
        cls, store: _meeting.Store, rank: int, size: int, **options: Any
    ) -> "Communicator":
        """Meet through a key-value store, such as torch's. The keywords are the constructor's."""
        rank, size = operator.index(rank), operator.index(size)
        if not 0 <= rank < size <= lib.LPCOLL_MAX_RANKS:
            raise ValueError(
                f"rank {rank} of {size} cannot be: size is 1 to {lib.LPCOLL_MAX_RANKS}, "
                "and rank is 0 to size - 1"
            )
        return cls(_meeting.over_store(store, rank, size), **options)

    @property
    def rank(self) -> int:
        """This process's place in the group, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def __repr__(self) -> str:
        return f"<lpcoll.Communicator, rank {self.rank} of {self.size}>"

    # Each collective is one function of the core, which blocks unless it is given a request.

    def _allreduce(
        self, operands: Reduction, op: str, algorithm: str | None
    ) -> Callable[[Any], int]:
        code, name = op_code(op), c_string("algorithm", algorithm)

        def start(request: Any) -> int:
            result: int = lib.lpcoll_allreduce_arrays(
                self._handle.comm, operands.arrays, operands.count, code, name, request
            )
            if result == lib.LPCOLL_SUCCESS:
                operands.accept()
            return result

        return start

    def allreduce(
        self,
        x: Any,
        *,
        out: Any = None,
        op: str = "sum",
        codec: Codecs = None,
        algorithm: str | None = None,
        feedback: Feedback = None,
    ) -> Any:
        """Reduce `x` over all ranks, and give every rank the same bits.

        Args:
            x: an array, a list of arrays to fuse into one collective, or a scalar.
            out: where the result goes; by default, into `x`.
            op: "sum", "avg", "min", "max" or "prod".
            codec: overrides the communicator's; for a list, one codec or one for each array.
            algorithm: overrides the communicator's.
            feedback: an `ErrorFeedback`; for a list, one for all arrays or one for each.

        Returns:
            `out`, or else `x`; for a scalar, the reduced value.
        """
        operands = Reduction(x, out, op, codec, feedback)
        check(self._allreduce(operands, op, algorithm)(ffi.NULL))
        return operands.result()

    def iallreduce(
        self,
        x: Any,
        *,
        out: Any = None,
        op: str = "sum",
        codec: Codecs = None,
        algorithm: str | None = None,
        feedback: Feedback = None,
    ) -> Request:
        """Start an `allreduce`, which a background thread carries on."""
        operands = Reduction(x, out, op, codec, feedback)
        start = self._allreduce(operands, op, algorithm)
        return Request(self._handle, operands.result)._submit(start)

    def barrier(self) -> None:
        """Return once every rank has called it."""
        check(lib.lpcoll_barrier(self._handle.comm, ffi.NULL))

    def ibarrier(self) -> Request:
        """Start a `barrier`."""
        start = partial(lib.lpcoll_barrier, self._handle.comm)
        return Request(self._handle, lambda: None)._submit(start)

    def stats(self) -> Stats:
        """Return the statistics of the latest call that finished, with the totals so far."""
        return read_stats(partial(lib.lpcoll_comm_stats, self._handle.comm))

    def abort(self) -> None:
        """Fail all pending and later calls, on every rank. Safe from any thread."""
        lib.lpcoll_comm_abort(self._handle.comm)

    def close(self) -> None:
        """Leave the group, without waiting for other ranks. Pending calls are aborted."""
        self._handle.close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()
