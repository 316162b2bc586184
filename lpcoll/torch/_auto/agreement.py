"""Finds the ranks that lack the variable or have another value, before a collective would hang.

A rank without it runs nothing of lpcoll, so no collective can ask it. Each rank that has it says
so in the job's store when it joins, and the others look for that.
"""

from collections.abc import Iterable

import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll._deadline import until
from lpcoll._errors import MismatchError

# In these backends all ranks meet within init_process_group(), so none can be far behind.
_CONNECTING_AT_ONCE = ("gloo", "lpcoll")
_GRACE_SECONDS = 30.0
_ADVICE = "give all ranks the same value, on every host"


class Agreement:
    """Compares this rank's codec with others'. Without a store there is no telling."""

    def __init__(self, codec: Codec, store: dist.Store | None, rank: int) -> None:
        self._codec, self._store, self._rank = str(codec), store, rank
        self._agreeing = {rank}
        if store is not None:
            store.set(_key(rank), self._codec)
            store.get(_key(rank))  # set() may return before the store's server has the value

    def check(self, group: dist.ProcessGroup, have_met: bool) -> None:
        """Raise unless a group's ranks agree. If they `have_met` in a collective, none is late."""
        members = dist.distributed_c10d._world.pg_group_ranks.get(group, ())
        ranks = [rank for rank in members if rank not in self._agreeing]
        if self._store is None or not ranks:
            return
        store, keys = self._store, [*map(_key, ranks)]
        seconds = 0.0 if have_met else _patience()
        if not any(store.check(keys) for _ in until(seconds, longest_pause=0.5)):
            self._refuse(
                (rank, "does not have it") for rank in ranks if not store.check([_key(rank)])
            )
        theirs = zip(ranks, (value.decode() for value in store.multi_get(keys)), strict=True)
        self._refuse((rank, f"has {codec}") for rank, codec in theirs if codec != self._codec)
        self._agreeing.update(ranks)

    def _refuse(self, faults: Iterable[tuple[int, str]]) -> None:
        for rank, fault in faults:
            raise MismatchError(
                f"ranks disagree on LPCOLL_COMPRESS: rank {self._rank} has {self._codec}, and "
                f"rank {rank} {fault}; {_ADVICE}",
                rank,
            )


def _key(rank: int) -> str:
    return f"codec/{rank}"


def _patience() -> float:
    if any(name in dist.get_backend_config() for name in _CONNECTING_AT_ONCE):
        return _GRACE_SECONDS
    return float(dist.distributed_c10d._get_default_store().timeout.total_seconds())
