"""The findings in words."""

import statistics
from collections.abc import Iterator, Sequence

from lpcoll.trace._files import RankTrace
from lpcoll.trace._findings import (
    CODEC,
    COPYING,
    LATE,
    NETWORK,
    OUTSIDE,
    USES,
    Findings,
    describe,
    time_by_kind,
)
from lpcoll.trace._job import Job

_MOST_ROWS = 16
_MOST_LISTED = 5
_WORTH_ADVICE = 0.1  # of the time
_SMALL_CALL_BYTES = 64 * 1024

_FAILED = "Start with the first error. The times above leave out the calls that failed."
_NOTHING_TO_TRY = (
    "The time goes outside lpcoll's calls: profile the program itself. That includes any wait in "
    "Gloo, NCCL or MPI, as for FSDP's weights. With lpcoll's hook, a rank that is late there has "
    "the lowest state.stats().wait_share."
)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        yield "  ".join(["", first.ljust(widths[0]), *cells])


def _listed(items: Sequence[object]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(map(str, items[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_listed(ranks)}"


def _gaps(job: Job) -> Iterator[str]:
    first = job.communicators[0]
    if missing := sorted(set(range(first[0].size)) - {trace.rank for trace in first}):
        yield (
            f"There is no file of {_ranks(missing)}. Copy each host's files into one folder, and "
            "check that the launcher passes LPCOLL_TRACE on."
        )
    if job.unsynchronized:
        ranks = _listed([job.rank_of(process) for process in job.unsynchronized])
        yield f"The clock's offset is not known for {ranks}; the hosts' dates stand in for it."
    if dropped := sum(trace.dropped for trace in job.traces):
        yield f"{dropped} events were dropped, as they came faster than the disk took them."


def _time(job: Job, findings: Findings) -> Iterator[str]:
    processes = list(findings.seconds)
    if len(processes) > _MOST_ROWS:
        extremes = sorted(processes, key=lambda process: findings.seconds[process][OUTSIDE])
        processes = extremes[: _MOST_ROWS // 2] + extremes[-_MOST_ROWS // 2 :]
    rows = [["", *USES], ["all ranks", *(f"{findings.share(use):.0%}" for use in USES)]]
    for process in processes:
        uses = findings.seconds[process]
        total = sum(uses.values()) or 1
        rows.append([job.name(process), *(f"{uses[use] / total:.0%}" for use in USES)])
    yield from _table(rows)


def _calls(job: Job) -> Iterator[str]:
    rows = [["", "of all ranks", "ms a call"]]
    for kind, count, seconds in time_by_kind(job)[:_MOST_LISTED]:
        rows.append([kind, str(count), f"{1e3 * seconds / count:.3g}"])
    yield from _table(rows)


def _culprits(job: Job, findings: Findings) -> Iterator[str]:
    for late in findings.stragglers[:_MOST_LISTED]:
        yield (
            f"  Late: {job.name(late.process)}, by {1e3 * late.delay:.0f} ms in {late.late_calls} "
            f"of {late.calls} calls. That is {late.share:.0%} of the time."
        )
    if not findings.stragglers:
        yield "  No rank is late call after call."
    if link := findings.slow_link:
        which = f"from {link.host} to {link.other_host}" if link.other_host else f"of {link.host}"
        yield (
            f"  Slow: the link {which}, with about {link.rate / 1e6:.0f} Mbit/s. The others carry "
            f"about {link.usual_rate / 1e6:.0f}."
        )
    elif len({process.host for process in job.processes}) > 2:
        yield "  No link was found to be much slower than the rest."


def _last_state(trace: RankTrace) -> str:
    pending = [span for span in trace.messages.values() if not span.has_ended]
    number, call = next(reversed(trace.calls.items()), (0, None))
    if call and not call.succeeded:
        state = f"{'failed' if call.has_ended else 'was'} in call {number}, {describe(call)}"
    else:
        state = f"finished call {number}, {describe(call)}" if call else "made no call"
    if pending:
        peer = pending[0].args["peer"]
        state += (
            f"; a {pending[0].name} with {f'rank {peer}' if peer >= 0 else 'any rank'} was open"
        )
    return state + ("" if trace.is_closed else " (the file is cut off: killed, or still running)")


def _endings(job: Job) -> Iterator[str]:
    for traces in job.communicators:
        errors = [
            (job.time(trace.process, span.end), span.args["error"])
            for trace in traces
            for span in trace.spans()
            if "error" in span.args
        ]
        if not errors and all(trace.is_closed for trace in traces):
            continue
        if len(job.communicators) > 1:
            yield f"  Communicator {traces[0].communicator}, of {traces[0].size} ranks:"
        states: dict[str, list[int]] = {}
        for trace in traces:
            states.setdefault(_last_state(trace), []).append(trace.rank)
        yield from (f"  {_ranks(ranks)}: {state}" for state, ranks in states.items())
        if errors:
            yield "  The first error: " + min(errors)[1].replace("\n", "\n    ")


def _network_advice(job: Job) -> str:
    calls = [call for trace in job.traces for call in trace.calls.values() if call.succeeded]
    waits = [call.seconds("wait") for call in calls]
    if not any(waits):
        return "The waits are in sends and receives. Start them earlier, with isend and irecv."
    typical = statistics.median(call.args["bytes_sent"] for call in calls)
    small = sum(
        w for w, c in zip(waits, calls, strict=True) if c.args["bytes_sent"] < _SMALL_CALL_BYTES
    )
    if small > sum(waits) / 2:
        return (
            f"The calls are small (a rank sends {typical:.0f} bytes), so they wait for latency, "
            "which no codec saves. Join arrays into one call."
        )
    if len({process.host for process in job.processes}) == 1:
        return "The ranks share one host, where a codec saves nothing. Give each its own processor."
    exact = sum(call.seconds("wait") for call in calls if not call.seconds("codec"))
    if exact > sum(waits) / 2:
        return (
            'The network limits these calls. Compress them: codec="int8" sends 8.25 bits a value.'
        )
    return 'The network still limits these calls. Try fewer bits, as with codec="adaptive:bits=4".'


def _lateness_advice(job: Job, findings: Findings) -> str:
    if not findings.most_to_blame:
        return "The ranks take turns at being late. Give them equal work, as batches of one length."
    return (
        f"Most of the waiting was for {job.name(findings.most_to_blame)}, in a few calls. Look for "
        "what it does now and then, such as saving a checkpoint."
    )


def _speed_advice(job: Job, findings: Findings) -> Iterator[str]:
    for late in findings.stragglers[:1]:
        yield (
            f"Profile {job.name(late.process)} (process {late.process.id}) between calls: its data "
            "loading, its logging, its share of the work, and what else runs on its host."
        )
    if findings.slow_link:
        yield (
            f"Check the card, cable and switch port of {findings.slow_link.host}. "
            "python -m lpcoll.info --measure tests the links."
        )
    if not (findings.stragglers or findings.slow_link) and findings.share(LATE) >= _WORTH_ADVICE:
        yield _lateness_advice(job, findings)
    if not findings.slow_link and findings.share(NETWORK) >= _WORTH_ADVICE:
        yield _network_advice(job)
    if findings.share(CODEC) >= max(_WORTH_ADVICE, findings.share(NETWORK)):
        yield 'The codec takes longer than the network. Raise threads=, or use codec="exact".'
    if findings.share(COPYING) >= max(_WORTH_ADVICE, findings.share(NETWORK)):
        yield "The processors limit these calls. Give each rank more of them, and raise threads=."


def _advice(job: Job, findings: Findings) -> list[str]:
    advice = list(_speed_advice(job, findings))
    failed = [span for trace in job.traces for span in trace.spans() if "error" in span.args]
    if not failed:
        return advice or [_NOTHING_TO_TRY]
    longest = max(span.end - span.start for span in failed)
    timed = max(sum(uses.values()) for uses in findings.seconds.values())
    return [_FAILED, *(advice if timed > longest else [])]


def summarize(job: Job, findings: Findings) -> Iterator[str]:
    """Yield lines for a terminal."""
    hosts = len({process.host for process in job.processes})
    yield (
        f"{_counted(len(job.processes), 'rank')} on {_counted(hosts, 'host')}, "
        f"{_counted(len(job.communicators), 'communicator')}, {job.seconds:.3g} s"
    )
    yield from _gaps(job)
    sections = {"How it ended": list(_endings(job))}
    if findings.seconds:
        sections = {
            "Where the time went": list(_time(job, findings)),
            "The calls that took longest": list(_calls(job)),
            "Who held the job up": list(_culprits(job, findings)),
            **sections,
            "What to try": [f"  - {line}" for line in _advice(job, findings)],
        }
    else:
        yield "No call has finished."
    for title, lines in sections.items():
        if lines:
            yield from ("", title, *lines)
