"""The speeds of a job's links, from the calls in which the ranks have sampled them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from _lpcoll import ffi, lib

from lpcoll.trace._files import Process, RankTrace
from lpcoll.trace._job import Job

_SUMS = ("bytes_sent", "sampled_ns", "delivered", "busy_ns", "least_share_ns", "most_share_ns")

Totals = dict[tuple[Process, Process], Counter[str]]


class SlowLink(NamedTuple):
    host: str
    other_host: str | None  # if the fault may be at either end of one path
    rate: float  # bit/s
    usual_rate: float


def _totals(communicators: list[list[RankTrace]]) -> Totals:
    totals: Totals = defaultdict(Counter)
    for traces in communicators:
        processes = {trace.rank: trace.process for trace in traces}
        for trace in traces:
            for link in trace.links:
                if peer := processes.get(link["peer"]):
                    totals[trace.process, peer].update({name: link[name] for name in _SUMS})
    return totals


def link_rates(job: Job) -> dict[tuple[Process, Process], float]:
    """Return what each link has carried, in bit/s, by sender and receiver.

    Through shared memory, that is only what was sent over the time of the calls.
    """
    rates = {}
    for pair, total in _totals(job.communicators).items():
        if total["most_share_ns"] > 0:
            rates[pair] = 8e9 * total["delivered"] / total["most_share_ns"]
        elif total["bytes_sent"] > 0 and total["sampled_ns"] > 0:
            rates[pair] = 8e9 * total["bytes_sent"] / total["sampled_ns"]
    return rates


def _judge(traces: list[RankTrace], late: Collection[Process]) -> SlowLink | None:
    hosts = {name: index for index, name in enumerate({t.process.host: 0 for t in traces})}
    ranks = {trace.process: trace.rank for trace in traces}
    totals = _totals([traces])
    measures = [
        {
            "sender": ranks[sender],
            "from_host": hosts[sender.host],
            "to_host": hosts[receiver.host],
            "is_read_late": receiver in late,
            "bytes": total["delivered"],
            **{name: 1e-9 * total[f"{name}_ns"] for name in ("busy", "least_share", "most_share")},
        }
        for (sender, receiver), total in totals.items()
        if sender.host != receiver.host and total["delivered"] > 0
    ]
    sampled = sum(
        sum({link["call"]: link["sampled_ns"] for link in trace.links}.values()) for trace in traces
    )
    found = lib.lp_slow_link_find(
        ffi.new("struct lp_link_measure[]", measures),
        len(measures),
        len(hosts),
        1e-9 * sampled / len(traces),
        len(traces) == traces[0].size,
    )
    if found.host < 0:
        return None
    names = list(hosts)
    other = names[found.other_host] if found.other_host >= 0 else None
    return SlowLink(names[found.host], other, found.rate, found.usual_rate)


def find_slow_link(job: Job, late: Collection[Process]) -> SlowLink | None:
    """Judge the links as a running job does, but on all its samples at once."""
    return next(filter(None, (_judge(traces, late) for traces in job.communicators)), None)
