"""What a job's traces show: where each rank's time went, and who or what held the job up."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from lpcoll.trace._files import Process, Span
from lpcoll.trace._job import Job
from lpcoll.trace._lateness import Straggler, find_lateness
from lpcoll.trace._links import SlowLink, find_slow_link

OUTSIDE, LATE, NETWORK, CODEC, COPYING = USES = (
    "outside calls",
    "late ranks",
    "network",
    "codec",
    "copy and add",
)


@dataclass
class Findings:
    """`seconds` is by process, and then by one of `USES`."""

    seconds: dict[Process, dict[str, float]]
    stragglers: list[Straggler]
    most_to_blame: Process | None  # for the time in LATE; None if the ranks take turns
    slow_link: SlowLink | None

    def share(self, use: str) -> float:
        """Return the share of all ranks' time."""
        total = sum(sum(uses.values()) for uses in self.seconds.values())
        return sum(uses[use] for uses in self.seconds.values()) / total if total else 0.0


def _covered(intervals: list[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _uses(calls: list[Span], messages: list[Span], late: float) -> dict[str, float]:
    """Calls of several communicators may overlap, and then share that time."""
    within: defaultdict[str, float] = defaultdict(float)
    for call in calls:
        length = call.end - call.arrival
        codec = min(call.seconds("codec"), length)
        wait = min(call.seconds("wait"), length - codec)
        within[CODEC] += codec
        within[NETWORK] += wait
        within[COPYING] += length - codec - wait
    within[LATE] = min(late, within[NETWORK])
    within[NETWORK] += sum(message.seconds("wait") for message in messages) - within[LATE]
    busy = [(call.arrival, call.end) for call in calls]
    busy += [(message.end - message.seconds("wait"), message.end) for message in messages]
    inside, total = _covered(busy), sum(within.values())
    spans = calls + messages
    whole = max(span.end for span in spans) - min(span.start for span in spans)
    scaled = {use: within[use] * inside / total if total else 0.0 for use in USES}
    return {**scaled, OUTSIDE: max(whole - inside, 0)}


def find(job: Job) -> Findings:
    """Go through the calls that succeeded. A communicator's first also waits for start-up."""
    lateness = find_lateness(job)
    calls: dict[Process, list[Span]] = defaultdict(list)
    messages: dict[Process, list[Span]] = defaultdict(list)
    for trace in job.traces:
        finished = [call for call in trace.calls.values() if call.succeeded]
        calls[trace.process] += finished[1:] or finished
        messages[trace.process] += [span for span in trace.messages.values() if span.succeeded]
    seconds = {
        process: _uses(calls[process], messages[process], lateness.waited[process])
        for process in job.processes
        if calls[process] or messages[process]
    }
    slow_link = find_slow_link(job, {straggler.process for straggler in lateness.stragglers})
    # Other libraries wait for a slow link too, and that makes the ranks behind it late.
    stragglers = [
        s for s in lateness.stragglers if not slow_link or s.process.host != slow_link.host
    ]
    return Findings(seconds, stragglers, lateness.most_to_blame(), slow_link)


def describe(call: Span) -> str:
    """Return such as "allreduce of 1000 float32, int8"."""
    args = call.args
    if "count" in args:
        return f"{call.name} of {args['count']} {args['dtype']}, {args['codec']}"
    return call.name


def time_by_kind(job: Job) -> list[tuple[str, int, float]]:
    """Return each kind of call, how many all ranks made, and their seconds; the longest first."""
    counts: Counter[str] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    for trace in job.traces:
        for span in trace.spans():
            if span.succeeded:
                counts[describe(span)] += 1
                seconds[describe(span)] += span.end - span.start
    return sorted(((kind, counts[kind], seconds[kind]) for kind in counts), key=lambda k: -k[2])
