"""Follows a model's parameters from step to step: their codecs, and what those do to them.

A rank measures only its own share of a step. The shares of step t travel with the gradients of step
t + 1, and their sums decide the codecs of step t + 2.
"""

import functools
import json
import math
import threading
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lpcoll._codec import Codec
from lpcoll._precision import widths
from lpcoll._precision.controller import Controller
from lpcoll._precision.report import Report, ReportRow
from lpcoll._precision.setting import Auto, Setting, bits_per_value, is_lossless, parse_setting
from lpcoll._precision.variance import COLUMNS, INPUTS, Floats, Sample, sample_of

_MEMORY = 8  # steps, of the report's averages
_HARMED_STEPS = 2  # in a row, before the warning
_NAMED = 3  # parameters, in the warning


class Later(NamedTuple):
    """Measures that a GPU may still be working on. `read` waits for it."""

    read: Callable[[], Floats]
    is_done: Callable[[], bool] = lambda: True


class Tracked(NamedTuple):
    """A parameter's gradient, or its weights.

    Attributes:
        name: the parameter's.
        values: in the whole parameter.
        exact_bits: of a value that travels exact.
        ranks: how many inputs are averaged by the calls that measure it; 1 for weights.
        rounds_result: false where only inputs are rounded, as in a reduce-scatter.
        is_weights: whether it is the weights.
    """

    name: str
    values: int
    exact_bits: int
    ranks: int
    rounds_result: bool = True
    is_weights: bool = False


class _Use(NamedTuple):
    """How an array travels in a step. `choice` is an index in `widths`, under `auto`."""

    setting: Setting
    choice: int = -1

    @property
    def codec(self) -> Codec:
        return self.setting if isinstance(self.setting, Codec) else widths.codec_of(self.choice)


@dataclass
class _Step:
    """The arrays that a step measures, by their indices, and this rank's shares of the measures."""

    uses: dict[int, _Use] = field(default_factory=dict)
    shares: list[tuple[Sequence[int], Later, bool]] = field(default_factory=list)

    @functools.cached_property
    def indices(self) -> list[int]:
        return sorted(self.uses)

    @functools.cached_property
    def decides(self) -> bool:
        return any(isinstance(use.setting, Auto) for use in self.uses.values())


class Monitor:
    """All ranks make the same calls on theirs, but for `report` and `save`.

    Args:
        fix: how the adapter's users give the parameter `{name}` more bits, for the warning.
    """

    def __init__(self, fix: str = "use a codec with more bits, or codec='auto'") -> None:
        self._fix = fix
        self._tracked: list[Tracked] = []
        self._indices: dict[tuple[str, bool], int] = {}
        self._latest: dict[int, _Use] = {}
        self._controller = Controller()
        self._averages = np.zeros((0, 5))  # error, mean, variance; steps in them; steps of harm
        self._averaged: dict[int, object] = {}  # what the averages are of
        self._warned: set[Setting] = set()
        self._current, self._previous = _Step(), _Step()
        self._incoming: Later | None = None
        self._unread: deque[tuple[_Step, Later]] = deque()
        self._lock = threading.RLock()  # for a thread that reports while another trains

    def track(self, tracked: Tracked) -> int:
        """Add an array, or describe one anew. Return the index by which the methods know it."""
        index = self._indices.setdefault((tracked.name, tracked.is_weights), len(self._tracked))
        self._tracked[index : index + 1] = [tracked]
        if index >= len(self._averages):
            self._averages = np.pad(self._averages, ((0, index + 1), (0, 0)))
        return index

    def codec_for(self, index: int, setting: Setting) -> Codec:
        """Return an array's codec in this step, which then measures it unless it is lossless."""
        if isinstance(setting, Auto) and self._tracked[index].ranks == 1:
            setting = Codec("exact")  # there is no variance to measure, and nothing to send
        use = _Use(setting)
        if isinstance(setting, Auto):
            self._read(wait=True)
            latest = self._latest.get(index)
            if latest is None or not isinstance(latest.setting, Auto):
                self._controller.restart(index)
            use = _Use(setting, self._controller.choice(index))
        self._latest[index] = use
        if not is_lossless(setting):
            self._current.uses[index] = use
        return use.codec

    def record(self, indices: Sequence[int], measures: Later, op: str = "avg") -> None:
        """Add a call's measures, a row for each index, to this rank's share of the step."""
        self._current.shares.append((indices, measures, op == "sum"))

    def outgoing(self) -> Floats | None:
        """Return this rank's share of the previous step, for `receive` to get the sum of.

        All ranks get an array of one shape, or None. Only `auto` waits for that step's GPU work.
        """
        step = self._previous
        if not step.uses:
            return None
        if not step.decides and not all(later.is_done() for _, later, _ in step.shares):
            return np.full((len(step.uses), COLUMNS), np.nan)
        share = np.zeros((len(self._tracked), COLUMNS))
        with np.errstate(all="ignore"):
            for indices, later, is_sum in step.shares:
                measures = np.array(later.read())
                if is_sum:
                    ranks = np.array([[self._tracked[index].ranks] for index in indices])
                    measures[:, INPUTS + 1 :] /= ranks * ranks
                np.add.at(share, list(indices), measures)
        return share[step.indices]

    def receive(self, sums: Later) -> None:
        """Take the sum, or the mean, over all ranks of what `outgoing` returned in this step."""
        self._incoming = sums

    def abandon_step(self) -> None:
        """Forget a step that did not end, if there is one."""
        self._current, self._incoming = _Step(), None

    def end_step(self) -> None:
        """End a step. It warns if a codec has been destroying a gradient."""
        if self._incoming:
            self._unread.append((_Step(self._previous.uses), self._incoming))
        self._previous = self._current
        self.abandon_step()
        self._read(wait=False)
        self._warn()

    def _read(self, wait: bool) -> None:
        if not self._unread or not self._lock.acquire(blocking=wait):
            return
        try:
            while self._unread and (wait or self._unread[0][1].is_done()):
                step, sums = self._unread[0]
                try:
                    with np.errstate(all="ignore"):
                        self._learn(step, sums.read().reshape(-1, COLUMNS))
                finally:  # not sooner, or another thread would find nothing to wait for
                    self._unread.popleft()
        finally:
            self._lock.release()

    def _learn(self, step: _Step, sums: Floats) -> None:
        tracked = [self._tracked[index] for index in step.indices]
        ranks, values = np.array([(each.ranks, max(each.values, 1)) for each in tracked], float).T
        sample = sample_of(sums, ranks, values)
        valid = np.flatnonzero(sample.is_valid).tolist()
        uses = {step.indices[row]: step.uses[step.indices[row]] for row in valid}
        sample = Sample(*(column[valid] for column in sample))
        self._average(uses, sample)

        chosen = {i: use for i, use in uses.items() if isinstance(use.setting, Auto)}
        if chosen:
            rows = [index in chosen for index in uses]
            self._controller.update(
                np.array([*chosen]),
                np.array([use.choice for use in chosen.values()]),
                Sample(*(column[rows] for column in sample)),
                np.array([getattr(use.setting, "noise", 0) for use in chosen.values()]),
                np.array([not self._tracked[index].rounds_result for index in chosen]),
            )

    def _average(self, uses: Mapping[int, _Use], sample: Sample) -> None:
        for index, use in uses.items():
            if self._averaged.get(index) != (subject := _subject(use)):
                self._averaged[index], self._averages[index] = subject, 0
        averages = self._averages[[*uses]]
        error = sample.input_error + sample.result_error
        figures = np.stack([error, sample.mean, sample.variance], axis=1)
        averages[:, 3] = np.minimum(averages[:, 3] + 1, _MEMORY)
        averages[:, :3] += (figures - averages[:, :3]) / averages[:, 3:4]
        averages[:, 4] = (averages[:, 4] + 1) * (sample.is_zeroed | sample.is_swamped)
        self._averages[[*uses]] = averages

    def _warn(self) -> None:
        harmed = [
            index
            for index in np.flatnonzero(self._averages[:, 4] >= _HARMED_STEPS).tolist()
            if self._averaged[index] == _subject(self._latest[index])
            and self._latest[index].setting not in self._warned
            and not self._tracked[index].is_weights
        ]
        if not harmed:
            return
        self._warned |= {self._latest[index].setting for index in harmed}
        first, *others = (self._tracked[index].name for index in harmed)
        more = f" and {len(others) - _NAMED} more" * (len(others) > _NAMED)
        also = f" So it is for {', '.join(others[:_NAMED])}{more}." * bool(others)
        warnings.warn(
            f"lpcoll: codec {self._latest[harmed[0]].codec} is destroying the gradient of {first}: "
            f"its error is {self._figures(harmed[0])[2]:.0%} of the gradient.{also} To fix it, "
            f"{self._fix.format(name=first)}. report() shows every parameter.",
            stacklevel=2,
        )

    def report(self, wait: bool = True) -> Report:
        """Return the figures of the steps whose sums have come; without `wait`, from the GPU."""
        self._read(wait)
        rows = []
        for index, tracked in enumerate(self._tracked):
            if index in self._latest and not tracked.is_weights:
                weights = self._indices.get((tracked.name, True))
                of_weights = self._figures(weights)[:3] if weights in self._latest else ()
                rows.append(ReportRow(*tracked[:2], *self._figures(index), *of_weights))
        for index, tracked in enumerate(self._tracked):  # frozen weights
            if tracked.is_weights and index in self._latest:
                if self._indices.get((tracked.name, False)) not in self._latest:
                    rows.append(ReportRow(*tracked[:2], "", 0, 0, 0, *self._figures(index)[:3]))
        return Report(rows)

    def _figures(self, index: int) -> tuple[str, float, float, float]:
        """Return an array's codec, bits, error and added variance."""
        use, exact_bits = self._latest[index], self._tracked[index].exact_bits
        codec = use.codec
        bits = bits_per_value(codec, exact_bits)
        if use.choice >= 0:
            bits = min(float(widths.BITS[use.choice]), exact_bits)
        if is_lossless(codec):
            return str(codec), bits, 0.0, 0.0
        if self._averaged.get(index) != _subject(use):
            return str(codec), bits, math.nan, math.nan
        error, mean, variance = self._averages[index, :3].tolist()
        return str(codec), bits, math.sqrt(_ratio(error, mean)), _ratio(error, variance)

    def save(self, rank: int, size: int) -> str:
        """Return all that later choices depend on.

        It is one string, which torch.distributed.checkpoint does not take apart.
        """
        self._read(wait=True)
        step, share = self._previous, self.outgoing()
        shares = dict(zip(step.indices, [] if share is None else share.tolist(), strict=True))
        parameters = {
            self._tracked[index].name: {
                "codec": str(use.setting),
                "used": use.choice,
                "controller": self._controller.save(index),
                "averages": self._averages[index].tolist()
                if self._averaged.get(index) == _subject(use)
                else None,
                "share": shares.get(index),
            }
            for index, use in sorted(self._latest.items())
            if isinstance(use.setting, Auto)
        }
        return json.dumps({"rank": rank, "size": size, "parameters": parameters})

    def restored(self, saved: str | None, rank: int, size: int) -> "Monitor":
        """Return a monitor of the same arrays that goes on from `saved`, or else starts wide."""
        monitor = Monitor(self._fix)
        for tracked in self._tracked:
            monitor.track(tracked)
        try:
            state = json.loads(saved) if saved else None
            if state and state["size"] == size:  # other ranks have another variance
                monitor._load(state["parameters"], is_own=state["rank"] == rank)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the state of codec auto is damaged: {error!r}") from None
        return monitor

    def _load(self, parameters: Mapping[str, Any], is_own: bool) -> None:
        for name, saved in parameters.items():
            if (index := self._indices.get((name, False))) is None:
                continue
            use = self._latest[index] = _Use(parse_setting(saved["codec"]), int(saved["used"]))
            if not 0 <= use.choice <= widths.WIDEST:
                raise ValueError("a width is out of range")
            self._controller.restart(index)
            self._controller.load(index, saved["controller"])
            if saved["averages"]:
                self._averaged[index], self._averages[index] = _subject(use), saved["averages"]
            if saved["share"]:
                # A NaN from one rank has all of them pass over that step.
                share = np.array(saved["share"] if is_own else [np.nan] * COLUMNS, float)
                self._previous.uses[index] = use
                self._previous.shares.append(([index], known(share.reshape(1, COLUMNS)), False))


def known(measures: Floats) -> Later:
    """Return measures that need no waiting for."""
    return Later(functools.partial(np.asarray, measures))


def _subject(use: _Use) -> object:
    """Averages go on through `auto`'s changes of width, but not through other changes of codec."""
    return use.setting, use.choice == widths.WIDEST


def _ratio(error: float, whole: float) -> float:
    return error / whole if whole else math.nan if error else 0.0
