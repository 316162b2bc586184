"""Decides on each model, together with the other ranks."""

import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll.torch._auto.agreement import Agreement
from lpcoll.torch._auto.report import Report, Subject
from lpcoll.torch._hooks.state import HookState

_WITHOUT_STORE = ("mpi", "fake")


class Job:
    """This process's part in a job under LPCOLL_COMPRESS."""

    def __init__(self, codec: Codec | str) -> None:
        self.codec = codec
        self.report = Report(codec)
        self.agreement = Agreement(codec, None, 0)

    def use_default_group(self, group: dist.ProcessGroup | None) -> None:
        """Follow `init_process_group`, and with None `destroy_process_group`."""
        backend, store = dist.distributed_c10d._world.pg_map.get(group, (None, None))
        if store is not None:
            store = None if backend in _WITHOUT_STORE else dist.PrefixStore("lpcoll/auto", store)
        rank = None if group is None else group.rank()
        self.agreement = Agreement(self.codec, store, rank or 0)
        self.report.use_store(store, rank)
        self.report.print_at_exit()

    def has_peers(self, subject: Subject) -> bool:
        """Tell whether a model's gradients travel at all. If not, say so."""
        if all(group.size() == 1 for group in subject.groups):
            self.report.left(subject, "it has only one rank")
        elif dist.is_initialized() and dist.get_backend() == "fake":
            self.report.left(subject, "its process group is fake")
        else:
            return True
        return False

    def compressed(self, subject: Subject, state: HookState) -> None:
        """Note that a model's hooks are in place."""
        self.report.compressed(subject, state._gradients.counters)
