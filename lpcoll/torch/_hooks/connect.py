"""Has a model's ranks agree on a transport, and opens a route for each of its process groups."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lpcoll._errors import MismatchError
from lpcoll._key import has_key
from lpcoll._precision.setting import Setting
from lpcoll.torch import _groups
from lpcoll.torch._hooks import backends, local_groups
from lpcoll.torch._hooks.auto_transport import AutoTransport
from lpcoll.torch._hooks.calls import Transport
from lpcoll.torch._hooks.carriers import Carrier, carrier_of
from lpcoll.torch._hooks.group_transport import GroupTransport
from lpcoll.torch._hooks.local_groups import LocalGroup
from lpcoll.torch._hooks.own_transport import OwnTransport
from lpcoll.torch._hooks.routes import Route, ShardedRoute
from lpcoll.torch._hooks.step_clock import StepClock
from lpcoll.torch._hooks.watch import Watch

_OWN = "lpcoll's own transports"
_GROUP = "the process group"
_EITHER = "the process group where the codec allows"


class _Wish(NamedTuple):
    way: str
    values: int
    sizes_hash: int
    pinned_hash: int


def open_routes(
    mesh: Sequence[dist.ProcessGroup],
    device: torch.device,
    options: Mapping[str, Any],
    *,
    model: torch.nn.Module | None = None,
    sizes: Sequence[int] = (),
    pinned: Mapping[str, Setting] | None = None,
    local_step: bool = True,
    clock: StepClock | None = None,
) -> list[Route]:
    """Connect the ranks of a mesh, and return a route for each of its groups. Collective.

    Args:
        mesh: this rank's group in each dimension, the innermost first.
        device: where the tensors will be.
        options: keywords of `Communicator`; `transport` may be "process_group" too.
        model: if NCCL has to be aborted, its next use raises the cause.
        sizes: of the parameters, for the ranks to compare.
        pinned: the codecs that do not follow the model's, likewise.
        local_step: whether to leave the step within a host to NCCL.
        clock: that of the model's steps, which is told of the device and of every wait.
    """
    nccl = [backends.nccl_of(group, device) for group in mesh]
    way = _way(options, all(each is not None for each in nccl))
    pinned_hash = zlib.crc32(repr(sorted((pinned or {}).items())).encode())
    wishes = _groups.gather_over(mesh, device, _Wish(way, sum(sizes), hash((*sizes,)), pinned_hash))
    _compare(wishes, _groups.rank_in(mesh))
    within = [local_groups.local_group_of(group, device) if local_step else None for group in mesh]
    members = [
        local.counterparts[local.rank] if local else list(range(group.size()))
        for group, local in zip(mesh, within, strict=True)
    ]
    if way == _OWN:
        transports: list[Transport] = [
            OwnTransport(_groups.connect(group, device, ranks, **options), ranks)
            for group, ranks in zip(mesh, members, strict=True)
        ]
    else:
        comm = _groups.connect_mesh(mesh, device, **{**options, "transport": "auto"})
        across = {index: Carrier(local.across) for index, local in enumerate(within) if local}
        abortable = [*nccl, *(each for local in within if local for each in local.backends)]
        watch = Watch(comm, device, [each for each in abortable if each is not None], model)
        transports = []
        for index, group in enumerate(mesh):
            axis = watch.axis([_groups.rank_in(mesh, {index: r}) for r in range(group.size())])
            carrier = across.get(index) or carrier_of(group, device, watch)
            by_group = GroupTransport(carrier, device, watch, axis)
            is_auto = way == _EITHER
            transports.append(
                AutoTransport(by_group, axis, members[index]) if is_auto else by_group
            )
    _log(way, within)
    routes = [
        ShardedRoute(transport, device, local) if local else Route(transport, device)
        for transport, local in zip(transports, within, strict=True)
    ]
    if clock:
        clock.device = device
        for route in routes:
            route.clock = clock
    return routes


def _spelt(options: Mapping[str, Any], keyword: str) -> str:
    value = options.get(keyword)
    return "auto" if value is None else str(value).strip().lower()


def _way(options: Mapping[str, Any], is_nccl: bool) -> str:
    transport, algorithm = _spelt(options, "transport"), _spelt(options, "algorithm")
    if has_key(options):
        if transport == "process_group":
            raise ValueError(
                'transport="process_group" cannot be encrypted, and there is a key (key= or '
                "LPCOLL_KEY); leave one of the two out"
            )
        return _OWN
    if transport == "process_group":
        if algorithm not in ("auto", "direct"):
            raise ValueError(
                f'transport="process_group" has only the algorithm "direct", not '
                f"{options['algorithm']!r}; leave one of the two out"
            )
        return _GROUP
    return _EITHER if is_nccl and transport == algorithm == "auto" else _OWN


def _compare(wishes: Sequence[_Wish], rank: int) -> None:
    mine = wishes[rank]
    for other, theirs in enumerate(wishes):
        if theirs.way != mine.way:
            raise MismatchError(
                f"ranks disagree on the transport: rank {rank} has {mine.way}, and rank {other} "
                f"has {theirs.way}",
                other,
            )
        # Each exchange compares its own sizes, but only after the step within a host.
        if theirs.sizes_hash != mine.sizes_hash and mine.way != _OWN:
            raise MismatchError(
                f"ranks disagree on the sizes of the parameters: rank {rank} has {mine.values} "
                f"values in all, and rank {other} has {theirs.values}",
                other,
            )
        if theirs.pinned_hash != mine.pinned_hash and mine.way != _OWN:
            raise MismatchError(
                f"ranks {rank} and {other} disagree on the codecs of some parameters; give all "
                "the same overrides and exact_below",
                other,
            )


def _log(way: str, within: Sequence[LocalGroup | None]) -> None:
    size = max(local.size if local else 1 for local in within)
    logging.getLogger("lpcoll").info(
        "lpcoll: gradients go through %s%s",
        way,
        f", and NCCL reduces them exactly among {size} ranks of each host" if size > 1 else "",
    )
