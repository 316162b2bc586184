"""The main command: time and check collectives over a range of sizes."""

import argparse
import itertools
import os
from contextlib import ExitStack

import numpy as np

import lpcoll
from lpcoll.bench import _counters, _output, _speed_report
from lpcoll.bench._baselines import BASELINES
from lpcoll.bench._cases import PROCESS_GROUP, Case, Lpcoll
from lpcoll.bench._collectives import Collective, Place
from lpcoll.bench._dtypes import FLOAT16, Dtype
from lpcoll.bench._flags import UsageError, format_size
from lpcoll.bench._inputs import Floats, Gaussian, Inputs, Recorded
from lpcoll.bench._job import Job
from lpcoll.bench._memory import GpuMemory, HostMemory, count_gpus
from lpcoll.bench._speed_flags import GROUP_ALGORITHMS, read_flags
from lpcoll.bench._timing import Measurement, Row, Settings
from lpcoll.bench._torch_group import TorchGroup

_SMALLEST = 1 << 10
_LARGEST = 16 << 20
_LARGEST_PER_HOST = 256 << 20  # keeps the default run short where many ranks share a host
_COPIES_PER_RANK = 4  # the input, the buffer, and the check's share of all inputs and of the sum


def main(arguments: list[str]) -> int:
    """Run the benchmark, and return the exit status."""
    flags = read_flags(arguments)
    with ExitStack() as cleanup:
        job = Job(cleanup, interface=flags.interface, link=flags.link, timeout=flags.timeout)
        rows = _run(job, flags)
    return int(any(row.fault for row in rows))


def _run(job: Job, flags: argparse.Namespace) -> list[Row]:
    collectives, dtype = flags.collective, flags.dtype
    with job.preparing():
        for collective in collectives:
            if collective.point_to_point and job.size == 1:
                raise UsageError(
                    f"{collective.name} needs 2 ranks or more: start it with mpirun -n 2, "
                    "srun or torchrun"
                )
        if job.rank == 0:
            _output.check_destinations(flags.json, flags.plot, [flags.input])
        if flags.counters:
            _counters.bytes_sent(flags.counters)
        memory = _memory(job, flags.device)
        inputs: Inputs = Gaussian(dtype) if flags.input is None else Recorded(flags.input, dtype)
        sizes = _sizes(job, flags, inputs)
        _check_memory(job, sizes[-1], dtype)
        mine = inputs.values(job.rank, 0, sizes[-1] // dtype.itemsize)
        if dtype == FLOAT16 and any(collective.sums for collective in collectives):
            _check_range(mine, job.size)
    cases = _own_transport_cases(job, flags)
    baselines = [
        BASELINES[name](job, memory, dtype)
        for name in flags.compare
        if not all(BASELINES[name].refusal(collective, dtype) for collective in collectives)
    ]
    refusals: dict[str, str] = {}
    if PROCESS_GROUP in flags.transport:
        by_group, refusals = _process_group_cases(job, flags, memory)
        cases = sorted(cases + by_group, key=lambda case: flags.codec.index(case.codec))
        if not cases:
            raise UsageError(f"--transport {PROCESS_GROUP}: {'; '.join(refusals.values())}")
    cases += baselines

    hosts = len(set(job.hosts))
    layout = f"{_count(job.size, 'rank')} on {_count(hosts, 'host')}"
    title = f"{collectives[0].title if len(collectives) == 1 else 'Collectives'}, {layout}"
    versions = {baseline.library: baseline.version for baseline in baselines}
    gpus = [] if memory.gpu is None else job.allgather(memory.name)
    if job.rank == 0:
        print(f"# lpcoll {lpcoll.__version__}. {title}, {dtype.name}, input: {inputs.name}")
        if gpus:
            print(f"# Arrays on: {'; '.join(dict.fromkeys(gpus))}")
        if versions:
            print(f"# Baselines: {'; '.join(dict.fromkeys(versions.values()))}")
        for codec, reason in refusals.items():
            print(f"# No {PROCESS_GROUP} row for {codec}: {reason}")
        print("# Time: the median of the slowest rank. IQR: the interquartile range, in % of that.")
        if flags.single_calls:
            print("# Each call is timed alone, after its library's barrier.")
        print("# Error: relative, against a float64 sum.")

    settings = Settings(flags.single_calls, flags.iters, flags.warmup_iters, flags.counters, memory)
    rows: list[Row] = []
    for collective in collectives:
        first = len(rows)
        able = [case for case in cases if case.runs(collective)]
        table = _start_table(collective, able, flags) if job.rank == 0 else None
        unit = dtype.itemsize * (job.size if collective.sliced else 1)  # whole values, equal slices
        for size in dict.fromkeys(size - size % unit for size in sizes):
            values = mine[: size // dtype.itemsize]
            finished = Measurement(job, collective, inputs, values, settings).run(able)
            rows += finished
            if table:
                table.print(finished)
        if table and len(flags.transport) > 1:
            _speed_report.print_transports(rows[first:], flags.transport)

    with job.preparing():  # a rank that failed sooner would have the launcher end rank 0
        if job.rank == 0:
            description = {
                "collective": ",".join(collective.name for collective in collectives),
                "ranks": job.size,
                "hosts": hosts,
                "dtype": dtype.name,
                "input": flags.input,
                "link": flags.link,
                "single_calls": flags.single_calls,
            }
            _conclude(rows, flags, title, description | {"gpus": gpus, "peers": versions})
    return rows


def _start_table(
    collective: Collective, cases: list[Case], flags: argparse.Namespace
) -> _speed_report.SpeedTable:
    if len(flags.collective) > 1:
        print(f"\n# {collective.title}")
    for name in flags.compare:
        if obstacle := BASELINES[name].refusal(collective, flags.dtype):
            print(f"# No {name} row: {obstacle}")
    codecs = [case.codec for case in cases]
    compared = [case.library for case in cases if case.library in BASELINES]
    counts = [name for name in _speed_report.COUNTS if any(getattr(flags, name))]
    return _speed_report.SpeedTable(codecs, flags.transport, compared, flags.counters, counts)


def _conclude(
    rows: list[Row], flags: argparse.Namespace, title: str, description: dict[str, object]
) -> None:
    wrong = sum(row.fault is not None for row in rows)
    summary = f"{wrong} of {len(rows)} rows WRONG" if wrong else "Every result passed its check."
    print(f"# {summary}", flush=True)
    if flags.json:
        _output.save_json(flags.json, description, rows)
    if flags.plot:
        _speed_report.plot(flags.plot, rows, f"{title}, {flags.dtype.name}")


def _sizes(job: Job, flags: argparse.Namespace, inputs: Inputs) -> list[int]:
    if flags.sizes:
        return sorted(flags.sizes)
    smallest, largest = flags.minbytes, flags.maxbytes
    if isinstance(inputs, Recorded):
        usual_largest = flags.dtype.itemsize * inputs.count
        if smallest is None and largest is None:
            return [usual_largest]
    else:
        most_ranks = max(map(job.hosts.count, set(job.hosts)))
        usual_largest = _LARGEST
        while usual_largest * most_ranks > _LARGEST_PER_HOST:
            usual_largest //= 4
    if largest is None:
        largest = max(usual_largest, smallest or 0)
    sizes = [min(_SMALLEST, largest) if smallest is None else smallest]
    while sizes[-1] < largest:
        sizes.append(min(largest, sizes[-1] * flags.stepfactor or flags.dtype.wide.itemsize))
    return sizes


def _memory(job: Job, device: str) -> HostMemory:
    if device == "cpu":
        return HostMemory()
    turn = job.hosts[: job.rank].count(job.hosts[job.rank])
    return GpuMemory(turn % count_gpus("--device cuda"))


def _check_memory(job: Job, size: int, dtype: Dtype) -> None:
    neighbours = job.hosts.count(job.hosts[job.rank])
    needed = neighbours * _COPIES_PER_RANK * size * dtype.wide.itemsize // dtype.itemsize
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise UsageError(
            f"a size of {format_size(size)} needs {needed / 2**30:.0f} GiB for "
            f"{_count(neighbours, 'rank')}, and the host has {installed / 2**30:.0f}: lower -e"
        )


def _check_range(values: Floats, ranks: int) -> None:
    """A sum that overflows would be reported as a wrong result."""
    largest = float(np.abs(values).max(initial=0))
    if largest * ranks > float(np.finfo(values.dtype).max):
        raise UsageError(
            f"the input holds {largest:g}, and a sum over {_count(ranks, 'rank')} may overflow "
            f"{values.dtype}: scale it down, or choose another --dtype"
        )


def _own_transport_cases(job: Job, flags: argparse.Namespace) -> list[Case]:
    transports = [transport for transport in flags.transport if transport != PROCESS_GROUP]
    choices = list(itertools.product(transports, flags.threads, flags.rails))
    comms = {("auto", None, None): job.comm}
    for transport, threads, rails in (choice for choice in choices if choice not in comms):
        with job.preparing():
            comm = job.connect(transport=transport, threads=threads, rails=rails)
        comms[transport, threads, rails] = comm
    cases: list[Case] = [
        Lpcoll(comms[choice], codec, algorithm, *choice)
        for codec, algorithm, choice in itertools.product(flags.codec, flags.algorithm, choices)
    ]
    with job.preparing():
        nothing = np.zeros(0, flags.dtype.numpy)
        place = Place(job.rank, job.size, 0)
        for collective, case in itertools.product(flags.collective, cases):
            if case.runs(collective):  # the core names what it cannot run
                case.bind(collective, place, nothing, nothing)()
    return cases


def _process_group_cases(
    job: Job, flags: argparse.Namespace, memory: HostMemory
) -> tuple[list[Case], dict[str, str]]:
    """Return the cases, and for each codec that has none the reason."""
    group = TorchGroup(job, memory, f"--transport {PROCESS_GROUP}")
    from lpcoll.bench._process_group import OverProcessGroup, open_route, refusal

    refusals = {
        c: reason for c in flags.codec if (reason := refusal(job, c, flags.dtype, memory.gpu))
    }
    routes = {threads: open_route(job, group, threads) for threads in flags.threads}
    cases: list[Case] = [
        OverProcessGroup(group, routes[threads], codec, algorithm, threads)
        for codec, algorithm, threads in itertools.product(flags.codec, flags.algorithm, routes)
        if codec not in refusals and algorithm in GROUP_ALGORITHMS
    ]
    return cases, refusals


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
