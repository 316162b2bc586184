"""The way that a group's gradients and weights take: all through lpcoll, or only their shards.

Each collective also tells how many bytes an exact, bandwidth-optimal one would have had lpcoll
send.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._errors import Error
from lpcoll._request import Request
from lpcoll._stats import Stats
from lpcoll.torch import _groups
from lpcoll.torch._common.cuda import SideStream
from lpcoll.torch._hooks import local_groups
from lpcoll.torch._hooks.gradients import WHOLE, Share
from lpcoll.torch._hooks.local_groups import LocalGroup
from lpcoll.torch._hooks.shards import Table


class Transfer(NamedTuple):
    """An all-reduce under way. All ranks must `finish` theirs in the same order."""

    request: Request
    finish: Callable[[], Stats]
    exact_bytes: int


def open_route(
    group: dist.ProcessGroup, device: torch.device, options: Mapping[str, Any]
) -> "Route":
    """Connect the ranks of `group`, with keywords of `Communicator`. Collective."""
    local_group = local_groups.local_group_of(group, device)
    if local_group is None:
        return Route(_groups.connect(group, device, **options))
    comm = _groups.connect(group, device, local_group.counterparts[local_group.rank], **options)
    return _ShardedRoute(comm, local_group, device)


class Route:
    """All ranks are in `comm`."""

    def __init__(self, comm: Communicator, share: Share = WHOLE) -> None:
        self.comm = comm
        self.share = share
        self.size = comm.size * share.parts
        self.rank = comm.rank

    def count(self, flag: bool) -> int:
        """Return the number of ranks whose flag is set."""
        return int(self.comm.allreduce(int(flag)))

    def start_allreduce(self, tensors: list[Tensor], op: str, **options: Any) -> Transfer:
        """Start to reduce flat tensors in place."""
        request = self.comm.iallreduce(tensors, op=op, **options)
        return Transfer(request, request.stats, self._exact_allreduce_bytes(tensors))

    def allreduce(self, x: Tensor, out: Tensor, op: str, **options: Any) -> int:
        """Reduce `x` into `out`."""
        self.comm.allreduce(x, out=out, op=op, **options)
        return self._exact_allreduce_bytes([x])

    def reduce_scatter(self, rows: Tensor, out: Tensor, op: str, **options: Any) -> int:
        """Reduce a row for each rank, and put this rank's into `out`."""
        self.comm.reduce_scatter(rows, out, op=op, **options)
        return self._exact_row_bytes(out)

    def allgather(self, mine: Tensor, rows: Tensor, codec: Codec) -> int:
        """Fill a row from each rank."""
        self.comm.allgather(mine, rows, codec=codec)
        return self._exact_row_bytes(mine)

    def _exact_allreduce_bytes(self, tensors: Sequence[Tensor]) -> int:
        mine = sum(self.share.of(tensor.numel()) * tensor.itemsize for tensor in tensors)
        return int(2 * mine * (self.comm.size - 1) // self.comm.size)

    def _exact_row_bytes(self, row: Tensor) -> int:
        return int(row.nbytes * (self.comm.size - 1))


class _ShardedRoute(Route):
    """A local group reduces and gathers exactly, and `comm` has one rank from each local group.

    The local group's calls are all made on the caller's thread, never when something happens to
    complete. That keeps their order the same on all its ranks, without which NCCL would hang.
    """

    def __init__(self, comm: Communicator, local_group: LocalGroup, device: torch.device) -> None:
        super().__init__(comm, Share(local_group.rank, local_group.size))
        self._local_group = local_group
        self._members = local_group.counterparts[local_group.rank]
        self.rank = self._members[comm.rank]
        self._device = device
        self._side = SideStream(device)
        self._ranks_by_place = torch.tensor(local_group.counterparts, device=device).view(-1)

    def count(self, flag: bool) -> int:
        flags = self._local_group.allgather(torch.tensor([int(flag)], device=self._device))
        with self._naming_ranks():
            return int(self.comm.allreduce(int(flags.sum())))

    def start_allreduce(self, tensors: list[Tensor], op: str, **options: Any) -> Transfer:
        # Every temporary is made and used on the side stream, so the allocator needs no telling.
        local_group, tables = self._local_group, Table.by_dtype(tensors, self._local_group.size)
        with self._side.branch():
            rows = [local_group.reduce_scatter(table.pack(tensors), op) for table in tables]
            shards: dict[int, Tensor] = {}
            for table, row in zip(tables, rows, strict=True):
                shards |= table.cells(row)
            with self._naming_ranks():
                arrays = [shards[index] for index in range(len(tensors))]
                request = self.comm.iallreduce(arrays, op=op, **options)

        def finish() -> Stats:
            with self._naming_ranks():
                stats = request.stats()
            with self._side.branch():
                for table, row in zip(tables, rows, strict=True):
                    table.unpack(local_group.allgather(row.to(table.dtype)), tensors)
            self._side.merge()
            return stats

        return Transfer(request, finish, self._exact_allreduce_bytes(tensors))

    def allreduce(self, x: Tensor, out: Tensor, op: str, **options: Any) -> int:
        transfer = self.start_allreduce([out.copy_(x).view(-1)], op, **options)
        transfer.finish()
        return transfer.exact_bytes

    def reduce_scatter(self, rows: Tensor, out: Tensor, op: str, **options: Any) -> int:
        wide = rows[self._ranks_by_place].to(torch.promote_types(rows.dtype, torch.float32))
        partial = self._local_group.reduce_scatter(wide.view(self._local_group.size, -1), op)
        mine = partial.new_empty(out.shape)
        with self._naming_ranks():
            self.comm.reduce_scatter(partial, mine, op=op, **options)
        out.copy_(mine)
        return self._exact_row_bytes(out)

    def allgather(self, mine: Tensor, rows: Tensor, codec: Codec) -> int:
        across = mine.new_empty(self.comm.size, mine.numel())
        with self._naming_ranks():
            self.comm.allgather(mine, across, codec=codec)
        rows[self._ranks_by_place] = self._local_group.allgather(across).view_as(rows)
        return self._exact_row_bytes(mine)

    @contextlib.contextmanager
    def _naming_ranks(self) -> Iterator[None]:
        """The communicator numbers its ranks anew, and users know only the group's numbers."""
        try:
            yield
        except Error as error:
            if error.rank is None:
                raise
            rank = self._members[error.rank]
            message = (
                f"{error} (rank {error.rank} between hosts is the process group's rank {rank})"
            )
            raise type(error)(message, rank) from None
