"""Which ranks came late to a job's calls, and what that cost the others."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lpcoll.trace._files import Process, RankTrace
from lpcoll.trace._job import Job

_LEAST_DELAY = 1e-3  # seconds
_LEAST_CALLS = 3
_LEAST_SHARE = 0.05  # of the job's time
_LEAST_BLAME = 0.75  # of all time that was lost to late ranks


class Straggler(NamedTuple):
    process: Process
    late_calls: int
    calls: int
    delay: float  # in the median of the late calls
    share: float


@dataclass
class Lateness:
    """In seconds: what each process has `waited` for late ranks, and the waits it has `caused`."""

    waited: dict[Process, float] = field(default_factory=lambda: defaultdict(float))
    caused: dict[Process, float] = field(default_factory=lambda: defaultdict(float))
    stragglers: list[Straggler] = field(default_factory=list)

    def most_to_blame(self) -> Process | None:
        """Return the one that has caused most of the waiting, if only in one call."""
        least = _LEAST_BLAME * sum(self.caused.values())
        return next((process for process, cost in self.caused.items() if cost > least), None)


def _delays(job: Job, traces: list[RankTrace], numbers: list[int]) -> NDArray[np.float64]:
    """Return, by rank and call, how much later than the usual rank it came by its own doing.

    A rank that left the call before late, as behind a slow link, is not to blame. Neither is one
    that was waiting in another communicator. One that waited in another library came earlier.
    """
    arrivals, own = np.zeros((2, len(traces), len(numbers)))
    for row, trace in enumerate(traces):
        calls = [(trace.calls[number - 1], trace.calls[number]) for number in numbers]
        arrivals[row] = job.times(trace.process, [call.arrival for _, call in calls])
        own[row] = [call.arrival - last.end - call.seconds("elsewhere") for last, call in calls]
        outside = [call.seconds("outside") for _, call in calls]
        arrivals[row] -= outside
        own[row] -= outside

    def above_usual(values: NDArray[np.float64]) -> NDArray[np.float64]:
        above: NDArray[np.float64] = values - np.sort(values, axis=0)[(len(traces) - 1) // 2]
        return above

    return np.minimum(above_usual(arrivals), above_usual(own)).clip(min=0)


def _add_communicator(job: Job, traces: list[RankTrace], lateness: Lateness) -> None:
    finished = ({n for n, call in trace.calls.items() if call.succeeded} for trace in traces)
    common = set.intersection(*finished)
    numbers = sorted(number for number in common if number - 1 in common)
    if len(traces) < 2 or not numbers:
        return
    delays = _delays(job, traces, numbers)
    waits = np.array([[trace.calls[n].seconds("wait") for n in numbers] for trace in traces])
    for trace, wait, delay in zip(traces, waits, delays, strict=True):
        lateness.waited[trace.process] += np.minimum(wait, delays.max(axis=0) - delay).sum()

    waits += [[trace.calls[n].seconds("outside") for n in numbers] for trace in traces]
    costs = np.minimum(delays, waits.max(axis=0))  # nobody waits for a receiver that is late
    for trace, cost in zip(traces, costs, strict=True):
        lateness.caused[trace.process] += cost.sum()
        late = cost[(cost >= _LEAST_DELAY) & (cost >= costs.max(axis=0) / 2)]
        # One long pause, as for a checkpoint, makes no straggler.
        usual = late.sum() - late.max(initial=0)
        others = costs.max(axis=0).sum() - costs.max()
        if len(late) >= _LEAST_CALLS and usual >= max(
            _LEAST_SHARE * job.seconds, _LEAST_BLAME * others
        ):
            delay, share = float(np.median(late)), late.sum() / job.seconds
            lateness.stragglers.append(
                Straggler(trace.process, len(late), len(numbers), delay, share)
            )


def _added(parts: list[Straggler]) -> Straggler:
    """Return one process's lateness over several communicators, as before and after a shrink."""
    return max(parts, key=lambda part: part.share)._replace(
        late_calls=sum(part.late_calls for part in parts),
        calls=sum(part.calls for part in parts),
        share=min(sum(part.share for part in parts), 1.0),
    )


def find_lateness(job: Job) -> Lateness:
    """Compare the ranks' arrivals, in the calls that all of them have traced."""
    lateness = Lateness()
    for traces in job.communicators:
        _add_communicator(job, traces, lateness)
    by_process = defaultdict(list)
    for straggler in lateness.stragglers:
        by_process[straggler.process].append(straggler)
    lateness.stragglers = sorted(map(_added, by_process.values()), key=lambda late: -late.share)
    return lateness
