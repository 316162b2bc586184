"""Communicators over the ranks of torch's process groups."""

from collections.abc import Sequence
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
