"""The process group behind `init_process_group("lpcoll")`. torch fixes its methods' names."""

import atexit
import contextlib
import functools
import math
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll._communicator import Communicator
from lpcoll._drain import drain_and_close
from lpcoll.torch._backend.operation import (
    Operation,
    Tensors,
    check_counts,
    check_dtypes,
    counts,
    joined,
    movable,
)
from lpcoll.torch._common.arguments import check_keywords, keywords_of
from lpcoll.torch._common.reductions import bitwise_fold, core_op, premultiplied, sparse_sum
from lpcoll.torch._common.work import Work, copy_into, join_completers

_DEVICE_TYPES = ("cpu", "cuda")

_groups: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


def create_group(description: Any, pg_options: Mapping[str, Any] | None) -> "ProcessGroup":
    """Connect the ranks that torch describes. `pg_options` are keywords of `Communicator`."""
    if not isinstance(pg_options, Mapping | None):
        raise TypeError(
            "pg_options for lpcoll must be a dict of Communicator's keywords, such as "
            f"{{'codec': 'int8'}}, not {type(pg_options).__name__}"
        )
    known = keywords_of(Communicator, Communicator.from_store)
    check_keywords("pg_options of init_process_group() or new_group()", pg_options or {}, known)
    options = {"timeout": description.timeout.total_seconds(), **(pg_options or {})}
    comm = Communicator.from_store(
        description.store, description.group_rank, description.group_size, **options
    )
    return ProcessGroup(comm, description.store, options["timeout"])


@atexit.register
def _close_groups() -> None:
    for group in list(_groups):
        group.comm.close()
    join_completers()


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """Each collective takes torch's options last, and returns a `Work`."""

    supports_splitting = False  # torch asks when `init_process_group` is given a `device_id`

    def __init__(self, comm: Communicator, store: dist.Store, timeout: float) -> None:
        super().__init__(comm.rank, comm.size)
        self.comm = comm
        self.timeout = timeout
        self._store = store
        self._name = self._description = ""
        self._unfinished: deque[Work] = deque()
        # `join` hands the Work of a one-element all-reduce to DDP's reducer, which calls it up to
        # a whole step later, but does not keep the Python object alive.
        self._recent_counts: deque[Work] = deque(maxlen=1024)
        _groups.add(self)

    def _work(self, operation: Operation, outputs: Tensors) -> Work:
        self._deliver_finished()
        work = Work(operation.requests, outputs, operation.afterwards)
        if operation.requests:
            self._unfinished.append(work)
        else:
            work.wait()
        return work

    def _deliver_finished(self) -> None:
        """As with Gloo, a result is there after a later blocking call, even if nobody waited."""
        # Other threads and signal handlers come here too. A lock could deadlock the latter.
        try:
            while self._unfinished and (oldest := self._unfinished[0]).is_completed():
                with contextlib.suppress(ValueError):  # one of them has removed it
                    self._unfinished.remove(oldest)
        except IndexError:  # or has removed the last
            pass

    # Reductions use the group's codec.

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        work = self.allreduce_coalesced([_only(tensors)], opts)
        if _only(tensors).numel() == 1 and getattr(opts, "asyncOp", True):
            self._recent_counts.append(work)
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        operation, op = Operation(self.comm, opts), _reduce_op(opts)
        fused = []
        for tensor in tensors:
            if tensor.is_sparse:
                total = sparse_sum(self.comm, tensor, op)
                operation.afterwards.append(functools.partial(copy_into, tensor, total))
            elif function := bitwise_fold(op, tensor):
                operation.fold("allgather", tensor, tensor, function)
            else:
                fused.append(tensor)
        if fused:
            inputs = [premultiplied(tensor, op) for tensor in fused]
            operation.call("allreduce", inputs, out=fused, op=core_op(op))
        return self._work(operation, tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        operation = Operation(self.comm, opts)
        self._reduce(operation, _only(tensors), _only(tensors), opts.rootRank, opts.reduceOp)
        return self._work(operation, tensors)

    def _reduce(self, operation: Operation, x: Tensor, out: Tensor, root: int, op: Any) -> None:
        output = out if root == self.comm.rank else None
        if function := bitwise_fold(op, x):
            operation.fold("allgather", x, output, function)
        else:
            operation.call("reduce", premultiplied(x, op), root, out=output, op=core_op(op))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        parts = self._one_per_rank(_only(inputs))
        if len(set(counts(parts))) == 1:
            return self.reduce_scatter_single(_only(outputs), joined(parts), opts)
        operation = Operation(self.comm, opts)
        for root, part in enumerate(parts):
            self._reduce(operation, part, _only(outputs), root, _reduce_op(opts))
        return self._work(operation, outputs)

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        operation, op = Operation(self.comm, opts), _reduce_op(opts)
        for output, x in zip(outputs, inputs, strict=True):
            if function := bitwise_fold(op, x):
                operation.fold("alltoall", x, output, function)
            else:
                operation.call("reduce_scatter", premultiplied(x, op), output, op=core_op(op))
        return self._work(operation, outputs)

    # The other collectives are exact.

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        operation = Operation(self.comm, opts)
        operation.move("broadcast", _only(tensors), opts.rootRank)
        return self._work(operation, tensors)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        operation = Operation(self.comm, opts)
        self._allgather(operation, _only(outputs), _only(inputs))
        return self._work(operation, _only(outputs))

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        operation = Operation(self.comm, opts)
        for x, *parts in zip(inputs, *self._one_per_rank(outputs), strict=True):
            self._allgather(operation, parts, x)
        return self._work(operation, [part for parts in outputs for part in parts])

    def _allgather(self, operation: Operation, parts: Tensors, x: Tensor) -> None:
        if len(set(counts(self._one_per_rank(parts)))) == 1:
            operation.move("allgather", x, operation.staging_for(parts, x))
            return
        check_dtypes(parts, x)
        copy_into(parts[self.comm.rank], x)
        for root, part in enumerate(parts):
            operation.move("broadcast", part, root)

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        operation = Operation(self.comm, opts)
        for output, x in zip(outputs, inputs, strict=True):
            operation.move("allgather", x, output)
        return self._work(operation, outputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        operation, x = Operation(self.comm, opts), _only(inputs)
        parts, flat = [], None
        if opts.rootRank == self.comm.rank:
            parts = self._one_per_rank(_only(outputs))
            check_counts(parts, x)
            flat = operation.staging_for(parts, x)
        operation.call("gather", movable(x), movable(flat), opts.rootRank)
        return self._work(operation, parts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        operation, output, flat = Operation(self.comm, opts), _only(outputs), None
        if opts.rootRank == self.comm.rank:
            parts = self._one_per_rank(_only(inputs))
            check_counts(parts, output)
            flat = joined(parts)
        operation.call("scatter", movable(flat), movable(output), opts.rootRank)
        return self._work(operation, outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        operation, x = Operation(self.comm, opts), joined(self._one_per_rank(inputs))
        flat = operation.staging_for(self._one_per_rank(outputs), x)
        operation.move("alltoall", x, flat, send_counts=counts(inputs), recv_counts=counts(outputs))
        return self._work(operation, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        x: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        operation = Operation(self.comm, opts)
        sent, received = self._row_counts(x, input_rows), self._row_counts(output, output_rows)
        operation.move("alltoall", x, output, send_counts=sent, recv_counts=received)
        return self._work(operation, [output])

    def barrier(self, opts: Any = None) -> Work:
        operation = Operation(self.comm, opts)
        if operation.blocking and opts.timeout.total_seconds() > 0:
            Work([self.comm.ibarrier()]).wait(opts.timeout)
        else:
            operation.call("barrier")
        return self._work(operation, [])

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        return Work([self.comm.isend(movable(_only(tensors)), dst, tag)], tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> Work:
        return Work([self.comm.irecv(movable(_only(tensors)), src, tag)], tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # Earlier releases of torch call these names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _one_per_rank(self, entries: Sequence[Any]) -> list[Any]:
        if len(entries) != self.comm.size:
            raise ValueError(
                f"the list has {len(entries)} entries; give one for each of {self.comm.size} ranks"
            )
        return list(entries)

    def _row_counts(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """Turn split sizes along the first dimension into counts of elements."""
        size = self.comm.size
        if not rows and len(tensor) % size:
            raise ValueError(f"{len(tensor)} rows do not divide by {size} ranks; give split sizes")
        row = math.prod(tensor.shape[1:])
        return [count * row for count in rows or [len(tensor) // size] * size]

    def abort(self) -> None:
        self.comm.abort()

    def shutdown(self) -> None:
        # As Gloo does, since peers may be waiting for the pending calls.
        drain_and_close(self.comm._handle, f"destroy_process_group of group {self._name}")
        self._deliver_finished()

    @property
    def _device_types(self) -> list[torch.device]:
        """torch asks this before `async_save`, and to broadcast a state dict."""
        # While torch 2.16 makes a group, it would take any for a sign of a backend in C++.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device(kind) for kind in _DEVICE_TYPES]

    def _get_backend(self, device: torch.device) -> Any:
        """torch expects one for each of those types. A Python group is its own."""
        return self if device.type in _DEVICE_TYPES else super()._get_backend(device)

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "lpcoll"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _only(entries: Sequence[Any]) -> Any:
    """torch's lists date from when one process drove several devices."""
    if len(entries) != 1:
        raise ValueError(f"lpcoll takes one tensor for each process, not {len(entries)}")
    return entries[0]


def _reduce_op(opts: Any) -> dist.ReduceOp:
    """Groups also take a bare op, or nothing, in place of options."""
    return getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
