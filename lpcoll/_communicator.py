"""The communicator."""

import operator
from collections.abc import Sequence
from functools import partial
from types import TracebackType
from typing import Any

from _lpcoll import allreduce_in_place, ffi, lib
from numpy import ndarray

from lpcoll import _calls
from lpcoll._arrays.views import _NUMPY_DTYPES
from lpcoll._bootstrap import launcher as _launcher
from lpcoll._bootstrap import rendezvous as _meeting
from lpcoll._codec import Codec, codec_text
from lpcoll._feedback import ErrorFeedback
from lpcoll._handle import Handle, c_string, check, checked_timeout, interrupts
from lpcoll._operands import Codecs, Feedback
from lpcoll._request import Request, Stats, _unfinished, read_stats, release_finished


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
        link: the rate of each host's link, and perhaps the round trip, as in "200mbit:100ms". It
            guides "auto", and must be the same on all ranks.
        threads: how many share this rank's codec and reduction work; at most 8, and at most the
            processors that it may run on. The bits do not depend on it.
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
        link: str | None = None,
        threads: int | None = None,
    ) -> None:
        if threads is not None and not 1 <= _calls.int64("threads", threads) < 2**31:
            raise ValueError(f"threads is {threads}; give 1 or more")
        timeout = checked_timeout(timeout)
        options = {
            "transport": c_string("transport", transport),
            "codec": codec_text(codec),
            "algorithm": c_string("algorithm", algorithm),
            "network_interface": c_string("interface", interface),
            "advertise": c_string("advertise", advertise),
            "ports": c_string("ports", str(ports) if isinstance(ports, int) else ports),
            "link": c_string("link", link),
        }
        if isinstance(mpi_comm, _meeting.Meeting):
            meeting = mpi_comm
        elif mpi_comm is None:
            meeting = _launcher.meet_job(timeout)
        else:
            meeting = _launcher.meet_mpi(mpi_comm)
        self._handle = Handle.create(meeting, timeout, operator.index(threads or 0), **options)

    @classmethod
    def from_store(
        cls, store: _meeting.Store, rank: int, size: int, *, generation: int = 0, **options: Any
    ) -> "Communicator":
        """Meet through a key-value store, such as torch's. Other keywords are the constructor's.

        To form a group of other members on the same store, as after a failure, all of them give a
        `generation` that has not been used there.
        """
        if _calls.int64("generation", generation) < 0:
            raise ValueError(f"generation is {generation}; give 0 or more")
        rank, size = operator.index(rank), operator.index(size)
        if not 0 <= rank < size <= lib.LPCOLL_MAX_RANKS:
            raise ValueError(
                f"rank {rank} of {size} cannot be: size is 1 to {lib.LPCOLL_MAX_RANKS}, "
                "and rank is 0 to size - 1"
            )
        prefix = f"lpcoll/generation{operator.index(generation)}"
        return cls(_meeting.over_store(store, rank, size, prefix), **options)

    @property
    def rank(self) -> int:
        """This process's place in the group, from 0."""
        return self._handle.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._handle.size

    @property
    def lost_ranks(self) -> list[int]:
        """If `shrink` made this communicator, the old one's ranks that it left out."""
        ranks = ffi.new("const int **")
        count = lib.lpcoll_comm_lost_ranks(self._handle.comm, ranks)
        return [ranks[0][i] for i in range(count)]

    @property
    def completed(self) -> int:
        """If `shrink` made this communicator, the collectives that all had finished on the old one.

        Some ranks may have finished more: compare the old one's `stats().calls`.
        """
        return int(lib.lpcoll_comm_completed(self._handle.comm))

    def __repr__(self) -> str:
        return f"<lpcoll.Communicator, rank {self.rank} of {self.size}>"

    def split(self, color: int | None, key: int | None = None) -> "Communicator | None":
        """Collectively make a communicator, with this one's options, for each `color`.

        Its ranks are ordered by `key`, and then as they are here. A rank whose color is None
        joins none, and gets None.
        """
        if color is not None and _calls.int64("color", color) < 0:
            raise ValueError(f"color is {color}; give 0 or more, or None to join no part")
        key = self.rank if key is None else _calls.int64("key", key)
        made = ffi.new("lpcoll_comm **")
        result = lib.lpcoll_comm_split(self._handle.comm, -1 if color is None else color, key, made)
        handle = Handle.adopt(result, made[0])
        return self._around(handle) if handle else None

    def shrink(self, *, timeout: float | None = None) -> "Communicator":
        """After a failure, give the survivors a communicator with this one's options and order.

        Every survivor calls it, and they must be a majority, or half with rank 0. This
        communicator is closed, whether or not it succeeds.

        Args:
            timeout: the seconds to wait for ranks that are alive but have not called; by default,
                the communicator's timeout. Dead ranks are not waited for.
        """
        seconds = 0 if timeout is None else checked_timeout(timeout)
        made = ffi.new("lpcoll_comm **")
        handle = Handle.adopt(lib.lpcoll_comm_shrink(self._handle.comm, seconds, made), made[0])
        assert handle is not None
        return self._around(handle)

    @classmethod
    def _around(cls, handle: Handle) -> "Communicator":
        comm = cls.__new__(cls)
        comm._handle = handle
        return comm

    def _run(self, call: _calls.Call) -> Any:
        check(call.start(ffi.NULL))
        release_finished()
        return call.finish()

    def _start(self, call: _calls.Call) -> Request:
        return Request(self._handle, call)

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
        if type(x) is ndarray and out is None and feedback is None:
            dtype = _NUMPY_DTYPES.get(x.dtype)
            result = allreduce_in_place(self._handle.address, x, dtype, op, codec, algorithm)
            if result is not None:
                if result or interrupts or _unfinished:  # each call here costs a tenth of the whole
                    check(result)
                    release_finished()
                return x
        return self._run(_calls.allreduce(self._handle, x, out, op, codec, algorithm, feedback))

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
        return self._start(_calls.allreduce(self._handle, x, out, op, codec, algorithm, feedback))

    def barrier(self) -> None:
        """Return once every rank has called it."""
        self._run(_calls.barrier(self._handle))

    def ibarrier(self) -> Request:
        """Start a `barrier`."""
        return self._start(_calls.barrier(self._handle))

    def reduce(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        op: str = "sum",
        codec: Codecs = None,
        feedback: Feedback = None,
    ) -> Any:
        """Reduce `x` into the root's `out`, or its `x`. Other ranks' arrays stay as they are."""
        return self._run(_calls.reduce(self._handle, x, root, out, op, codec, feedback))

    def ireduce(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        op: str = "sum",
        codec: Codecs = None,
        feedback: Feedback = None,
    ) -> Request:
        """Start a `reduce`."""
        return self._start(_calls.reduce(self._handle, x, root, out, op, codec, feedback))

    def broadcast(self, x: Any, root: int = 0, *, codec: Codecs = None) -> Any:
        """Give every rank the root's `x`, in place. A lossy codec rounds the root's too."""
        return self._run(_calls.broadcast(self._handle, x, root, codec))

    def ibroadcast(self, x: Any, root: int = 0, *, codec: Codecs = None) -> Request:
        """Start a `broadcast`."""
        return self._start(_calls.broadcast(self._handle, x, root, codec))

    def reduce_scatter(
        self,
        x: Any,
        out: Any,
        *,
        op: str = "sum",
        codec: str | Codec | None = None,
        feedback: ErrorFeedback | None = None,
    ) -> Any:
        """Reduce `x`, and put slice r of the result in rank r's `out`, which may be that slice."""
        return self._run(_calls.reduce_scatter(self._handle, x, out, op, codec, feedback))

    def ireduce_scatter(
        self,
        x: Any,
        out: Any,
        *,
        op: str = "sum",
        codec: str | Codec | None = None,
        feedback: ErrorFeedback | None = None,
    ) -> Request:
        """Start a `reduce_scatter`."""
        return self._start(_calls.reduce_scatter(self._handle, x, out, op, codec, feedback))

    def allgather(self, x: Any, out: Any, *, codec: str | Codec | None = None) -> Any:
        """Put rank r's `x` in slice r of every rank's `out`; `x` may be that slice."""
        return self._run(_calls.allgather(self._handle, x, out, codec))

    def iallgather(self, x: Any, out: Any, *, codec: str | Codec | None = None) -> Request:
        """Start an `allgather`."""
        return self._start(_calls.allgather(self._handle, x, out, codec))

    def alltoall(
        self,
        x: Any,
        out: Any,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        codec: str | Codec | None = None,
    ) -> Any:
        """Put slice j of rank i's `x` in slice i of rank j's `out`.

        The counts give the number of elements in each slice; by default, slices are equal.
        """
        return self._run(_calls.alltoall(self._handle, x, out, send_counts, recv_counts, codec))

    def ialltoall(
        self,
        x: Any,
        out: Any,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        codec: str | Codec | None = None,
    ) -> Request:
        """Start an `alltoall`."""
        return self._start(_calls.alltoall(self._handle, x, out, send_counts, recv_counts, codec))

    def gather(self, x: Any, out: Any = None, root: int = 0) -> Any:
        """Put rank r's `x` in slice r of the root's `out`, exactly. Others need no `out`."""
        return self._run(_calls.gather(self._handle, x, out, root))

    def igather(self, x: Any, out: Any = None, root: int = 0) -> Request:
        """Start a `gather`."""
        return self._start(_calls.gather(self._handle, x, out, root))

    def scatter(self, x: Any, out: Any, root: int = 0) -> Any:
        """Put slice r of the root's `x` in rank r's `out`, exactly. Others' `x` may be None."""
        return self._run(_calls.scatter(self._handle, x, out, root))

    def iscatter(self, x: Any, out: Any, root: int = 0) -> Request:
        """Start a `scatter`."""
        return self._start(_calls.scatter(self._handle, x, out, root))

    def send(self, x: Any, dst: int, tag: int = 0) -> None:
        """Send `x` exactly, apart from all collectives. Over 64 KiB, it waits for the `recv`."""
        self._run(_calls.send(self._handle, x, dst, tag))

    def isend(self, x: Any, dst: int, tag: int = 0) -> Request:
        """Start a `send`."""
        return self._start(_calls.send(self._handle, x, dst, tag))

    def recv(self, x: Any, src: int | None = None, tag: int = 0) -> int:
        """Fill `x` with the next message with `tag` from `src`, or any rank; return the sender."""
        return int(self._run(_calls.recv(self._handle, x, src, tag)))

    def irecv(self, x: Any, src: int | None = None, tag: int = 0) -> Request:
        """Start a `recv`."""
        return self._start(_calls.recv(self._handle, x, src, tag))

    def stats(self) -> Stats:
        """Return the statistics of the latest call that finished, with the totals so far."""
        return read_stats(partial(lib.lpcoll_comm_stats, self._handle.comm))

    def abort(self) -> None:
        """Fail all pending and later calls, on every rank. Safe from any thread."""
        lib.lpcoll_comm_abort(self._handle.comm)

    def close(self) -> None:
        """Leave the group, without waiting for other ranks. Pending calls are aborted."""
        self._handle.close()
        release_finished()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()
