"""Takes a step's measures to all ranks, within a call that a later step makes anyway."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpcoll._calls import WITH_RIDER, Call
from lpcoll._measures import Measures, new_measures
from lpcoll._operands import Packed
from lpcoll._precision.monitor import Later, Monitor, known
from lpcoll.torch._common.policy import EXACT


class Rider:
    """A rank's share of the measures. Once its call is finished, it has their sum or their mean.

    Attributes:
        values: on the host.
        tensor: takes their place if they travel as one of the call's arrays. It may end up with
            several sums, one after the other, each over other ranks.
    """

    def __init__(self, values: Measures) -> None:
        self.values = values
        self.tensor: Tensor | None = None

    @classmethod
    def of(cls, monitor: Monitor, among: Container[int] | None = None) -> "Rider | None":
        """Return what a monitor has to send in this step, if anything, of all or some arrays."""
        values = monitor.outgoing(among)
        return None if values is None else cls(values)

    def beside(self, like: Tensor) -> Tensor:
        """Return the values as an array for a call on the device of `like`."""
        self.tensor = like.new_empty(self.values.shape, dtype=torch.float64)
        return self.tensor.copy_(torch.from_numpy(self.values), non_blocking=True)

    def sums(self) -> Later:
        """Return the result, for which the current stream must have waited. The CPU does not."""
        if self.tensor is None:
            return known(self.values)
        on_host = self.tensor.to("cpu", non_blocking=True)

        def total() -> Measures:
            first, *others = on_host.numpy().reshape(-1, *self.values.shape)
            with np.errstate(all="ignore"):
                return np.asarray(sum(others, first))

        if not self.tensor.is_cuda:
            return known(total())
        copied = torch.cuda.current_stream(self.tensor.device).record_event()

        def read() -> Measures:
            copied.synchronize()
            return total()

        return Later(read, copied.query)


def measured(call: Call, arrays: int, rider: Rider | None) -> tuple[Call, Measures]:
    """Return a call that measures its `arrays`, and where. A rider needs a list, or `Packed`."""
    measures = new_measures(arrays + (rider is not None))
    if rider is not None and isinstance(call.x, Packed):
        call = call._replace(x=call.x._replace(rider=rider.beside(call.x.buffer)))
    elif rider is not None:
        feedback: Any = call.feedback
        call = call._replace(
            kind=WITH_RIDER,
            x=[*call.x, rider.beside(call.x[0])],
            codec=[*call.codec, EXACT],
            feedback=None if feedback is None else [*feedback, None],
        )
    return call._replace(measures=measures), measures[:arrays]
