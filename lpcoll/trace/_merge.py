"""A job's traces as one file for Perfetto: a process for each rank, a thread per communicator."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lpcoll.trace._files import FORMAT, RankTrace
from lpcoll.trace._job import Job

Event = dict[str, Any]


def _in_microseconds(job: Job, trace: RankTrace, times: list[float]) -> list[float]:
    """Sixteenths add up exactly, so a phase never sticks out of its call."""
    rounded: list[float] = ((16e6 * job.times(trace.process, times)).round() / 16).tolist()
    return rounded


def _calls(job: Job, trace: RankTrace) -> Iterator[Event]:
    slices = []
    for call in trace.calls.values():
        args = call.args if call.has_ended else {**call.args, "unfinished": True}
        slices.append((call.name, "call", call.start, call.end, args))
        for phase in call.phases:
            name = f"wait for rank {phase.args['peer']}" if phase.name == "wait" else phase.name
            start, end = max(phase.start, call.start), min(phase.end, call.end)
            slices.append((name, "phase", start, max(start, end), phase.args))
    starts = _in_microseconds(job, trace, [each[2] for each in slices])
    ends = _in_microseconds(job, trace, [each[3] for each in slices])
    phase_end = 0.0
    for (name, kind, _, _, args), start, end in zip(slices, starts, ends, strict=True):
        start = max(start, phase_end) if kind == "phase" else start
        phase_end = max(end, start) if kind == "phase" else start
        length = max(end - start, 0)
        yield {"name": name, "cat": kind, "ph": "X", "ts": start, "dur": length, "args": args}


def _messages(job: Job, trace: RankTrace) -> Iterator[Event]:
    spans = trace.messages.values()
    starts = _in_microseconds(job, trace, [span.start for span in spans])
    ends = _in_microseconds(job, trace, [span.end for span in spans])
    for (key, span), start, end in zip(trace.messages.items(), starts, ends, strict=True):
        identity = {"local": f"{trace.communicator}-{key}"}
        common = {"name": span.name, "cat": "message", "id2": identity}
        yield {**common, "ph": "b", "ts": start, "args": span.args}
        yield {**common, "ph": "e", "ts": end}


def _events(job: Job) -> Iterator[Event]:
    pids = {process: pid for pid, process in enumerate(job.processes)}
    for process, pid in pids.items():
        yield {"name": "process_name", "ph": "M", "pid": pid, "args": {"name": job.name(process)}}
        yield {"name": "process_sort_index", "ph": "M", "pid": pid, "args": {"sort_index": pid}}
    for tid, trace in enumerate(job.traces, len(pids)):
        where = {"pid": pids[trace.process], "tid": tid}
        name = f"rank {trace.rank} of {trace.size} in {trace.communicator}"
        yield {"name": "thread_name", "ph": "M", **where, "args": {"name": name}}
        for event in (*_calls(job, trace), *_messages(job, trace)):
            yield {**event, **where}


def write_merged(job: Job, path: Path) -> None:
    """Write the job in the Chrome trace format."""
    with path.open("w") as file:
        file.write(f'{{"otherData":{{"lpcoll_format":{FORMAT}}},"traceEvents":[\n')
        for index, event in enumerate(_events(job)):
            file.write((",\n" if index else "") + json.dumps(event, separators=(",", ":")))
        file.write("\n]}\n")
