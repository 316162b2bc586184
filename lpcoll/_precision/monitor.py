"""Follows a model's parameters from step to step: their codecs, and what those do to them.

A rank measures only its own share of a step. The shares of step t travel with the gradients of step
t + 1, and their sums decide the codecs of step t + 2.
"""

import json
import threading
import zlib
from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lpcoll._codec import Codec
from lpcoll._measures import INPUT, Measures, new_measures
from lpcoll._precision import widths
from lpcoll._precision.alarm import Alarm, Harm
from lpcoll._precision.averages import Averages
from lpcoll._precision.controller import Controller
from lpcoll._precision.report import Report, ReportRow, mean_by_values
from lpcoll._precision.setting import Auto, Setting, parse_setting
from lpcoll._precision.tracked import Tracked, Use
from lpcoll._precision.variance import Sample, sample_of

__all__ = ["Later", "Monitor", "Tracked", "known"]

_FORMAT_VERSION = 1
_EXACT = Use.fixed(Codec("exact"))


class Later(NamedTuple):
    """Measures that a GPU may still be working on. `read` waits for it."""

    read: Callable[[], Measures]
    is_done: Callable[[], bool] = lambda: True


def known(measures: Measures) -> Later:
    """Return measures that need no waiting for."""
    return Later(lambda: measures)


class _Step(NamedTuple):
    """The arrays that a step measures, and this rank's shares: indices, rows, whether of a sum."""

    uses: dict[int, Use]
    shares: list[tuple[Sequence[int], Later, bool]]


class Monitor:
    """All ranks make the same calls on theirs, but for `report` and `save`.

    Args:
        alarm: if the adapter has a fix of its own to name.
        is_every_rank: whether the shares are whole, as in emulation. The report then has no lag.
        error_feedback: whether the gradients have it.

    Attributes:
        steps: that have ended, including those before a saved state.
    """

    def __init__(
        self,
        alarm: Alarm | None = None,
        is_every_rank: bool = False,
        error_feedback: bool = False,
    ) -> None:
        self.steps = 0
        self._alarm = alarm or Alarm()
        self._is_every_rank, self._error_feedback = is_every_rank, error_feedback
        self._tracked: list[Tracked] = []
        self._indices: dict[tuple[str, bool], int] = {}
        self._latest: dict[int, Use] = {}
        self._controller, self._averages = Controller(), Averages()
        self._current, self._previous = _Step({}, []), _Step({}, [])
        self._incoming: list[tuple[dict[int, Use], Later]] = []
        self._unread: deque[tuple[dict[int, Use], Later]] = deque()
        self._lock = threading.RLock()  # for a thread that reports while another trains

    def track(self, tracked: Tracked) -> int:
        """Add an array, or describe one anew. Return the index by which the methods know it."""
        index = self._indices.setdefault((tracked.name, tracked.is_weights), len(self._tracked))
        self._tracked[index : index + 1] = [tracked]
        return index

    # ---- A step ----

    def codec_for(self, index: int, setting: Setting) -> Codec:
        """Return an array's codec in this step, which then measures it unless it is lossless."""
        use = self._latest.get(index)
        if isinstance(setting, Auto):
            use = self._latest[index] = self._choose(index, setting)
        elif use is None or use.setting is not setting:  # in most steps, a model's are all the same
            use = self._latest[index] = Use.fixed(setting)
        if not use.is_lossless:
            self._current.uses[index] = use
        return use.codec

    def _choose(self, index: int, setting: Auto) -> Use:
        ranks = self._tracked[index].ranks
        if ranks == 1:  # no variance can be measured, and nothing is sent
            return _EXACT
        self._read(wait=True)
        if not self._latest.get(index, _EXACT).is_auto:
            self._controller.restart(index)
        return Use.chosen(setting, self._controller.choice(index), ranks)

    def record(self, indices: Sequence[int], measures: Later, op: str = "avg") -> None:
        """Add a call's measures, a row for each index, to this rank's share of the step."""
        self._current.shares.append((indices, measures, op == "sum"))

    def outgoing(self, among: Container[int] | None = None) -> Measures | None:
        """Return this rank's share of the previous step, for `receive` to get the sum of.

        All ranks get an array of one shape, or None. Only `auto` waits for that step's GPU work.
        `among` picks the arrays of one set of ranks, where a model has several such sets.
        """
        uses, shares = step = self._previous_of(among)
        if not uses:
            return None
        if any(use.is_auto for use in uses.values()) or all(s[1].is_done() for s in shares):
            return self._share(step)
        return new_measures(len(uses)) + np.nan  # with which all ranks pass over that step

    def _previous_of(self, among: Container[int] | None) -> _Step:
        if among is None:
            return self._previous
        uses, shares = self._previous
        return _Step({index: use for index, use in uses.items() if index in among}, shares)

    def _share(self, step: _Step) -> Measures:
        share = new_measures(len(self._tracked))
        with np.errstate(all="ignore"):
            for indices, later, is_sum in step.shares:
                measures = later.read() + new_measures(len(indices))
                if is_sum:
                    ranks = np.array([[self._tracked[index].ranks] for index in indices])
                    measures[:, INPUT + 1 :] /= ranks * ranks
                np.add.at(share, list(indices), measures)
        return share[sorted(step.uses)]

    def receive(self, sums: Later, among: Container[int] | None = None) -> None:
        """Take the sum, or the mean, over all ranks of what `outgoing` returned in this step."""
        self._incoming.append((self._previous_of(among).uses, sums))

    def abandon_step(self) -> None:
        """Forget a step that did not end, if there is one."""
        self._current, self._incoming = _Step({}, []), []

    def end_step(self) -> None:
        """End a step. It warns if a codec has been destroying a gradient."""
        self.steps += 1
        self._unread += self._incoming
        step = self._previous = self._current
        self.abandon_step()
        self._read(wait=False)
        if self._is_every_rank and step.uses:
            self._average(*self._sample(step.uses, self._share(step)))
        self._alarm.warn()

    def _read(self, wait: bool) -> None:
        if not self._unread or not self._lock.acquire(blocking=wait):
            return
        try:
            while self._unread and (wait or self._unread[0][1].is_done()):
                uses, sums = self._unread[0]
                try:
                    self._learn(*self._sample(uses, sums.read()))
                finally:  # not sooner, or another thread would find nothing to wait for
                    self._unread.popleft()
        finally:
            self._lock.release()

    def _sample(self, uses: Mapping[int, Use], sums: Measures) -> tuple[dict[int, Use], Sample]:
        """Leave out the arrays that overflowed, or had no gradient."""
        sums = sums.reshape(len(uses), -1)
        is_valid = np.isfinite(sums).all(axis=1) & (sums[:, INPUT] > 0)
        indices = np.array(sorted(uses))[is_valid].tolist()
        tracked = [self._tracked[index] for index in indices]
        ranks = np.array([each.ranks for each in tracked], float)
        values = np.array([each.values for each in tracked], float)
        is_weights = np.array([each.is_weights for each in tracked], bool)
        is_coarse = np.array([uses[index].is_coarse for index in indices], bool)
        sample = sample_of(
            sums[is_valid], ranks, values, is_weights, is_coarse, self._error_feedback
        )
        return {index: uses[index] for index in indices}, sample

    def _average(self, uses: Mapping[int, Use], sample: Sample) -> None:
        destroyed = self._averages.add(uses, sample)
        harms = [Harm(self._tracked[i], uses[i], error) for i, error in destroyed.items()]
        self._alarm.note([h for h in harms if not (self._error_feedback and h.needs_feedback)])

    def _learn(self, uses: Mapping[int, Use], sample: Sample) -> None:
        if not self._is_every_rank:
            self._average(uses, sample)
        budgets = {i: use.setting.noise for i, use in uses.items() if isinstance(use.setting, Auto)}
        if budgets:
            self._controller.update(
                np.array([*budgets]),
                np.array([uses[index].choice for index in budgets]),
                sample.where(np.array([index in budgets for index in uses])),
                np.array([*budgets.values()]),
                np.array([self._tracked[index].rounds_result for index in budgets]),
            )

    # ---- What users see ----

    def report(self) -> Report:
        """Return the figures of the steps whose sums have come."""
        self._read(wait=True)
        uses = {index: self._latest[index] for index in sorted(self._latest)}
        rows: dict[str, ReportRow] = {}
        for (index, use), error, added in zip(uses.items(), *self._averages.of(uses), strict=True):
            tracked = self._tracked[index]
            name, codec, bits = tracked.name, str(use.codec), use.bits(tracked)
            row = rows.get(name) or ReportRow(name, tracked.values, "", 0.0, 0.0, 0.0)  # if frozen
            if tracked.is_weights:
                rows[name] = row._replace(weight_codec=codec, weight_bits=bits, weight_error=error)
            else:
                rows[name] = row._replace(codec=codec, bits=bits, error=error, added_variance=added)
        return Report(rows.values())

    def added_variance(self, wait: bool = True) -> float:
        """Return that total of the report, quickly enough for a script to log it in every step.

        Without `wait`, it leaves out the sums that are still on a GPU.
        """
        self._read(wait)
        uses = {i: use for i, use in self._latest.copy().items() if not self._tracked[i].is_weights}
        _, added = self._averages.of(uses)
        return mean_by_values([self._tracked[index].values for index in uses], added)

    # ---- Checkpoints ----

    def save(self, rank: int, size: int) -> str:
        """Return all that later choices depend on.

        It is one string, which torch.distributed.checkpoint does not take apart.
        """
        self._read(wait=True)
        step = self._previous
        shares = dict(zip(sorted(step.uses), self._share(step).tolist(), strict=True))
        arrays = [
            {
                "name": self._tracked[index].name,
                "is_weights": self._tracked[index].is_weights,
                "codec": str(use.setting),
                "choice": use.choice,
                "controller": self._controller.save(index) if use.is_auto else None,
                "averages": self._averages.save(index, use),
                "share": shares.get(index),
            }
            for index, use in sorted(self._latest.items())
        ]
        return json.dumps(
            {
                "version": _FORMAT_VERSION,
                "rank": rank,
                "size": size,
                "steps": self.steps,
                "arrays": arrays,
            }
        )

    def digest(self) -> int:
        """Return a number that differs between ranks if they would choose different codecs."""
        self._read(wait=True)
        states = [(i, self._controller.save(i)) for i, use in self._latest.items() if use.is_auto]
        return zlib.crc32(repr((self.steps, sorted(states), sorted(self._previous.uses))).encode())

    def restored(self, saved: str | None, rank: int, size: int) -> "Monitor":
        """Return a monitor of the same arrays that goes on from `saved`, or else starts wide."""
        monitor = Monitor(self._alarm, self._is_every_rank, self._error_feedback)
        for tracked in self._tracked:
            monitor.track(tracked)
        if saved is None:
            return monitor
        try:
            state = json.loads(saved)
            version = state["version"]
            # Another number of ranks has another variance.
            if version == _FORMAT_VERSION and state["size"] == size:
                monitor.steps = int(state["steps"])
                for array in state["arrays"]:
                    monitor._load(array, is_own=state["rank"] == rank)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"the state of codec auto is damaged: {error!r}") from None
        if version != _FORMAT_VERSION:
            raise ValueError(
                f"the state of codec auto has format version {version!r}, and this release reads "
                f"version {_FORMAT_VERSION}; upgrade lpcoll"
            )
        return monitor

    def _load(self, saved: Mapping[str, Any], is_own: bool) -> None:
        index = self._indices.get((saved["name"], saved["is_weights"]))
        if index is None:
            return
        setting, choice = parse_setting(saved["codec"]), int(saved["choice"])
        if isinstance(setting, Auto) != (0 <= choice <= widths.WIDEST):
            raise ValueError("a width is out of range")
        if isinstance(setting, Auto):
            use = Use.chosen(setting, choice, self._tracked[index].ranks)
        else:
            use = Use.fixed(setting)
        self._latest[index] = use
        if use.is_auto:
            self._controller.load(index, saved["controller"])
        if saved["averages"]:
            self._averages.load(index, use, saved["averages"])
        if saved["share"]:
            share = new_measures(1) + (saved["share"] if is_own else np.nan)
            self._previous.uses[index] = use
            self._previous.shares.append(([index], known(share), False))
