"""What torch takes for a group's backend on one kind of device."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from _lpcoll_torch.registry import Options
from lpcoll.torch._common.dynamo import uncompiled_methods

_LONGEST_SECONDS = 1e9  # for `math.inf`; torch counts in nanoseconds, of which 64 bits hold 9e9 s


@uncompiled_methods
class DeviceBackend:
    """A Python group has no backends, so this passes all but a backend's own members on to it."""

    supports_splitting = True
    supports_coalescing = False
    supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, group: Any) -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`_set_pg_timeout` passes over any backend that is not an instance of Gloo or NCCL."""
        return getattr(dist, "ProcessGroupGloo", DeviceBackend)

    @property
    def options(self) -> Options:
        """The group's `pg_options`, with its present timeout."""
        options = Options(self._group.pg_options)
        options._timeout = timedelta(seconds=min(self._group.timeout, _LONGEST_SECONDS))
        return options

    def supports_tensor_alloc(self, device: Any) -> bool:
        """FSDP2 asks, if told to take its buffers from the group."""
        return False

    def eager_connect_single_device(self, device: Any) -> None:
        """torch asks this of a backend that splits, if given a `device_id`. It is connected."""

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)
