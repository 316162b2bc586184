"""The ranks that hold the shards of one model, and so must go on or stop together."""

import secrets
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll.torch._averager.weights import mesh_of


class Site:
    """The ranks of the parameters' device mesh. Without DTensors it is this rank alone."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        meshes = [mesh for p in parameters if (mesh := mesh_of(p)) is not None]
        self._mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)

    def largest(self, value: int) -> int:
        """Return the largest of the ranks' values. Collective."""
        if self._mesh is None:
            return value
        values = torch.tensor([value], dtype=torch.int64, device=self._mesh.device_type)
        for group in self._mesh.get_all_groups():
            dist.all_reduce(values, dist.ReduceOp.MAX, group)
        return int(values)

    def is_same(self, value: int) -> bool:
        """Tell whether all ranks have one value. Collective."""
        return self.largest(value) == -self.largest(-value)

    def new_name(self) -> int:
        """Return a number that tells this site from others. Collective."""
        return self.largest(secrets.randbits(63))
