"""The communicator."""

import operator
from collections.abc import Sequence
from functools import partial
from types import TracebackType
from typing import Any

from _lpcoll import ffi, lib, release_finished

from lpcoll._arguments import c_string, checked_timeout, count_or_auto, int64, seconds_or_default
from lpcoll._bootstrap import launcher
from lpcoll._bootstrap.address import over_address
from lpcoll._bootstrap.rendezvous import Rendezvous, Store, over_store
from lpcoll._calls import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    GATHER,
    RECV,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
)
from lpcoll._codec import Codec, codec_text
from lpcoll._feedback import ErrorFeedback
from lpcoll._handle import Handle
from lpcoll._key import c_key
from lpcoll._operands import Codecs, Feedback, KeyedCodecs
from lpcoll._request import Request
from lpcoll._stats import PeerStats, Stats, read_peer_stats, read_stats
from lpcoll._submit import BLOCKING, NONBLOCKING, submit


class Communicator:
    """A group of ranks that make the same collective calls in the same order.

    Creating one is itself collective. With no `mpi_comm`, it joins all ranks of the job, under
    mpirun, srun or torchrun, or by RANK, WORLD_SIZE and MASTER_ADDR. Without those it is one rank.

    Args:
        mpi_comm: an mpi4py communicator, used only for the rendezvous.
        transport: "auto", "tcp", "ipoib", "shm" or "verbs".
        codec: the default for calls that name none. Arrays of fewer than 4,096 values stay exact
            under it, and under a lossy one so do integers and ops other than sum and avg.
        algorithm: "auto", "ring", "tree", "direct", "doubling" or "hierarchical". "direct" and
            "hierarchical" also apply to `reduce_scatter` and `allgather`, which choose for
            themselves under any other.
        timeout: seconds without progress before a call raises `lpcoll.TimeoutError`.
        interface: network interfaces to use, as names or CIDR ranges with commas between them.
        advertise: the address, and perhaps port, at which peers reach this rank through NAT.
        ports: the port or range ("50000-50100") to listen on.
        link: the rate of each host's link, and perhaps the round trip, as in "200mbit:100ms". It
            guides "auto", and must be the same on all ranks.
        threads: how many share this rank's codec and reduction work, up to the processors that it
            may run on. "auto" takes as many as the link can use, of those that the rank has to
            itself. The bits do not depend on it.
        rails: over how many cards, or interfaces that `interface` lists, a pair of ranks stripes
            its frames. "auto" takes the rank's share of its host's fastest. The bits do not depend
            on it.
        keepalive: seconds between probes on an idle connection, so that a NAT does not forget it.
            By default 60, or the system's setting if that is less.
        peer_timeout: after so many seconds without a packet from a rank's host, calls raise
            `lpcoll.PeerError`. By default that is only worth a warning, as it may be an outage.
        key: a secret that all ranks share, by default `LPCOLL_KEY`. With it, every TCP connection
            is TLS 1.3, and verbs is not used.
    """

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
        threads: int | str | None = "auto",
        rails: int | str | None = "auto",
        keepalive: float | None = None,
        peer_timeout: float | None = None,
        key: str | bytes | None = None,
    ) -> None:
        timeout = checked_timeout(timeout)
        options = {
            "transport": c_string("transport", transport),
            "codec": ffi.new("char[]", codec_text(codec)),
            "algorithm": c_string("algorithm", algorithm),
            "network_interface": c_string("interface", interface),
            "advertise": c_string("advertise", advertise),
            "ports": c_string("ports", str(ports) if isinstance(ports, int) else ports),
            "link": c_string("link", link),
            "threads": count_or_auto("threads", threads),
            "rails": count_or_auto("rails", rails),
            "keepalive": seconds_or_default("keepalive", keepalive),
            "peer_timeout": seconds_or_default("peer_timeout", peer_timeout),
            "key": c_key(key),
        }
        if isinstance(mpi_comm, Rendezvous):
            rendezvous = mpi_comm
        elif mpi_comm is None:
            rendezvous = launcher.for_job(timeout)
        else:
            rendezvous = launcher.for_mpi(mpi_comm)
        self._handle = Handle.create(rendezvous, timeout, **options)

    @classmethod
    def from_store(
        cls, store: Store, rank: int, size: int, *, generation: int = 0, **options: Any
    ) -> "Communicator":
        """Create a communicator whose rendezvous is a key-value store. Collective.

        Args:
            store: anything with `set(key, value)` and `get(key)`, such as torch's stores.
            rank: this process's rank, from 0.
            size: the number of ranks.
            generation: keeps apart sets of ranks that may use the store at the same time, such as
                a failed group and its successor. All members give the same.
            **options: the constructor's keywords.
        """
        if int64("generation", generation) < 0:
            raise ValueError(f"generation is {generation}; give 0 or more")
        prefix = f"lpcoll/generation{operator.index(generation)}"
        return cls(over_store(store, *_place(rank, size), prefix), **options)

    @classmethod
    def from_address(cls, address: str, rank: int, size: int, **options: Any) -> "Communicator":
        """Create a communicator with neither a launcher nor a store. Collective.

        Rank 0 listens at the address until the others have connected there. They may start in any
        order within the timeout, and the port is free again when this returns.

        Args:
            address: rank 0's host and a port, as in "node1:29400", "10.0.0.1:29400" or
                "[2001:db8::1]:29400".
            rank: this process's rank, from 0.
            size: the number of ranks.
            **options: the constructor's keywords.
        """
        return cls(over_address(address, *_place(rank, size)), **options)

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

        Args:
            color: 0 or more; or None to join no part, and get None.
            key: orders the ranks of a part. Those with equal keys keep their order.
        """
        if color is not None and int64("color", color) < 0:
            raise ValueError(f"color is {color}; give 0 or more, or None to join no part")
        key = self.rank if key is None else int64("key", key)
        handle = self._handle.split(-1 if color is None else color, key)
        return self._around(handle) if handle else None

    def shrink(self, *, timeout: float | None = None) -> "Communicator":
        """After a failure, give the survivors a communicator with this one's options and order.

        Every survivor calls it, and they must be a majority, or half with rank 0. Of two that
        cannot reach each other, one is left out. This communicator is closed, whether or not it
        succeeds.

        Args:
            timeout: the seconds to wait for ranks that are alive but have not called; by default,
                the communicator's timeout. Dead ranks are not waited for.
        """
        return self._around(self._handle.shrink(seconds_or_default("timeout", timeout)))

    @classmethod
    def _around(cls, handle: Handle) -> "Communicator":
        comm = cls.__new__(cls)
        comm._handle = handle
        return comm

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
        return submit(self._handle, BLOCKING, ALLREDUCE, x, out, op, codec, algorithm, feedback)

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
        """Start an `allreduce`, with the same arguments."""
        return submit(self._handle, NONBLOCKING, ALLREDUCE, x, out, op, codec, algorithm, feedback)

    def barrier(self) -> None:
        """Return once every rank has called it."""
        submit(self._handle, BLOCKING, BARRIER, algorithm="auto")

    def ibarrier(self) -> Request:
        """Start a `barrier`, with the same arguments."""
        return submit(self._handle, NONBLOCKING, BARRIER, algorithm="auto")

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
        """Reduce `x` over all ranks, for the root alone, and return `out`, or else `x`.

        Args:
            x: an array, a list of arrays, or a scalar. On other ranks it stays as it is.
            root: the rank that gets the result.
            out: where the root's result goes; by default, into `x`.
            op: as for `allreduce`.
            codec: as for `allreduce`.
            feedback: as for `allreduce`.
        """
        return submit(
            self._handle, BLOCKING, REDUCE, x, out, op, codec, feedback=feedback, peer=root
        )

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
        """Start a `reduce`, with the same arguments."""
        return submit(
            self._handle, NONBLOCKING, REDUCE, x, out, op, codec, feedback=feedback, peer=root
        )

    def broadcast(
        self, x: Any, root: int = 0, *, codec: KeyedCodecs = None, base: Any = None
    ) -> Any:
        """Give every rank the root's `x`, in place.

        Args:
            x: a writable array, a scalar, or any iterable or mapping of arrays, such as
                `model.parameters()` or a `state_dict()`. Ranks match a mapping's arrays by key.
            root: the rank whose values all get.
            codec: as for `allreduce`, or a mapping like `x`. A lossy one rounds the root's `x` too.
            base: earlier values of `x`, in the same form, which all ranks hold. Only the difference
                travels, under the codec "lossless". A receiver may pass `x` itself. An array whose
                base differs between ranks travels whole.

        Returns:
            `x`; for a scalar, the root's; for an iterator, the list of its arrays.
        """
        return submit(self._handle, BLOCKING, BROADCAST, x, codec=codec, peer=root, base=base)

    def ibroadcast(
        self, x: Any, root: int = 0, *, codec: KeyedCodecs = None, base: Any = None
    ) -> Request:
        """Start a `broadcast`, with the same arguments."""
        return submit(self._handle, NONBLOCKING, BROADCAST, x, codec=codec, peer=root, base=base)

    def reduce_scatter(
        self,
        x: Any,
        out: Any,
        *,
        op: str = "sum",
        codec: str | Codec | None = None,
        algorithm: str | None = None,
        feedback: ErrorFeedback | None = None,
    ) -> Any:
        """Reduce `x` over all ranks, put slice r of the result in rank r's `out`, and return that.

        Args:
            x: an array with a slice of equal size for each rank.
            out: an array as large as one slice. It may be this rank's slice of `x`.
            op: as for `allreduce`.
            codec: overrides the communicator's.
            algorithm: "direct", "hierarchical" or "auto"; by default the communicator's, if it is
                one of those.
            feedback: an `ErrorFeedback`, for all of `x`.
        """
        return submit(
            self._handle, BLOCKING, REDUCE_SCATTER, x, out, op, codec, algorithm, feedback
        )

    def ireduce_scatter(
        self,
        x: Any,
        out: Any,
        *,
        op: str = "sum",
        codec: str | Codec | None = None,
        algorithm: str | None = None,
        feedback: ErrorFeedback | None = None,
    ) -> Request:
        """Start a `reduce_scatter`, with the same arguments."""
        return submit(
            self._handle, NONBLOCKING, REDUCE_SCATTER, x, out, op, codec, algorithm, feedback
        )

    def allgather(
        self, x: Any, out: Any, *, codec: str | Codec | None = None, algorithm: str | None = None
    ) -> Any:
        """Put rank r's `x` in slice r of every rank's `out`, and return `out`.

        Args:
            x: an array, which may be this rank's slice of `out`.
            out: an array with a slice as large as `x` for each rank.
            codec: overrides the communicator's.
            algorithm: "direct", "hierarchical" or "auto"; by default the communicator's, if it is
                one of those.
        """
        return submit(self._handle, BLOCKING, ALLGATHER, x, out, codec=codec, algorithm=algorithm)

    def iallgather(
        self, x: Any, out: Any, *, codec: str | Codec | None = None, algorithm: str | None = None
    ) -> Request:
        """Start an `allgather`, with the same arguments."""
        return submit(
            self._handle, NONBLOCKING, ALLGATHER, x, out, codec=codec, algorithm=algorithm
        )

    def alltoall(
        self,
        x: Any,
        out: Any,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        codec: str | Codec | None = None,
    ) -> Any:
        """Put slice j of rank i's `x` in slice i of rank j's `out`, and return `out`.

        Args:
            x: an array with a slice for each rank.
            out: an array with a slice from each rank.
            send_counts: the number of elements in each slice of `x`; by default, they are equal.
            recv_counts: the same for `out`.
            codec: overrides the communicator's.
        """
        return submit(
            self._handle,
            BLOCKING,
            ALLTOALL,
            x,
            out,
            codec=codec,
            send_counts=send_counts,
            recv_counts=recv_counts,
        )

    def ialltoall(
        self,
        x: Any,
        out: Any,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        codec: str | Codec | None = None,
    ) -> Request:
        """Start an `alltoall`, with the same arguments."""
        return submit(
            self._handle,
            NONBLOCKING,
            ALLTOALL,
            x,
            out,
            codec=codec,
            send_counts=send_counts,
            recv_counts=recv_counts,
        )

    def gather(
        self, x: Any, out: Any = None, root: int = 0, *, codec: str | Codec | None = None
    ) -> Any:
        """Put rank r's `x` in slice r of the root's `out`, and return `out`.

        Args:
            x: an array.
            out: an array with a slice as large as `x` for each rank. Only the root needs one.
            root: the rank that gathers.
            codec: for the slices that travel. The communicator's applies only if it is lossless.
        """
        return submit(self._handle, BLOCKING, GATHER, x, out, codec=codec, peer=root)

    def igather(
        self, x: Any, out: Any = None, root: int = 0, *, codec: str | Codec | None = None
    ) -> Request:
        """Start a `gather`, with the same arguments."""
        return submit(self._handle, NONBLOCKING, GATHER, x, out, codec=codec, peer=root)

    def scatter(self, x: Any, out: Any, root: int = 0, *, codec: str | Codec | None = None) -> Any:
        """Put slice r of the root's `x` in rank r's `out`, and return `out`.

        Args:
            x: an array with a slice for each rank. On other ranks than the root it may be None.
            out: an array as large as one slice.
            root: the rank that scatters.
            codec: for the slices that travel. The communicator's applies only if it is lossless.
        """
        return submit(self._handle, BLOCKING, SCATTER, x, out, codec=codec, peer=root)

    def iscatter(
        self, x: Any, out: Any, root: int = 0, *, codec: str | Codec | None = None
    ) -> Request:
        """Start a `scatter`, with the same arguments."""
        return submit(self._handle, NONBLOCKING, SCATTER, x, out, codec=codec, peer=root)

    def send(self, x: Any, dst: int, tag: int = 0) -> None:
        """Send `x` exactly, apart from all collectives. Over 64 KiB, it waits for the `recv`.

        A smaller send may wait too, once this rank's share of `dst`'s memory for early messages
        is full.

        Args:
            x: an array.
            dst: another rank.
            tag: a 64-bit integer. Messages from one rank with one tag arrive in order.
        """
        submit(self._handle, BLOCKING, SEND, x, peer=dst, tag=tag)

    def isend(self, x: Any, dst: int, tag: int = 0) -> Request:
        """Start a `send`, with the same arguments."""
        return submit(self._handle, NONBLOCKING, SEND, x, peer=dst, tag=tag)

    def recv(self, x: Any, src: int | None = None, tag: int = 0) -> int:
        """Fill `x` with the next message that matches, and return its sender's rank.

        Args:
            x: a writable array with the message's dtype and number of elements.
            src: the rank to receive from, or None for any.
            tag: the message's tag.
        """
        sender: int = submit(self._handle, BLOCKING, RECV, x, peer=src, tag=tag)
        return sender

    def irecv(self, x: Any, src: int | None = None, tag: int = 0) -> Request:
        """Start a `recv`, with the same arguments."""
        return submit(self._handle, NONBLOCKING, RECV, x, peer=src, tag=tag)

    def stats(self) -> Stats:
        """Return the statistics of the latest collective that finished, with the totals so far."""
        return read_stats(partial(lib.lpcoll_comm_stats, self._handle.comm))

    def peer_stats(self) -> list[PeerStats]:
        """Return this rank's totals so far for each peer, by rank. Safe from any thread."""
        return [read_peer_stats(self._handle.comm, peer) for peer in range(self.size)]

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


def _place(rank: int, size: int) -> tuple[int, int]:
    rank, size = int64("rank", rank), int64("size", size)
    if not 0 <= rank < size <= lib.LPCOLL_MAX_RANKS:
        raise ValueError(
            f"rank {rank} of {size} cannot be: size is 1 to {lib.LPCOLL_MAX_RANKS}, "
            "and rank is 0 to size - 1"
        )
    return rank, size
