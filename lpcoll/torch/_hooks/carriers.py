"""The all-to-all and the all-gather of an exchange, for each kind of torch's backends."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lpcoll.torch._hooks import backends
from lpcoll.torch._hooks.watch import Watch

Wait = Callable[[], object]

_POLL_SECONDS = 0.05
_TAG = 0x6C70636C  # "lpcl", apart from the user's own sends


def carrier_of(group: dist.ProcessGroup, device: torch.device, watch: Watch) -> "Carrier":
    """Return the way to move bytes on `device` among all ranks of a group."""
    if backends.nccl_of(group, device) is not None:
        return Carrier(group)
    if device.type == "cpu" and backends.backend_of(group, device).name() == "gloo":
        return _GlooCarrier(group, watch)
    return _BlockingCarrier(group, watch)


class Carrier:
    """Starts collectives on NCCL, for which only the current stream waits.

    `group` is a process group or a backend. With None, this rank is alone and makes no collective.
    """

    is_stream_ordered = True

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def alltoall(self, out: Tensor, x: Tensor, out_splits: list[int], splits: list[int]) -> Wait:
        """Send each rank its split of flat `x`. This rank's own splits are empty."""
        options = dist.AllToAllOptions()
        return self._wait_for(self._group.alltoall_base(out, x, out_splits, splits, options))

    def allgather(self, rows: Tensor) -> Wait:
        """Fill the other ranks' rows from their own."""
        return self._wait_for(self._group._allgather_base(rows.view(-1), rows[self.rank]))

    def _wait_for(self, work: Any) -> Wait:
        wait: Wait = work.wait
        return wait


class _BlockingCarrier(Carrier):
    """The CPU waits; by polling, since a backend's wait heeds neither Ctrl-C nor a third rank."""

    is_stream_ordered = False

    def __init__(self, group: Any, watch: Watch) -> None:
        super().__init__(group)
        self._watch = watch

    def _wait_for(self, work: Any) -> Wait:
        def has_ended() -> bool:
            with contextlib.suppress(RuntimeError):  # the last wait tells if it was no timeout
                work.wait(timedelta(seconds=_POLL_SECONDS))
            return bool(work.is_completed())

        def wait() -> None:
            self._watch.wait_until(has_ended)
            work.wait()

        return wait


class _GlooCarrier(_BlockingCarrier):
    """Builds both collectives from the group's sends and receives, with the receives first.

    Gloo sends only once the receiver has said that it is ready. Its own collectives say so after
    they have begun to send, behind their data, so a link carries one direction at a time.
    """

    def alltoall(self, out: Tensor, x: Tensor, out_splits: list[int], splits: list[int]) -> Wait:
        return self._swap(out.split(out_splits), x.split(splits))

    def allgather(self, rows: Tensor) -> Wait:
        return self._swap(rows.unbind(), [rows[self.rank]] * self.size)

    def _swap(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> Wait:
        peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        works = [self._group.recv([incoming[p]], p, _TAG) for p in peers if len(incoming[p])]
        works += [self._group.send([outgoing[p]], p, _TAG) for p in peers if len(outgoing[p])]
        return lambda: self._wait_for_all(works)

    def _wait_for_all(self, works: list[Any]) -> None:
        """On a thread, because these cannot be polled: a timeout closes the group's links."""
        errors: list[RuntimeError] = []
        ended = threading.Event()

        def wait() -> None:
            try:
                while works:
                    works[-1].wait()
                    works.pop()
            except RuntimeError as error:
                errors.append(error)
            finally:
                ended.set()

        thread = threading.Thread(target=wait, name="lpcoll-gloo", daemon=True)
        thread.start()
        try:
            self._watch.wait_until(lambda: ended.wait(_POLL_SECONDS))
        finally:
            while not ended.wait(_POLL_SECONDS):  # that is the one way to abort Gloo
                with contextlib.suppress(RuntimeError, IndexError):
                    works[-1].wait(timedelta(milliseconds=1))
        if errors:
            raise errors[0]
