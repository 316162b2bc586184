"""Calls whose bytes somebody else carries, such as a torch process group.

    agreement = plan.compare()
    exchange = plan.start(nonces)
    exchange.encode(sent, stream)
    agreement.wait()
    ...  # if plan.scatters: an all-to-all from `sent` to `received`
    exchange.reduce(received, row, stream)
    ...  # if plan.gathers: an all-gather from `row` to `rows`
    exchange.decode(rows, stream)

The results and residuals are those of the same calls under `algorithm="direct"`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from _lpcoll import ffi, lib

from lpcoll._arrays.cuda.device_op import lone_options
from lpcoll._arrays.dtypes import DTYPE_NAMES, dtype_code
from lpcoll._atomic import run_all
from lpcoll._calls import ALLGATHER, ALLREDUCE, COMPARE, REDUCE_SCATTER, Call, Kind, describe_arrays
from lpcoll._codec import Codec, codec_text
from lpcoll._communicator import Communicator
from lpcoll._errors import check
from lpcoll._measures import Measures, new_measures, pointer_to
from lpcoll._operands import Codecs, Feedback, Operands
from lpcoll._request import Request
from lpcoll._submit import NONBLOCKING, submit


def allreduce(
    x: Any, out: Any = None, *, op: str = "sum", codec: Codecs = None, feedback: Feedback = None
) -> Call:
    """Return a call for `Exchanger.plan`, with the arguments of `Communicator.allreduce`."""
    return _call(ALLREDUCE, x, out, op, codec, feedback)


def reduce_scatter(
    x: Any, out: Any, *, op: str = "sum", codec: Codecs = None, feedback: Feedback = None
) -> Call:
    """The same for `Communicator.reduce_scatter`."""
    return _call(REDUCE_SCATTER, x, out, op, codec, feedback)


def allgather(x: Any, out: Any, *, codec: Codecs = None) -> Call:
    """The same for `Communicator.allgather`."""
    return _call(ALLGATHER, x, out, "sum", codec, None)


def _call(kind: Kind, x: Any, out: Any, op: str, codec: Codecs, feedback: Feedback) -> Call:
    return Call(kind, x, out, op, codec, None, feedback, 0, 0, None)


def refusal(codec: str | Codec, dtype: str, device: int | None) -> str | None:
    """Return why no exchange serves a codec on GPU `device`, or on the host; None if one does.

    On a GPU, the first question about a codec and dtype tests the kernels, and waits for that.
    """
    return _refusal(codec_text(codec), dtype, device)


@functools.lru_cache(maxsize=1024)
def _refusal(codec: bytes, dtype: str, device: int | None) -> str | None:
    try:
        check(lib.lp_exchange_admit(codec, dtype_code(dtype), _ordinal(device), lone_options()))
    except ValueError as reason:
        return str(reason)
    return None


def _ordinal(device: int | None) -> int:
    return int(lib.LP_EXCHANGE_HOST) if device is None else device


class Exchanger:
    """One rank's share in the exchanges of a group.

    Args:
        comm: compares plans, spreads failures, and gives `threads` and `timeout`. It may have
            more ranks than the group, if all of them compare equal plans.
        rank: this process's place in the group; by default, that in `comm`.
        size: the group's ranks; by default, those of `comm`.
    """

    def __init__(
        self, comm: Communicator, rank: int | None = None, size: int | None = None
    ) -> None:
        self.rank = comm.rank if rank is None else rank
        self.size = comm.size if size is None else size
        self._handle = comm._handle
        self._slot = ffi.gc(ffi.new("struct lp_exchanger **"), lib.lp_free_exchanger_slot)
        check(lib.lp_comm_exchanger(self._handle.comm, self.rank, self.size, self._slot))

    def plan(self, calls: Sequence[Call]) -> "Plan":
        """Check calls that share no array and are in one place. One without a codec is exact."""
        return Plan(self, calls)


class Plan:
    """Calls on fixed arrays, for any number of exchanges.

    Attributes:
        scatters: whether an exchange needs its all-to-all.
        gathers: whether it needs its all-gather.
        send_splits: the bytes that the all-to-all takes to each rank; none to this one.
        recv_splits: the bytes that it brings from each.
        send_bytes: the sum of the first.
        recv_bytes: the sum of the second.
        row_bytes: what each rank gives to the all-gather. A rank that is alone needs a row too.
        bytes_sent: by call, what goes to other ranks, padding included.
        signature: equal on ranks whose plans fit together.
    """

    def __init__(self, exchanger: Exchanger, calls: Sequence[Call]) -> None:
        described = [describe_arrays(exchanger, call) for call in calls]
        self._exchanger = exchanger
        self._operands = [operands for _, operands in described]
        device = _common_device(self._operands)
        for operands in self._operands:
            _check_served(operands, device)
        arguments = [submission.arguments for submission, _ in described]
        self._slot = ffi.gc(ffi.new("struct lp_plan **"), lib.lp_free_plan_slot)
        check(
            lib.lp_plan_create(
                exchanger._slot[0], arguments, len(calls), _ordinal(device), self._slot
            )
        )
        run_all(step for operands in self._operands for step in operands.adoptions)

        sizes, rank = lib.lp_plan_sizes(self._slot[0]), exchanger.rank
        self.scatters: bool = sizes.scatters
        self.gathers: bool = sizes.gathers
        self.send_splits: list[int] = ffi.unpack(sizes.chunk_bytes, exchanger.size)
        self.recv_splits = [self.send_splits[rank]] * exchanger.size
        self.send_splits[rank] = self.recv_splits[rank] = 0
        self.send_bytes, self.recv_bytes = sum(self.send_splits), sum(self.recv_splits)
        self.row_bytes: int = sizes.row_bytes
        self.bytes_sent: list[int] = ffi.unpack(sizes.bytes_sent, len(calls))
        self.signature: int = lib.lp_plan_hash(self._slot[0])

    def compare(self, rider: Measures | None = None) -> Request:
        """Start a collective of the communicator, which fails unless all ranks have this plan.

        On the way, it sums `rider` in place over all of the communicator's ranks.
        """
        signature = lib.lp_plan_signature(self._slot[0])
        return submit(
            self._exchanger._handle, NONBLOCKING, COMPARE, signature, rider, algorithm="auto"
        )

    def start(self, nonces: Sequence[int]) -> "Exchange":
        """Return an exchange whose calls round at random by these numbers, of which none is 0."""
        return Exchange(self, nonces)


def _common_device(calls: Sequence[Operands]) -> int | None:
    places = {operands.device_op.device for operands in calls if operands.device_op}
    if len(places) + any(operands.uses_host for operands in calls) > 1:
        raise ValueError("the arrays of one exchange must be all on the host or all on one GPU")
    return places.pop() if places else None


def _check_served(operands: Operands, device: int | None) -> None:
    if operands.has_copies:
        raise ValueError("the arrays of an exchange must be contiguous and aligned")
    if operands.device_op and operands.device_op.has_moves:
        raise ValueError("the residuals of an exchange must be on its GPU already")
    arrays = (array for array in operands.arrays if array.count)
    for codec, dtype in {(ffi.string(a.codec) if a.codec else b"exact", a.dtype) for a in arrays}:
        if reason := _refusal(codec, DTYPE_NAMES[dtype], device):
            raise ValueError(reason)


class Exchange:
    """One run of a plan, by one thread at a time. All three phases must be made, in order.

    Buffers are given by their addresses, which are multiples of 16, and are where the arrays are.
    On a GPU, a phase is at most one launch on `stream`, and returns at once. A failure ends the
    communicator, and leaves outputs and residuals undefined.
    """

    def __init__(self, plan: Plan, nonces: Sequence[int]) -> None:
        self._count = len(plan.bytes_sent)
        if len(nonces) != self._count:
            raise ValueError(f"there are {len(nonces)} nonces for {self._count} calls")
        self._parents = plan._slot, plan._exchanger
        self._operands = plan._operands
        self._arrays = [operands.count for operands in plan._operands]
        self._slot = ffi.gc(ffi.new("struct lp_exchange **"), lib.lp_free_exchange_slot)
        check(lib.lp_exchange_create(plan._slot[0], list(nonces), self._slot))

    def encode(self, sent: int, stream: int = 0) -> None:
        """Encode the other ranks' shards into `send_bytes`."""
        check(lib.lp_exchange_encode(self._slot[0], sent, stream))

    def reduce(self, received: int, row: int, stream: int = 0) -> None:
        """Sum this rank's shards from `recv_bytes`, and encode the results into `row_bytes`."""
        check(lib.lp_exchange_reduce(self._slot[0], received, row, stream))

    def decode(self, rows: int, stream: int = 0) -> None:
        """Store the results from a row of each rank, this one too, and let go of the arrays."""
        check(lib.lp_exchange_decode(self._slot[0], rows, stream))
        self._operands = []

    def test(self) -> bool:
        """Return whether the phases have run, without waiting. Raise for a malformed payload."""
        result = lib.lp_exchange_test(self._slot[0])
        if result == lib.LPCOLL_PENDING:
            return False
        check(result)
        return True

    def relative_errors(self) -> list[float]:
        """Wait for the phases, and return `Stats.relative_error` for each call."""
        return [error for error, _ in self.outcomes()]

    def outcomes(self) -> list[tuple[float, Measures]]:
        """The same, each with this rank's share of the call's measures."""
        errors, measures = ffi.new("double[]", self._count), new_measures(sum(self._arrays))
        check(lib.lp_exchange_wait(self._slot[0], errors, pointer_to(measures, len(measures))))
        return [*zip(errors, np.split(measures, np.cumsum(self._arrays)[:-1]), strict=True)]
