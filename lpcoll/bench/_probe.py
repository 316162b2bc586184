"""Measure the link between the first two hosts of a job."""

import statistics
import time

import numpy as np
from _lpcoll import lib

import lpcoll
from lpcoll.bench._flags import UsageError
from lpcoll.bench._job import Job
from lpcoll.bench._model import Link

_LONG_ENOUGH_SECONDS = 0.2
# Against the round trip, so that the time to fill the pipeline hardly counts.
_LONG_ENOUGH_ROUND_TRIPS = 15
_MOST_BYTES = 256 << 20


def measure_link(job: Job) -> Link:
    """Return, on every rank, the link that one pair of ranks finds."""
    others = [rank for rank, host in enumerate(job.hosts) if host != job.hosts[0]]
    if not others:
        raise UsageError(
            "there is no link to measure on one host: start this with a launcher on two or more, "
            "or declare the link, as in --link 10gbit or --link 200mbit:100ms"
        )
    pair = job.comm.split(0 if job.rank in (0, others[0]) else None)
    if pair is None:
        return Link(*job.allgather(None)[0])
    with pair:
        return Link(*job.allgather(_measure(pair))[0])


def _measure(pair: lpcoll.Communicator) -> Link:
    # Both ranks send at once, so a call takes one way's time.
    round_trip = 2 * _seconds(pair, 4, "doubling", repeats=21)
    enough = max(_LONG_ENOUGH_SECONDS, _LONG_ENOUGH_ROUND_TRIPS * round_trip)
    size = 256 << 10
    while size < _MOST_BYTES and _seconds(pair, size, "direct", repeats=1) < enough:
        size *= 2
    on_wire = _seconds(pair, size, "direct", repeats=3) - round_trip
    return Link(8 * size / lib.lp_payload_share / max(on_wire, round_trip), round_trip)


def _seconds(pair: lpcoll.Communicator, size: int, algorithm: str, repeats: int) -> float:
    """Return the median time of an exact all-reduce, the same on both ranks."""
    values = np.full(size // 4, 0, np.float32)
    pair.barrier()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        pair.allreduce(values, algorithm=algorithm)
        times.append(time.perf_counter() - start)
    return float(pair.allreduce(statistics.median(times), op="avg"))
