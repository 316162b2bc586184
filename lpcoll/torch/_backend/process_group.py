"""The process group behind `init_process_group("lpcoll")`. torch fixes its methods' names."""

import atexit
import operator
import warnings
import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._stats import PeerStats, Stats
from lpcoll.torch._backend.device_backend import DeviceBackend
from lpcoll.torch._backend.dispatch import serve_calls_from_cpp, with_collectives
from lpcoll.torch._backend.meshes import compare_meshes_by_codec
from lpcoll.torch._backend.monitored_barrier import monitored_barrier
from lpcoll.torch._backend.options import checked_options, lossy_collectives
from lpcoll.torch._backend.runner import Runner
from lpcoll.torch._common.dynamo import uncompiled, uncompiled_methods
from lpcoll.torch._common.work import join_completers

_DEVICE_TYPES = ("cpu", "cuda")

_groups: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


@uncompiled
def create_group(description: Any, pg_options: Mapping[str, Any] | None) -> "ProcessGroup":
    """Connect the ranks that torch describes."""
    options = {"timeout": description.timeout.total_seconds(), **checked_options(pg_options)}
    group = ProcessGroup(description.store, description.group_rank, description.group_size, options)
    group._is_made_by_torch = True
    return group


@atexit.register
def _close_groups() -> None:
    for group in list(_groups):
        group.comm.close()
    join_completers()


@uncompiled_methods
@with_collectives
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """Replaces every method that torch would pass on to a backend in C++, since it has none."""

    use_pg_for_symm_mem_rendezvous = False
    supports_abort_hooks = supports_reconfigure = supports_window = False
    _is_made_by_torch = False

    def __init__(self, store: dist.Store, rank: int, size: int, options: Mapping[str, Any]) -> None:
        super().__init__(rank, size)
        lossy = lossy_collectives(options)
        keywords = {key: value for key, value in options.items() if key != "lossy"}
        self.comm = Communicator.from_store(store, rank, size, **keywords)
        codec = Codec(options.get("codec", "exact"))
        self.runner = Runner(self.comm, options["timeout"], codec, lossy)
        self.pg_options = {key: value for key, value in options.items() if key != "timeout"}
        self._backend = DeviceBackend(weakref.proxy(self))
        self._store = store
        self._name = self._description = ""
        self._splits = 0
        serve_calls_from_cpp()
        if "codec" in options:
            compare_meshes_by_codec()
        _groups.add(self)

    # Statistics

    def stats(self) -> Stats:
        """Return those of the group's latest collective that finished, with the totals so far."""
        return self.comm.stats()

    def peer_stats(self) -> list[PeerStats]:
        """Return what this rank has sent to, and waited for, each rank of the group."""
        return self.comm.peer_stats()

    # Other groups

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Mapping[str, Any] | None = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> "ProcessGroup | None":
        """Return a group of these ranks, or None to any other. Only they need to call it."""
        ranks = [operator.index(rank) for rank in ranks]
        if torch.__version__ < "2.14":  # as Gloo does there
            ranks.sort()
        if not ranks or len(set(ranks) & set(range(self.size()))) != len(ranks):
            raise ValueError(
                f"ranks is {ranks}; give one or more of 0 to {self.size() - 1}, each once"
            )
        options = self._inherited(self.pg_options if opts is None else opts, timeout)
        if self.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"split/{group_name}/{ranks}/", self._store)
        group = ProcessGroup(store, ranks.index(self.rank()), len(ranks), options)
        group._name = group_name or f"{self._name}:split:{ranks}"
        group._description = group_desc or f"{self._description}:split:{self._splits}"
        group._is_made_by_torch = group_name is not None  # `dist.split_group` gives one
        self._splits += 1
        return group

    def merge_remote_group(
        self,
        store: dist.Store,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        """Return a group of the `size` processes that call this with `store`, in their order."""
        name = group_name or f"{self._name}:merge"
        store = dist.PrefixStore(f"{name}/", store)
        rank = (store.add("rank", 1) - 1) % size
        group = ProcessGroup(store, rank, size, self._inherited(self.pg_options, timeout))
        group._name, group._description = name, group_desc or f"{self._description}:merge"
        return group

    def splitGroup(self, *arguments: Any) -> None:
        """C++ would not keep the new group alive. Without this method, it crashes."""
        raise RuntimeError("an lpcoll group is split only by its own method, group.split_group()")

    def _inherited(self, opts: Mapping[str, Any], timeout: timedelta | None) -> dict[str, Any]:
        options = {"timeout": self.timeout, **checked_options(opts)}
        return options if timeout is None else options | {"timeout": _seconds(timeout)}

    # Time and failure

    @property
    def timeout(self) -> float:
        """In seconds."""
        return self.runner.timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self.runner.set_timeout(_seconds(timeout))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = self.timeout if timeout is None else _seconds(timeout)
        restore = self.runner.extend_timeout(seconds + self.timeout)  # so that rank 0 comes first
        try:
            monitored_barrier(self.comm, seconds, wait_all_ranks)
        finally:
            restore()

    def abort(self) -> None:
        self.comm.abort()

    def shutdown(self) -> None:
        self.runner.shut_down(f"destroy_process_group of group {self._name}")

    # What torch asks of a backend

    @property
    def _device_types(self) -> list[torch.device]:
        """torch asks this before `async_save`, and to broadcast a state dict."""
        # While torch 2.16 makes a group, it would take any for a sign of a backend in C++.
        if self._is_made_by_torch and self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device(kind) for kind in _DEVICE_TYPES]

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend if device.type in _DEVICE_TYPES else super()._get_backend(device)

    get_backend = _get_backend

    def _get_sequence_number_for_group(self) -> int:
        return self.runner.calls

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def _has_hooks(self) -> bool:
        return False

    def _enable_collectives_timing(self) -> None:
        """Gloo too ignores it."""

    def _refuse_as_gloo_does(self, *arguments: Any, **keywords: Any) -> None:
        raise RuntimeError(
            "the lpcoll backend, like Gloo, has no coalescing on a device, no windows, and no "
            "hooks for completion or abort"
        )

    _start_coalescing = _end_coalescing = new_window = _refuse_as_gloo_does
    _register_on_completion_hook = _wait_for_pending_works = _refuse_as_gloo_does
    register_abort_hook = unregister_abort_hook = _refuse_as_gloo_does

    def reconfigure(self, *arguments: Any, **keywords: Any) -> None:
        raise RuntimeError("an lpcoll group cannot be reconfigured; make a new group")

    get_reconfigure_handle = reconfigure

    def register_pre_hook(self, *arguments: Any, **keywords: Any) -> None:
        """torch calls these hooks only on the way to a backend in C++."""
        warnings.warn("lpcoll: torch does not call the hooks of an lpcoll group", stacklevel=2)

    register_post_hook = register_pre_hook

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


def _seconds(timeout: timedelta | float) -> float:
    """torch's methods take a float for seconds too."""
    if not isinstance(timeout, timedelta | float):
        raise TypeError(f"timeout must be a timedelta, not {type(timeout).__name__}")
    return timeout if isinstance(timeout, float) else timeout.total_seconds()
