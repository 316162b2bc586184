"""Says what the variable did: once for the job, and not once for each rank.

It writes to standard error, since the script's own set-up of logging may hide any logger.
"""

import contextlib
import math
import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll.torch._hooks import unserved
from lpcoll.torch._hooks.counters import Counters

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_FOUND = "found"  # in the store, once some rank has a compressed model


class Subject(NamedTuple):
    """A model, as the report names it, and this rank's group in each dimension of its mesh."""

    name: str
    groups: Sequence[dist.ProcessGroup]

    @classmethod
    def of(
        cls, model: torch.nn.Module, kind: str, groups: Sequence[dist.ProcessGroup]
    ) -> "Subject":
        """Name a model by the class that the script wrote, and not by a wrapper's."""
        while inner := [model._modules[name] for name in _WRAPPED if name in model._modules]:
            model = inner[0]
        # fully_shard() and replicate() derive a class from a mix-in and the model's.
        kinds = (each for each in type(model).__mro__ if not _is_from_wrapper(each))
        return cls(f"{next(kinds).__name__} ({kind})", groups)


def _is_from_wrapper(kind: type) -> bool:
    return any(each.__module__.startswith("torch.distributed.") for each in kind.__mro__)


class Report:
    """The lines of one process. Most ranks print none."""

    def __init__(self, codec: Codec | str) -> None:
        self._setting = f"LPCOLL_COMPRESS={codec}"
        self._store: dist.Store | None = None
        self._rank = _launched_rank()
        self._counters: list[Counters] = []  # not the states, whose connections end with a model
        self._lines: set[str] = set()
        self._owes_summary = False
        self._has_found = False
        self._pid = 0

    def use_store(self, store: dist.Store | None, rank: int | None) -> None:
        """Take a new default group's store and rank, or let go of the old one's."""
        self._ask_other_ranks()
        if store is not None:  # torchrun keeps its store when it restarts the ranks
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        self._store = store
        self._rank = self._rank if rank is None else rank

    def print_at_exit(self) -> None:
        """Arrange for the last line, if that has not been done."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            # Unlike atexit, this runs in ranks that were forked, and not in the forks of a rank.
            multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def compressed(self, subject: Subject, counters: Counters) -> None:
        """Say that a model's gradients are compressed, and count them in the summary."""
        self._counters.append(counters)
        self._note_found(subject)
        ranks = math.prod(group.size() for group in subject.groups)
        line = f"compresses the gradients of {subject.name} on {ranks} ranks"
        self._owes_summary |= self._say(subject, line)

    def left(self, subject: Subject, reason: str) -> None:
        """Say why a model is not compressed."""
        self._say(subject, f"leaves {subject.name} as it is: {reason}")

    def left_to_script(self, subject: Subject, has_lpcolls_hook: bool) -> None:
        """Say that a model keeps the hook which the script gave it."""
        if has_lpcolls_hook:
            self._note_found(subject)
            self.left(subject, "the script compresses it itself")
        else:
            self.left(subject, "it has a communication hook of its own")

    def _note_found(self, subject: Subject) -> None:
        if not self._has_found and self._store is not None and _leads(subject):
            with _despite_the_store():
                self._store.set(_FOUND, "1")
        self._has_found = True

    def _say(self, subject: Subject, line: str) -> bool:
        """Print a line, unless some rank has. A model may have several groups, and lack rank 0."""
        if line in self._lines or not _leads(subject):
            return False
        self._lines.add(line)
        is_first = self._rank == 0 or self._store is not None
        if self._store is not None:
            with _despite_the_store():
                is_first = self._store.add(line, 1) == 1
        if is_first:
            _print(f"{self._setting} {line}")
        return is_first

    def _ask_other_ranks(self) -> None:
        if self._rank == 0 and not self._has_found and self._store is not None:
            with _despite_the_store():
                self._has_found = self._store.check([_FOUND])

    def _finish(self) -> None:
        if self._owes_summary:
            with contextlib.suppress(RuntimeError):  # a step has failed on the GPU
                _print(f"{self._setting} {self._summary()}")
        elif not hasattr(sys, "last_value"):  # after an uncaught exception, this would mislead
            self._ask_other_ranks()
            if self._rank == 0 and not self._has_found:
                _print(f"warning: {self._setting} found nothing to compress: {_why_nothing()}")

    def _summary(self) -> str:
        stats = [each.stats(each.steps, wait=False) for each in self._counters]
        sent, saved = sum(each.bytes_sent for each in stats), sum(e.bytes_saved for e in stats)
        steps = _count(sum(each.steps for each in stats), "step")
        models = f" of {len(stats)} models" if len(stats) > 1 else ""
        added = [each.added_variance for each in stats if not math.isnan(each.added_variance)]
        cost = f"; added variance {'up to ' * (len(added) > 1)}{max(added):.2%}" if added else ""
        shares = [times.share for each in self._counters if (times := each.clock.total()).seconds]
        waiting = ""
        if shares:
            most = f"{'up to ' * (len(shares) > 1)}{max(shares):.0%}"
            waiting = f"; waited for communication {most} of the time"
        return (
            f"saved {_size(saved)} ({saved / max(sent + saved, 1):.0%}): rank {self._rank} sent "
            f"{_size(sent)} in place of {_size(sent + saved)}, in {steps}{models}{waiting}{cost}"
        )


def _despite_the_store() -> contextlib.AbstractContextManager[None]:
    """The script may need it no longer, and its host may have gone."""
    return contextlib.suppress(RuntimeError)


def _leads(subject: Subject) -> bool:
    return all(group.rank() == 0 for group in subject.groups)


def _launched_rank() -> int:
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return int(next(filter(str.isdecimal, values), 0))


def _why_nothing() -> str:
    reason = f"it serves models of {unserved.SERVED} that train on several ranks with no other hook"
    if "deepspeed" in sys.modules and "lpcoll.deepspeed" not in sys.modules:
        return f"{reason}. For DeepSpeed, {unserved.FOR_DEEPSPEED}"
    return reason


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def _print(line: str) -> None:
    print(f"lpcoll: {line}\n", end="", file=sys.stderr, flush=True)  # in one write
