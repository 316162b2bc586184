"""A trainer whose ranks each hold a shard of the weights, as under FSDP2."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from lpcoll.torch._sync.tensors import Tensors, is_sharded, tied_names

WholeTensors = Iterator[tuple[list[str], torch.Tensor]]


class Trainer:
    """The ranks that hold the weights between them. Without DTensors it is this rank alone."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        meshes = [x.device_mesh for x in tensors.values() if is_sharded(x)]
        self._mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)

    @property
    def is_first(self) -> bool:
        """Whether this is the first of the ranks."""
        return self._mesh is None or not any(self._mesh.get_coordinate())

    @contextlib.contextmanager
    def gathering(self) -> Iterator[WholeTensors]:
        """Give each tensor with its names. All ranks gather them, one at a time.

        Those that a rank has not taken are gathered at the end, even after an error, since the
        other ranks are in those collectives.
        """
        tensors = self._whole_tensors()
        try:
            yield tensors
        except Exception:
            deque(tensors, maxlen=0)
            raise
        deque(tensors, maxlen=0)

    def _whole_tensors(self) -> WholeTensors:
        for names in tied_names(self.tensors):
            x = self.tensors[names[0]].detach()
            yield names, x.to(x.device_mesh.device_type).full_tensor() if is_sharded(x) else x

    def from_all(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        values = [value]
        for group in self._mesh.get_all_groups() if self._mesh else ():
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, values, group)
            values = [each for part in gathered for each in part]
        return values

    def together(self, work: Callable[[], Any]) -> Any:
        """Run `work` on every rank, and return its result on the first where that is not None.

        If it raises on one rank, all raise, so that none goes on to a collective alone.
        """
        try:
            result = work()
        except Exception as error:
            self.from_all((None, error))
            raise
        results, errors = zip(*self.from_all((result, None)), strict=True)
        for failure in filter(None, errors):
            raise failure
        return next((each for each in results if each is not None), None)
