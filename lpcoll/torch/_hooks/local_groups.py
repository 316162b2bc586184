"""Local groups: equally large sets of ranks on one host, within which NCCL does the work."""

import contextlib
import math
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll._bootstrap.rendezvous import until
from lpcoll.torch import _groups
from lpcoll.torch._common import cuda

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_OPS = {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.AVG}
_LINGER_SECONDS = 30.0


def _new_nccl(parent: Any, store: dist.Store, rank: int, size: int) -> Any:
    # Not dist.new_group(), which all ranks of the job must call. With use_local_synchronization it
    # still needs them under a device_id, and needs its members to have equally many groups.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = getattr(parent, "wrapped_pg", parent).options._timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


# The backends that are faster within a host than lpcoll, and how to make one like `parent`.
BACKENDS: dict[str, Callable[[Any, dist.Store, int, int], Any]] = {"nccl": _new_nccl}

# An NCCL communicator takes much of a GPU's memory, so the models of a group share one.
_by_group: "weakref.WeakKeyDictionary[Any, LocalGroup | None]" = weakref.WeakKeyDictionary()


def divide(hosts: Sequence[Hashable]) -> list[list[int]]:
    """Cut each host's ranks into local groups, of the largest size that all hosts can fill."""
    by_host: dict[Hashable, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    size = math.gcd(*map(len, by_host.values()))
    return [
        ranks[at : at + size] for ranks in by_host.values() for at in range(0, len(ranks), size)
    ]


class LocalGroup:
    """This rank's local group. The current stream waits for its calls, and the caller does not."""

    def __init__(self, backend: Any, layout: list[list[int]]) -> None:
        self._backend = backend
        self._is_idle: Callable[[], bool] = lambda: True
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        # For each place in a local group, the group's ranks that have it.
        self.counterparts = [list(ranks) for ranks in zip(*layout, strict=True)]

    def reduce_scatter(self, rows: Tensor, op: str) -> Tensor:
        """Return the reduction of row `self.rank`."""
        mine, options = rows.new_empty(rows.shape[1]), dist.ReduceScatterOptions()
        options.reduceOp = _OPS[op]
        self._backend._reduce_scatter_base(mine, rows.view(-1), options).wait()
        self._is_idle = cuda.mark_stream(mine.device)
        return mine

    def allgather(self, mine: Tensor) -> Tensor:
        """Return a row from each rank."""
        rows = mine.new_empty(self.size, mine.numel())
        self._backend._allgather_base(rows.view(-1), mine.view(-1)).wait()
        self._is_idle = cuda.mark_stream(mine.device)
        return rows

    def close(self) -> None:
        """Let the last call end first: a slower member still needs this one's part.

        The backend's own shutdown would wait for ever for ranks that are stuck.
        """
        with contextlib.suppress(RuntimeError):  # a GPU that has failed has nothing to finish
            for _ in until(time.monotonic() + _LINGER_SECONDS, longest_pause=0.01):
                if self._is_idle():
                    break
        self._backend.abort()


def local_group_of(group: dist.ProcessGroup, device: torch.device) -> LocalGroup | None:
    """Return None if the group's backend is not to be used, or if this rank would be alone."""
    try:
        parent = group._get_backend(device)
    except RuntimeError:
        return None
    if parent.name() not in BACKENDS:
        return None
    if group not in _by_group:
        _by_group[group] = _form(group, parent, device)
    return _by_group[group]


def _form(group: dist.ProcessGroup, parent: Any, device: torch.device) -> LocalGroup | None:
    host = socket.gethostname(), _BOOT_ID.read_text() if _BOOT_ID.exists() else ""  # as the core's
    hosts, tokens = zip(*_groups.gather_objects(group, device, (host, uuid.uuid4())), strict=True)
    layout = divide(hosts)
    (members,) = (ranks for ranks in layout if group.rank() in ranks)
    if len(members) == 1:
        return None
    store = dist.PrefixStore(f"lpcoll/local_group/{tokens[members[0]]}", group.get_group_store())
    with cuda.using(device):
        backend = BACKENDS[parent.name()](parent, store, members.index(group.rank()), len(members))
        local_group = LocalGroup(backend, layout)
        weakref.finalize(group, local_group.close)
        local_group.allgather(torch.zeros(1, device=device))  # NCCL connects now, not in backward
    return local_group
