"""Local groups: equally large sets of ranks on one host, within which NCCL does the work."""

import contextlib
import functools
import logging
import math
import socket
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll._deadline import until
from lpcoll.torch import _groups
from lpcoll.torch._common import cuda
from lpcoll.torch._hooks import backends

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_OPS = {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.AVG}
_LINGER_SECONDS = 30.0
_DRAIN_SECONDS = 0.5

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
    """This rank's local group. The current stream waits for its calls, and the caller does not.

    Attributes:
        counterparts: for each place in a local group, the group's ranks that have it.
        backends: those that it has made.
    """

    def __init__(
        self, new_backend: Callable[[list[int]], Any], layout: list[list[int]], rank: int
    ) -> None:
        (members,) = (ranks for ranks in layout if rank in ranks)
        self.rank, self.size = members.index(rank), len(members)
        self.counterparts = [list(ranks) for ranks in zip(*layout, strict=True)]
        self._new_backend = new_backend
        self._backend = new_backend(members)
        self.backends = [self._backend]
        self._is_idle: Callable[[], bool] = lambda: True

    @functools.cached_property
    def across(self) -> Any:
        """A backend of this rank and its counterparts, who must all ask; None if it has none."""
        if len(self.counterparts[self.rank]) == 1:
            return None
        self.backends.append(self._new_backend(self.counterparts[self.rank]))
        return self.backends[-1]

    def mark(self, device: torch.device) -> None:
        """Note that the current stream has work of one of its backends."""
        self._is_idle = cuda.mark_stream(device)

    def reduce_scatter(self, rows: Tensor, op: str, out: Tensor | None = None) -> Tensor:
        """Return the reduction of row `self.rank`, in `out` if there is one."""
        mine = rows.new_empty(rows.shape[1]) if out is None else out
        options = dist.ReduceScatterOptions()
        options.reduceOp = _OPS[op]
        self._backend._reduce_scatter_base(mine, rows.view(-1), options).wait()
        self.mark(mine.device)
        return mine

    def allgather(self, mine: Tensor) -> Tensor:
        """Return a row from each rank."""
        rows = mine.new_empty(self.size, mine.numel())
        self._backend._allgather_base(rows.view(-1), mine.view(-1)).wait()
        self.mark(mine.device)
        return rows

    def close(self) -> None:
        """Let the last call end first: a slower member still needs this one's part.

        The backend's own shutdown would wait for ever for ranks that are stuck.
        """
        with contextlib.suppress(RuntimeError):  # a GPU that has failed has nothing to finish
            if not any(self._is_idle() for _ in until(_LINGER_SECONDS, longest_pause=0.01)):
                logging.getLogger("lpcoll").warning(
                    "lpcoll: abandoned the local group's collectives that the GPU had not finished "
                    "within %g s; the last gradients are undefined",
                    _LINGER_SECONDS,
                )
        if len(self.backends) > 1:
            # Between hosts, NCCL's kernel may end while its proxy thread still has bytes to send.
            for _ in until(_DRAIN_SECONDS, longest_pause=0.05):
                pass
        backends.abort(self.backends)


def local_group_of(group: dist.ProcessGroup, device: torch.device) -> LocalGroup | None:
    """Return None if the group's backend is not to be used, or if this rank would be alone."""
    parent = backends.nccl_of(group, device)
    if parent is None:
        return None
    if group not in _by_group:
        _by_group[group] = _form(group, parent, device)
    return _by_group[group]


def _form(group: dist.ProcessGroup, parent: Any, device: torch.device) -> LocalGroup | None:
    host = socket.gethostname(), _BOOT_ID.read_text() if _BOOT_ID.exists() else ""  # as the core's
    hosts, tokens = zip(*_groups.gather_objects(group, device, (host, uuid.uuid4())), strict=True)
    layout = divide(hosts)
    if len(layout[0]) == 1:
        return None
    store, rank = dist.distributed_c10d._get_process_group_store(group), group.rank()

    def new_backend(members: list[int]) -> Any:
        prefix = f"lpcoll/{tokens[members[0]]}/{members[1]}"  # no two share their first two ranks
        with cuda.using(device):
            own_store = dist.PrefixStore(prefix, store)
            return backends.new_like(parent, own_store, members.index(rank), len(members))

    with cuda.using(device):
        local_group = LocalGroup(new_backend, layout, rank)
        weakref.finalize(group, local_group.close)
        local_group.allgather(torch.zeros(1, device=device))  # NCCL connects now, not in backward
    return local_group
