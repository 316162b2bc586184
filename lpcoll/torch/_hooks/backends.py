"""Tells NCCL from torch's other backends, makes more of it, and aborts it."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

# They are faster within a host than lpcoll, and waiting for their work holds up only a stream.
NCCL_NAMES = {"nccl", "nccl2", "nccl-lazy"}

_aborted: "weakref.WeakSet[Any]" = weakref.WeakSet()
_aborting = threading.RLock()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return the group's backend for this device, or else the group, which is then its own."""
    try:
        backend = group._get_backend(device)
    except RuntimeError:
        return group
    return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG


def nccl_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return that backend if it is NCCL, and otherwise None."""
    backend = backend_of(group, device)
    return backend if backend is not group and backend.name() in NCCL_NAMES else None


def new_like(nccl: Any, store: dist.Store, rank: int, size: int) -> Any:
    """Return a backend of the same kind and timeout. Only its own ranks take part."""
    # Not dist.new_group(), which all ranks of the job must call. With use_local_synchronization it
    # still needs them under a device_id, and needs its members to have equally many groups.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = nccl.options._timeout
    kind = type(nccl)
    if "device_id" in (kind.__init__.__doc__ or ""):  # as in torch 2.16, it picks its GPU at once
        return kind(store, rank, size, options, nccl.bound_device_id)
    return kind(store, rank, size, options)


def abort(backends: Iterable[Any]) -> None:
    """End their pending work. NCCL must not be aborted twice, so this skips those that were."""
    with _aborting:
        new = [backend for backend in backends if backend not in _aborted]
        _aborted.update(new)
    # All at once, since one may wait for the kernel that is stuck in another.
    threads = [threading.Thread(target=backend.abort) for backend in new]
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # at exit, Python may start no more
            thread.run()
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join()
