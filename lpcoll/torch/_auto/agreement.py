"""Finds the ranks that lack the variable or have another value, before a collective would hang.

A rank without it runs nothing of lpcoll, so no collective can ask it. Each rank that has it says
so in the job's store when it joins, and the others look for that.
"""

from collections.abc import Sequence

import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll._deadline import until
from lpcoll._errors import MismatchError

# In these backends all ranks meet within init_process_group(), so none can be far behind.
_CONNECTING_AT_ONCE = ("gloo", "lpcoll")
_GRACE_SECONDS = 30.0
_ADVICE = "give all ranks the same value, on every host"


class Agreement:
    """Compares this rank's codec with others'. Without a working store there is no telling."""

    def __init__(self, codec: Codec | str, store: dist.Store | None, rank: int) -> None:
        self._codec, self._store, self._rank = str(codec), store, rank
        self._agreeing = {rank}
        if store is not None:
            store.set(_key(rank), self._codec)
            store.get(_key(rank))  # set() may return before the store's server has the value

    def check(self, group: dist.ProcessGroup, have_met: bool) -> None:
        """Raise unless a group's ranks agree. If they `have_met` in a collective, none is late."""
        members = dist.distributed_c10d._world.pg_group_ranks.get(group, ())
        ranks = [rank for rank in members if rank not in self._agreeing]
        try:
            theirs = self._codecs_of(ranks, 0.0 if have_met else _patience())
        except RuntimeError:  # its host has gone, or it is the script's own and lacks check()
            return
        for rank, codec in theirs.items():
            if codec != self._codec:
                fault = f"has {codec}" if codec else "does not have it"
                raise MismatchError(
                    f"ranks disagree on LPCOLL_COMPRESS: rank {self._rank} has {self._codec}, and "
                    f"rank {rank} {fault}; {_ADVICE}",
                    rank,
                )
        self._agreeing.update(ranks)

    def _codecs_of(self, ranks: Sequence[int], seconds: float) -> dict[int, str]:
        """Return their codecs, or else an empty one for each rank that has not told in time."""
        store, keys = self._store, [*map(_key, ranks)]
        if store is None or not ranks:
            return {}
        have_told = any(store.check(keys) for _ in until(seconds, longest_pause=0.5))
        if not have_told and (silent := [r for r in ranks if not store.check([_key(r)])]):
            return dict.fromkeys(silent, "")
        return dict(zip(ranks, (each.decode() for each in store.multi_get(keys)), strict=True))


def _key(rank: int) -> str:
    return f"codec/{rank}"


def _patience() -> float:
    if any(name in dist.get_backend_config() for name in _CONNECTING_AT_ONCE):
        return _GRACE_SECONDS
    return float(dist.distributed_c10d._get_default_store().timeout.total_seconds())
