"""Communicators over the ranks of torch's process groups."""

from typing import Any

import torch
import torch.distributed as dist

from lpcoll._communicator import Communicator
from lpcoll._meeting import Meeting
from lpcoll.torch._backend import ProcessGroup


def connect(group: dist.ProcessGroup, **options: Any) -> Communicator:
    """Return a new communicator with the ranks, and by default the timeout, of `group`.

    The ranks meet through the group itself, so any backend and any launcher will do.
    """

    def allgather(mine: bytes, timeout: float) -> bytes:
        everyone = [b""] * group.size()
        dist.all_gather_object(everyone, mine, group=group)
        return b"".join(everyone)

    meeting = Meeting(group.rank(), group.size(), allgather)
    return Communicator(meeting, **{**_timeout_of(group), **options})


def _timeout_of(group: dist.ProcessGroup) -> dict[str, float]:
    """torch has no public way to ask, and not every backend can tell."""
    if isinstance(group, ProcessGroup):
        return {"timeout": group.timeout}
    try:
        return {"timeout": group._get_backend(torch.device("cpu")).options._timeout.total_seconds()}
    except (AttributeError, RuntimeError):
        return {}
