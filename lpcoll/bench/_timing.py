"""Time the cases at one size. They take turns, so that a noisy moment hits all alike."""

import math
import random
import statistics
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpcoll.bench import _counters
from lpcoll.bench._cases import Call, Case, Outcome
from lpcoll.bench._check import Reference, relative_error
from lpcoll.bench._collectives import Collective, Place
from lpcoll.bench._dtypes import widened
from lpcoll.bench._inputs import Floats, Inputs
from lpcoll.bench._job import Job
from lpcoll.bench._memory import HostMemory

FEWEST_ITERATIONS = 3
MOST_ITERATIONS = 20
SECONDS_PER_SIZE = 2.0
# Ranks leave a barrier at different times, so calls shorter than this are timed in batches.
_SHORTEST_SAMPLE_SECONDS = 1e-3
_LONGEST_BATCH = 100
# A single call's time varies with that too, so a turn has several. Each has an array of its own.
_MOST_SINGLE_CALLS = 20
_SINGLE_CALLS_BYTES = 4 << 20


@dataclass(frozen=True)
class Settings:
    """How to measure. With no `iterations`, as many as fit in SECONDS_PER_SIZE."""

    single_calls: bool
    iterations: int | None
    warmup: int
    counters: str | None
    memory: HostMemory


@dataclass(frozen=True)
class Row:
    """One case at one size. The fields are the keys of the JSON file."""

    bytes: int
    library: str
    codec: str
    algorithm: str | None
    transport: str | None
    threads: int | str | None
    algorithm_used: str | None
    transport_used: str | None
    iterations: int
    seconds: float
    algbw: float
    busbw: float
    bits_per_value: float
    bytes_sent: int | None
    interface_bytes: int | None
    error: float
    fault: str | None
    seconds_q1: float  # the quartiles on either side of `seconds`, which is the median
    seconds_q3: float
    rails: int | str | None
    collective: str


@dataclass(frozen=True)
class _Sample:
    """One turn of one case, the same on every rank but for the outcome."""

    seconds: list[float]  # of each single call, or the mean of a batch
    elapsed: float  # the whole turn: where ranks share cores, barriers take longer than the call
    interface_bytes: float
    fault: str | None
    squared_error: float
    outcome: Outcome


class Measurement:
    """The runs of all cases on one array. Every rank calls the same methods."""

    def __init__(
        self, job: Job, collective: Collective, inputs: Inputs, mine: Floats, settings: Settings
    ) -> None:
        self._job = job
        self._collective = collective
        self._mine = mine
        self._source = settings.memory.place(mine)
        self._settings = settings
        wide = widened(mine)
        largest = np.array([max(wide.max(initial=0), -wide.min(initial=0))])
        job.comm.allreduce(largest, op="max")
        self._place = Place(job.rank, job.size, mine.size)
        expected = collective.expect(inputs, self._place)
        self._reference = Reference(expected, job.size, float(largest[0]))
        self._buffer = np.empty((1, mine.size), mine.dtype)

    def run(self, cases: list[Case]) -> list[Row]:
        """Return a row for each case."""
        warmups = [[self._sample(case, 1) for _ in range(self._settings.warmup)] for case in cases]
        batches = [self._calls_per_turn(samples) for samples in warmups]
        rounds: list[list[_Sample]] = []
        order, shuffler = list(range(len(cases))), random.Random(0)
        while not self._enough(rounds):
            samples = {index: self._sample(cases[index], batches[index]) for index in order}
            rounds.append([samples[index] for index in range(len(cases))])
            shuffler.shuffle(order)  # a case finds the caches as the one before it left them
        timed = map(list, zip(*rounds, strict=True))
        return [self._row(*entry) for entry in zip(cases, warmups, timed, strict=True)]

    def _calls_per_turn(self, warmups: list[_Sample]) -> int:
        most = _LONGEST_BATCH
        if self._settings.single_calls:
            most = min(_MOST_SINGLE_CALLS, _SINGLE_CALLS_BYTES // max(self._mine.nbytes, 1))
        fastest = min((sample.seconds[0] for sample in warmups), default=math.inf)
        return max(1, int(min(most, _SHORTEST_SAMPLE_SECONDS / fastest)))

    def _enough(self, rounds: list[list[_Sample]]) -> bool:
        if self._settings.iterations is not None:
            return len(rounds) >= self._settings.iterations
        spent = sum(sample.elapsed for samples in rounds for sample in samples)
        return len(rounds) >= (FEWEST_ITERATIONS if spent > SECONDS_PER_SIZE else MOST_ITERATIONS)

    def _sample(self, case: Case, batch: int) -> _Sample:
        """Time `batch` calls, and check them once every rank's clock has stopped."""
        began = time.perf_counter()
        lead_in = int(batch > 1)  # an untimed call lines the ranks up better than a barrier
        arrays = self._fresh_arrays(lead_in + batch)
        placed = [self._settings.memory.place(array) for array in arrays]
        calls = [self._bind(case, result) for result in placed]

        counted = self._interface_bytes()
        self._job.comm.barrier()
        if self._settings.single_calls:
            seconds = _time_each(case, calls, self._settings.memory.gpu is not None)[lead_in:]
        else:
            seconds = [_time_batch(case, calls[:lead_in], calls[lead_in:])]
        case.settle()
        outcome = case.outcome(self._collective)
        self._job.comm.barrier()
        counted = (self._interface_bytes() - counted) // len(arrays)

        for result, array in zip(placed, arrays, strict=True):
            self._settings.memory.fetch(result, array)
        verdicts = [
            self._reference.judge(array, case.codec, outcome.algorithm, case.wide_sums)
            for array in arrays
        ]
        wrong = not all(verdict.right for verdict in verdicts)
        # Only lpcoll promises every rank the same bits.
        promised = case.library == "lpcoll" and self._collective.same_everywhere
        digest = zlib.crc32(self._buffer[: len(arrays)].view(np.uint8).data) if promised else 0
        worst = np.array([time.perf_counter() - began, counted, wrong, digest, -digest, *seconds])
        self._job.comm.allreduce(worst, op="max")
        elapsed, counted, any_wrong, highest, minus_lowest, *seconds = worst.tolist()
        fault = None
        if highest != -minus_lowest:
            fault = "ranks got different results"
        elif wrong or any_wrong:
            fault = "the error is beyond what rounding explains"
        return _Sample(seconds, elapsed, counted, fault, verdicts[-1].squared_error, outcome)

    def _fresh_arrays(self, count: int) -> list[Floats]:
        """Return arrays for results, with the input if the call is in place, and otherwise NaN."""
        if len(self._buffer) < count:
            self._buffer = np.empty((count, self._mine.size), self._mine.dtype)
        arrays = self._buffer[:count]
        if self._collective.in_place:
            arrays[:] = self._mine
        else:
            arrays.view(np.uint8).fill(0xFF)
        return list(arrays)

    def _bind(self, case: Case, result: Any) -> Call:
        x, out = self._collective.operands(self._place, self._source, result)
        return case.bind(self._collective, self._place, case.adopt(x), case.adopt(out))

    def _interface_bytes(self) -> int:
        return _counters.bytes_sent(self._settings.counters) if self._settings.counters else 0

    def _row(self, case: Case, warmups: list[_Sample], timed: list[_Sample]) -> Row:
        outcome, size = timed[-1].outcome, self._job.size
        totals = np.array([*(sample.squared_error for sample in timed), self._reference.energy])
        self._job.comm.allreduce(totals)
        q1, seconds, q3 = quartiles([each for sample in timed for each in sample.seconds])
        counted = int(statistics.median(sample.interface_bytes for sample in timed))
        algbw = self._mine.nbytes / seconds
        bits = outcome.bits_per_value
        return Row(
            collective=self._collective.name,
            bytes=self._mine.nbytes,
            library=case.library,
            codec=case.codec,
            algorithm=case.algorithm,
            transport=case.transport,
            threads=case.threads,
            rails=case.rails,
            algorithm_used=outcome.algorithm,
            transport_used=outcome.transport,
            iterations=len(timed),
            seconds=seconds,
            algbw=algbw,
            busbw=algbw * self._collective.bus_factor(size),
            bits_per_value=8.0 * self._mine.itemsize if bits is None else bits,
            bytes_sent=outcome.bytes_sent,
            interface_bytes=counted if self._settings.counters else None,
            error=relative_error(totals[:-1].max(), totals[-1]),
            fault=next((sample.fault for sample in warmups + timed if sample.fault), None),
            seconds_q1=q1,
            seconds_q3=q3,
        )


def quartiles(times: Sequence[float]) -> list[float]:
    """Return the first quartile, the median and the third quartile."""
    return [float(quartile) for quartile in np.quantile(times, [0.25, 0.5, 0.75])]


def _time_batch(case: Case, untimed: list[Call], timed: list[Call]) -> float:
    """Return the mean time of calls that follow each other."""
    for call in untimed:
        call()
        case.synchronize()
    start = time.perf_counter()
    for call in timed:
        call()
    case.synchronize()
    return (time.perf_counter() - start) / len(timed)


def _time_each(case: Case, calls: list[Call], on_gpu: bool) -> list[float]:
    """Return the time of each call after a barrier.

    The barrier is the case's own: any one library's would keep only that library's code and
    connections warm. The first takes up the wait for a late rank, in which others may fall asleep.
    """
    clock, times = time.perf_counter, []
    for call in calls:
        case.barrier()
        case.barrier()
        case.synchronize()
        start = clock()
        call()
        if on_gpu:
            case.synchronize()
        times.append(clock() - start)
    return times
