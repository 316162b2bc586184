"""The trainer's side: it makes versions, and sends them or writes them to files.

Every rank of a sharded trainer makes each call. One of them leads: it keeps the snapshot and
encodes, while the others only help to gather the tensors.
"""

from functools import partial
from pathlib import Path

from lpcoll._communicator import Communicator
from lpcoll.torch._sync import protocol
from lpcoll.torch._sync.files import write_atomically
from lpcoll.torch._sync.layout import Dtypes, Layout, as_held, layout_of, narrowed
from lpcoll.torch._sync.result import SyncResult
from lpcoll.torch._sync.shards import Trainer
from lpcoll.torch._sync.snapshot import Snapshot, entries_of
from lpcoll.torch._sync.update import parse

_NOTHING = memoryview(b"")


class Publisher:
    """What a trainer keeps from one version to the next."""

    def __init__(self, dtypes: Dtypes) -> None:
        self._dtypes = dtypes
        self._snapshot: Snapshot | None = None
        self._held: Layout = {}  # by the workers of the last broadcast
        self._sent = 0  # the last version that any worker may have got, even from a failed call

    def broadcast(
        self, trainer: Trainer, comm: Communicator | None, root: int, last: int
    ) -> tuple[SyncResult, memoryview]:
        """Make the version after `last`, and send it. On the root, also return its update."""
        layout = narrowed(layout_of(trainer.tensors), self._dtypes)
        if comm is None or comm.rank != root:
            return _follow_broadcast(trainer, comm, root), _NOTHING
        data = _NOTHING

        def send(admission: protocol.Admission) -> SyncResult:
            nonlocal data
            if admission.workers:
                self._held = admission.layout
            self._sent = max(self._sent, last, admission.version) + 1
            snapshot, data = self._encode(trainer, layout, self._sent)
            return _send(comm, admission.workers, snapshot, data)

        with protocol.aborting(comm):
            admission = trainer.together(partial(protocol.admit, comm, layout))
            if not admission.problem:
                result: SyncResult = trainer.together(partial(send, admission))
        if admission.problem:
            raise ValueError(admission.problem)
        return result, data

    def save(
        self, trainer: Trainer, leads: bool, last: int, path: Path, *, full: bool
    ) -> SyncResult:
        """Make the version after `last`, and write it. If that fails, there is no such version."""
        layout = narrowed(layout_of(trainer.tensors), self._dtypes)

        def write() -> SyncResult:
            version = max(self._sent, last) + 1
            snapshot, data = self._encode(trainer, layout, version, full=full)
            write_atomically(path, data)
            snapshot.advance(parse(data))
            return SyncResult(version, len(data))

        result: SyncResult = trainer.together(write if leads else partial(_help_to_gather, trainer))
        return result

    def _encode(
        self, trainer: Trainer, layout: Layout, version: int, *, full: bool = False
    ) -> tuple[Snapshot, memoryview]:
        with trainer.gathering() as tensors:
            snapshot = self._snapshot_for(trainer, layout)
            return snapshot, snapshot.encode(trainer, tensors, version, full=full)

    def _snapshot_for(self, trainer: Trainer, layout: Layout) -> Snapshot:
        entries = entries_of(trainer, as_held(layout, self._held))
        if self._snapshot is None or self._snapshot.entries != entries:
            self._snapshot = None  # so that there are never two
            self._snapshot = Snapshot(entries)
        return self._snapshot


def _send(
    comm: Communicator, workers: list[int], snapshot: Snapshot, data: memoryview
) -> SyncResult:
    """Give each worker what it needs, and advance the snapshot."""
    update, digests = parse(data), protocol.digests(comm, workers)
    version = update.state.version
    equal = [rank for rank in workers if digests[rank] == update.state.digest]
    behind = [rank for rank in workers if digests[rank] != update.state.digest]
    stale = [rank for rank in behind if update.base and digests[rank] != update.base.digest]

    protocol.deliver(comm, equal, version, _NOTHING)
    sent = protocol.deliver(comm, sorted({*behind} - {*stale}), version, data)
    snapshot.advance(update)
    if stale:  # last, so that the others do not wait for it
        sent += protocol.deliver(comm, stale, version, snapshot.full_copy())
    return SyncResult(version, sent)


def _follow_broadcast(trainer: Trainer, comm: Communicator | None, root: int) -> SyncResult:
    """Take the steps of `Publisher.broadcast` on a rank of the trainer that is not the root."""

    def join() -> None:
        if comm:
            protocol.join(comm, root, None, 0)

    with protocol.aborting(comm):
        admission: protocol.Admission = trainer.together(join)
        if not admission.problem:
            result: SyncResult = trainer.together(partial(_help_to_gather, trainer))
    if admission.problem:
        raise ValueError(admission.problem)
    return result


def _help_to_gather(trainer: Trainer) -> None:
    with trainer.gathering():
        pass
