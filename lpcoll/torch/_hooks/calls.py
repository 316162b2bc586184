"""The calls that gradients and weights make, and what a transport does with a list of them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lpcoll._codec import Codec
from lpcoll._errors import Error
from lpcoll._feedback import ErrorFeedback
from lpcoll._measures import Measures
from lpcoll._operands import Packed
from lpcoll.torch._common.rider import Rider


class Call(NamedTuple):
    """One collective. Its bits do not depend on the calls that travel with it.

    Attributes:
        collective: the name of `Communicator`'s method.
        key: names the call from step to step.
        nonce: seeds random rounding.
        inputs: contiguous tensors. Only an all-reduce has several, and it works in place.
        codecs: one for each array.
        feedback: likewise.
        out: where the other two put their result.
        widths: cut their input into several arrays, as in `Packed`.
        rider: travels along, in one call of a list at most: an all-reduce, or a reduce-scatter
            with `widths`.
    """

    collective: Literal["allreduce", "reduce_scatter", "allgather"]
    key: str
    nonce: int
    inputs: list[Tensor]
    codecs: list[Codec]
    feedback: list[ErrorFeedback | None]
    op: str = "sum"
    out: Tensor | None = None
    widths: NDArray[np.int64] | None = None
    rider: Rider | None = None

    @property
    def dtypes(self) -> list[torch.dtype]:
        """That of each array."""
        dtypes = [x.dtype for x in self.inputs]
        return dtypes if self.widths is None else dtypes * self.widths.shape[-1]

    def apply(self, function: Callable[..., Any]) -> Any:
        """Pass it to a function that takes the arguments of `Communicator`'s method."""
        if self.collective == "allreduce":
            return function(self.inputs, op=self.op, codec=self.codecs, feedback=self.feedback)
        arrays: tuple[Any, Any, Any] = self.inputs[0], self.codecs[0], self.feedback[0]
        if self.widths is not None:
            arrays = Packed(self.inputs[0], self.widths), self.codecs, self.feedback
        x, codec, feedback = arrays
        if self.collective == "allgather":
            return function(x, self.out, codec=codec)
        return function(x, self.out, op=self.op, codec=codec, feedback=feedback)


class CallStats(NamedTuple):
    """Those fields of `Stats` that every transport has, and this rank's share of the measures."""

    bytes_sent: int
    relative_error: float
    measures: Measures


class Outcome(NamedTuple):
    """Of calls whose results the current stream may use, though a GPU may still be at them."""

    stats: Callable[[], list[CallStats]]
    """One for each call. It waits for the GPU."""
    is_done: Callable[[], bool] = lambda: True


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the outcome of several lists of calls, one after the other."""
    return Outcome(
        lambda: [stats for outcome in outcomes for stats in outcome.stats()],
        lambda: all(outcome.is_done() for outcome in outcomes),
    )


class Transfer(NamedTuple):
    """Calls under way. All ranks must `finish` theirs in the same order."""

    finish: Callable[[], Outcome]
    abandon: Callable[[], object]
    is_enqueued: bool = False
    """Whether all of it is on a stream, so that `finish` would not hold up the CPU."""


class Transport(Protocol):
    """A way between `size` ranks. A list of calls is not empty, and has one collective."""

    rank: int
    size: int
    prefers_fixed_tensors: bool
    """Whether `start` takes less of the CPU's time if it gets the same memory in each step."""

    def check(self, codec: Codec, dtype: torch.dtype) -> None:
        """Get ready for a codec, or raise ValueError. This is not collective."""

    def start(self, calls: Sequence[Call]) -> Transfer:
        """Start calls, which run beside the work of the caller and of its stream.

        On a GPU, they must be all-reduces.
        """

    def run(self, calls: Sequence[Call]) -> Outcome:
        """Make calls, in the order of the current stream."""

    def total(self, count: Tensor) -> Tensor:
        """Return the sum over the ranks of an integer without dimensions."""

    def guard(self) -> contextlib.AbstractContextManager[object]:
        """Return a context for the collectives that a route makes besides."""


@contextlib.contextmanager
def naming_ranks(names: Sequence[int]) -> Iterator[None]:
    """Have a communicator's errors give the numbers by which users know its ranks."""
    try:
        yield
    except Error as error:
        if error.rank is None or names[error.rank] == error.rank:
            raise
        rank = names[error.rank]
        message = f"{error} (rank {error.rank} there is the model's rank {rank})"
        raise type(error)(message, rank) from None
