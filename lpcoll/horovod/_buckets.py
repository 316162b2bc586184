"""Divides the parameters into buckets, in the order in which backward should complete them."""

from collections.abc import Sequence

import torch

Bucket = list[torch.Tensor]
Groups = int | Sequence[Sequence[torch.Tensor]] | None

# Enough to hide the latency of a call, and little enough to start early in backward.
_BUCKET_BYTES = 4 << 20


def check_groups(groups: Groups) -> None:
    """Refuse what is not Horovod's `groups`: a number of them, or lists of parameters."""
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list) or not all(isinstance(g, list | tuple) for g in groups):
        raise ValueError("groups must be a positive integer or a list of lists of parameters")
    members = [member for group in groups for member in group]
    if not all(map(torch.is_tensor, members)) or len(set(members)) != len(members):
        raise ValueError("groups must consist of parameters, each in one group at most")


def plan(parameters: Sequence[torch.Tensor], groups: Groups) -> list[Bucket]:
    """Return buckets that hold each of `parameters` once."""
    expected = {parameter: turn for turn, parameter in enumerate(reversed(parameters))}
    buckets: list[Bucket]
    if isinstance(groups, int):
        buckets = [[] for _ in range(groups)]
        for parameter, turn in expected.items():
            buckets[turn * groups // len(expected)].append(parameter)
    else:
        buckets = [[p for p in group if p in expected] for group in groups or []]
        grouped = {parameter for bucket in buckets for parameter in bucket}
        buckets += _by_size([parameter for parameter in expected if parameter not in grouped])
    return sorted(filter(None, buckets), key=lambda bucket: max(expected[p] for p in bucket))


def _by_size(parameters: Sequence[torch.Tensor]) -> list[Bucket]:
    buckets: list[Bucket] = []
    room = 0
    for parameter in parameters:
        if room <= 0:
            buckets.append([])
            room = _BUCKET_BYTES
        buckets[-1].append(parameter)
        room -= parameter.nbytes
    return buckets
