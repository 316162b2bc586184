"""Communicators over the ranks of torch's process groups."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lpcoll._bootstrap.rendezvous import Rendezvous
from lpcoll._communicator import Communicator
from lpcoll.torch._backend.process_group import ProcessGroup
from lpcoll.torch._common import cuda


def connect(
    group: dist.ProcessGroup,
    device: torch.device,
    members: Sequence[int] | None = None,
    /,
    **options: Any,
) -> Communicator:
    """Return a new communicator with the ranks, and by default the timeout, of `group`.

    The group itself is the rendezvous, so any backend and any launcher will do. If its ranks
    divide into several communicators, each gives the `members` of its own.
    """
    ranks = members or range(group.size())

    def allgather(mine: bytes, timeout: float) -> bytes:
        everyone = gather_objects(group, device, mine)
        return b"".join(everyone[rank] for rank in ranks)

    rendezvous = Rendezvous(ranks.index(group.rank()), len(ranks), allgather)
    return Communicator(rendezvous, **{**_timeout_of(group, device), **options})


def connect_mesh(
    mesh: Sequence[dist.ProcessGroup], device: torch.device, /, **options: Any
) -> Communicator:
    """Like `connect`, for all ranks of a mesh: this rank's group in each dimension."""
    size = math.prod(group.size() for group in mesh)
    rendezvous = Rendezvous(
        rank_in(mesh), size, lambda mine, timeout: b"".join(gather_over(mesh, device, mine))
    )
    return Communicator(rendezvous, **{**_timeout_of(mesh[0], device), **options})


def rank_in(mesh: Sequence[dist.ProcessGroup], moved: Mapping[int, int] | None = None) -> int:
    """Number this rank, or the one whose ranks in some groups differ. The first varies fastest."""
    rank = 0
    for axis, group in reversed(list(enumerate(mesh))):
        rank = rank * group.size() + (moved or {}).get(axis, group.rank())
    return rank


def gather_over(mesh: Sequence[dist.ProcessGroup], device: torch.device, mine: Any) -> list[Any]:
    """Return the objects of all ranks of a mesh, in the order of `rank_in`."""
    everyone = [mine]
    for group in mesh:
        everyone = [each for row in gather_objects(group, device, everyone) for each in row]
    return everyone


def gather_objects(group: dist.ProcessGroup, device: torch.device, mine: Any) -> list[Any]:
    """Return every rank's object. `device` is this rank's own, which need not be the current."""
    everyone = [None] * group.size()
    with cuda.using(device):
        dist.all_gather_object(everyone, mine, group=group)
    return everyone


def _timeout_of(group: dist.ProcessGroup, device: torch.device) -> dict[str, float]:
    """torch has no public way to ask, and not every backend can tell."""
    if isinstance(group, ProcessGroup):
        return {"timeout": group.timeout}
    try:
        return {"timeout": group._get_backend(device).options._timeout.total_seconds()}
    except (AttributeError, RuntimeError):
        return {}
