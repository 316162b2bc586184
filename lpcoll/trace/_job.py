"""The traces of one job, on one clock."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpcoll.trace._files import Process, RankTrace


class Job:
    """Communicators that share processes. The first is the largest, and numbers the ranks."""

    def __init__(self, communicators: list[list[RankTrace]]) -> None:
        self.communicators = sorted(communicators, key=_by_importance)
        self.traces = [trace for traces in self.communicators for trace in traces]
        self.unsynchronized: list[Process] = []
        self._home: dict[Process, RankTrace] = {}  # whose offsets a process goes by
        self._shift: dict[Process, float] = {}
        for traces in self.communicators:
            self._place(traces)
        self.processes = list(self._home)
        self._origin = 0.0
        spans = [(trace, span) for trace in self.traces for span in trace.spans()[:1]]
        self._origin = min((self.time(t.process, s.start) for t, s in spans), default=0.0)
        ends = (self.time(t.process, t.last_time) for t in self.traces if t.spans())
        self.seconds = max(ends, default=0.0)
        self.date = min(trace.first_time + trace.unix_offset for trace in self.traces)

    def _place(self, traces: list[RankTrace]) -> None:
        """Chain the clocks through a process that has its place already, or else by the date."""
        synchronized = [trace for trace in traces if trace.clock]
        known = next((trace for trace in synchronized if trace.process in self._home), None)
        anchor = known or next(iter(synchronized), traces[0])
        if anchor.process not in self._home:
            self._place_by_date(anchor)
        for trace in traces:
            if trace.process in self._home:
                continue
            if trace.clock:
                time, offset = anchor.clock[0]
                self._home[trace.process] = trace
                self._shift[trace.process] = self._offset(anchor.process, time) - offset
            else:
                self._place_by_date(trace)

    def _place_by_date(self, trace: RankTrace) -> None:
        shift = 0.0
        if self._home:
            first = next(iter(self._home.values()))
            shift = trace.unix_offset - first.unix_offset - (trace.clock or [(0, 0)])[0][1]
            shift += self._offset(first.process, first.last_time)
            self.unsynchronized.append(trace.process)
        self._home[trace.process], self._shift[trace.process] = trace, shift

    def _offset(self, process: Process, times: Any) -> Any:
        known_at, offsets = np.array(self._home[process].clock or [(0.0, 0.0)]).T
        return np.interp(times, known_at, offsets) + self._shift[process]

    def time(self, process: Process, time: float) -> float:
        """Return the seconds since the job's first call, for a time on a process's clock."""
        return float(time + self._offset(process, time) - self._origin)

    def times(self, process: Process, times: Sequence[float]) -> NDArray[np.float64]:
        """Return `time` for many."""
        result: NDArray[np.float64] = times + self._offset(process, times) - self._origin
        return result

    def rank_of(self, process: Process) -> str:
        """Return such as "rank 3"."""
        home = self._home[process]
        in_first = home.communicator == self.traces[0].communicator
        return f"rank {home.rank}" if in_first else f"rank {home.rank} of {home.communicator}"

    def name(self, process: Process) -> str:
        """Return such as "rank 3 on node1"."""
        return f"{self.rank_of(process)} on {process.host}"


def _by_importance(traces: list[RankTrace]) -> tuple[int, float]:
    return -traces[0].size, traces[0].first_time + traces[0].unix_offset


def find_jobs(traces: list[RankTrace]) -> list[Job]:
    """Return the jobs whose traces these are, the oldest first."""
    communicators = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: trace.rank):
        communicators[trace.communicator].append(trace)
    groups: list[tuple[set[Process], list[list[RankTrace]]]] = []
    for members in communicators.values():
        processes, joined = {trace.process for trace in members}, [members]
        for group in [group for group in groups if group[0] & processes]:
            groups.remove(group)
            processes, joined = processes | group[0], joined + group[1]
        groups.append((processes, joined))
    return sorted((Job(joined) for _, joined in groups), key=lambda job: job.date)
