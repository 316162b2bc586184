"""The main command: time and check a collective over a range of sizes."""

import argparse
import itertools
import os
from contextlib import ExitStack

import numpy as np

import lpcoll
from lpcoll.bench import _counters, _output, _speed_report, _timing
from lpcoll.bench._cases import BASELINES, PROCESS_GROUP, Case, Lpcoll
from lpcoll.bench._collectives import COLLECTIVES
from lpcoll.bench._dtypes import FLOAT16, Dtype, add_dtype_flag
from lpcoll.bench._flags import (
    Parser,
    UsageError,
    count_or_auto,
    format_size,
    list_of,
    parse_size,
    whole_number,
    word,
)
from lpcoll.bench._inputs import Floats, Gaussian, Inputs, Recorded
from lpcoll.bench._job import Job
from lpcoll.bench._memory import GpuMemory, HostMemory, count_gpus
from lpcoll.bench._timing import Measurement, Row, Settings
from lpcoll.bench._torch_group import TorchGroup

_SMALLEST = 1 << 10
_LARGEST = 16 << 20
_LARGEST_PER_HOST = 256 << 20  # keeps the default run short where many ranks share a host
_GROUP_ALGORITHMS = ("auto", "direct")
_COPIES_PER_RANK = 4  # the input, the buffer, and the check's share of all inputs and of the sum


def main(arguments: list[str]) -> int:
    """Run the benchmark, and return the exit status."""
    flags = _parser().parse_args(arguments)
    if None not in (flags.minbytes, flags.maxbytes) and flags.minbytes > flags.maxbytes:
        smallest, largest = format_size(flags.minbytes), format_size(flags.maxbytes)
        raise UsageError(f"-b {smallest} is above -e {largest}: the sizes run from -b up to -e")
    if flags.collective != "allreduce" and flags.algorithm != ["auto"]:
        raise UsageError(f"--algorithm is for allreduce: {flags.collective} chooses its own")
    for name in flags.compare:
        if flags.collective != "allreduce" and BASELINES[name].codec == "bf16":
            others = "nccl" if flags.device == "cuda" else "mpi or gloo"
            raise UsageError(f"{name} is an allreduce: compare {flags.collective} with {others}")
        if BASELINES[name].device != flags.device:
            raise UsageError(f"--compare {name} is for --device {BASELINES[name].device}")
    flags.transport = _transports(flags)
    with ExitStack() as cleanup:
        job = Job(cleanup, interface=flags.interface, link=flags.link, timeout=flags.timeout)
        rows = _run(job, flags)
    return int(any(row.fault for row in rows))


def _transports(flags: argparse.Namespace) -> list[str]:
    """Beside NCCL, the default is both of lpcoll's paths."""
    obstacle = None
    if not COLLECTIVES[flags.collective].by_process_group:
        obstacle = f"has no {flags.collective}: choose allreduce, reduce_scatter or allgather"
    elif not set(flags.algorithm) & set(_GROUP_ALGORITHMS):
        obstacle = "has only the algorithm direct"
    if flags.transport is None:
        beside_nccl = flags.device == "cuda" and flags.compare
        return ["auto", PROCESS_GROUP] if beside_nccl and not obstacle else ["auto"]
    if obstacle and PROCESS_GROUP in flags.transport:
        raise UsageError(f"--transport {PROCESS_GROUP} {obstacle}")
    return list(flags.transport)


def _parser() -> Parser:
    parser = Parser(
        "python -m lpcoll.bench",
        "Time a collective on arrays of floats and check every result. "
        "Start it with mpirun, srun or torchrun.",
        "These subcommands need no launcher: `accuracy` measures errors alone, `predict` "
        "estimates times at scale, and `kernels` times the CUDA kernels.",
    )
    add = parser.add_argument
    add(
        "--collective",
        type=word,
        choices=COLLECTIVES,
        default="allreduce",
        metavar="NAME",
        help=f"one of {', '.join(COLLECTIVES)} (%(default)s)",
    )
    add(
        "--device",
        type=word,
        choices=("cpu", "cuda"),
        default="cpu",
        help="where the arrays are; a host's ranks take its GPUs in turn (%(default)s)",
    )
    add_dtype_flag(parser, "arrays")
    add("-b", "--minbytes", type=parse_size, metavar="SIZE", help="smallest size (1K)")
    add("-e", "--maxbytes", type=parse_size, metavar="SIZE", help="largest size (up to 16M)")
    add(
        "-f",
        "--stepfactor",
        type=whole_number(2),
        default=4,
        metavar="N",
        help="factor from one size to the next (%(default)s)",
    )
    add(
        "-n",
        "--iters",
        type=whole_number(1),
        metavar="N",
        help=f"timed iterations ({_timing.FEWEST_ITERATIONS} to {_timing.MOST_ITERATIONS}, "
        "fewer for slow calls)",
    )
    add(
        "-w",
        "--warmup-iters",
        type=whole_number(0),
        default=2,
        metavar="N",
        help="untimed iterations before those (%(default)s)",
    )
    parser.add_codec_flag("exact,bf16,int8,adaptive:bits=8,adaptive:bits=4")
    add(
        "--algorithm",
        type=list_of(word),
        default="auto",
        metavar="LIST",
        help="of auto (the default), ring, tree, direct, doubling, hierarchical",
    )
    add(
        "--transport",
        type=list_of(word),
        metavar="LIST",
        help="of auto, tcp, ipoib, shm, verbs, and process_group for PyTorch's Gloo or NCCL "
        "(auto; beside nccl, also process_group)",
    )
    add(
        "--threads",
        type=list_of(count_or_auto),
        default=[None],
        metavar="LIST",
        help="numbers of threads for each rank's codec and reduction work, or auto",
    )
    add(
        "--rails",
        type=list_of(count_or_auto),
        default=[None],
        metavar="LIST",
        help="numbers of cards, or of LPCOLL_INTERFACE's interfaces, for each pair, or auto",
    )
    add("--link", metavar="RATE:RTT", help="the link to declare to lpcoll, such as 200mbit:100ms")
    add(
        "--compare",
        type=list_of(_parse_baseline),
        default=[],
        metavar="LIST",
        help=f"baselines to time in the same run, of {', '.join(BASELINES)}",
    )
    add(
        "--input",
        metavar="FILE",
        help="a .npy file of shape [ranks, n], which sets the default size (Gaussian)",
    )
    add("--interface", metavar="NAME", help="network interfaces or CIDR ranges for lpcoll")
    add("--counters", metavar="NAME", help="show the bytes that this interface sends per call")
    add(
        "--timeout",
        type=whole_number(1),
        default=300,
        metavar="SECONDS",
        help="give up after this long without progress (%(default)s)",
    )
    parser.add_output_flags()
    return parser


def _parse_baseline(text: str) -> str:
    if word(text) not in BASELINES:
        raise argparse.ArgumentTypeError(
            f"unknown baseline {text!r}: choose of {', '.join(BASELINES)}"
        )
    return word(text)


def _run(job: Job, flags: argparse.Namespace) -> list[Row]:
    collective, dtype = COLLECTIVES[flags.collective], flags.dtype
    with job.preparing():
        if job.rank == 0:
            _output.check_destinations(flags.json, flags.plot, [flags.input])
        if flags.counters:
            _counters.bytes_sent(flags.counters)
        memory = _memory(job, flags.device)
        inputs: Inputs = Gaussian(dtype) if flags.input is None else Recorded(flags.input, dtype)
        unit = dtype.itemsize * (job.size if collective.sliced else 1)  # whole values, equal slices
        sizes = list(dict.fromkeys(size - size % unit for size in _sizes(job, flags, inputs)))
        _check_memory(job, sizes[-1], dtype)
        mine = inputs.values(job.rank, 0, sizes[-1] // dtype.itemsize)
        if dtype == FLOAT16 and collective.sums:
            _check_range(mine, job.size)
    cases = _own_transport_cases(job, flags)
    lacking = {name: BASELINES[name].refusal(collective, dtype) for name in flags.compare}
    compared = [name for name in flags.compare if not lacking[name]]
    baselines = [BASELINES[name](job, memory, dtype) for name in compared]
    refusals: dict[str, str] = {}
    if PROCESS_GROUP in flags.transport:
        by_group, refusals = _process_group_cases(job, flags, memory)
        cases = sorted(cases + by_group, key=lambda case: flags.codec.index(case.codec))
        if not cases:
            raise UsageError(f"--transport {PROCESS_GROUP}: {'; '.join(refusals.values())}")
    cases += baselines

    hosts = len(set(job.hosts))
    title = collective.title
    title += f", {_count(job.size, 'rank')} on {_count(hosts, 'host')}"
    versions = {baseline.library: baseline.version for baseline in baselines}
    gpus = [] if memory.gpu is None else job.allgather(memory.name)
    if job.rank == 0:
        print(f"# lpcoll {lpcoll.__version__}. {title}, {dtype.name}, input: {inputs.name}")
        if gpus:
            print(f"# Arrays on: {'; '.join(dict.fromkeys(gpus))}")
        if versions:
            print(f"# Baselines: {'; '.join(dict.fromkeys(versions.values()))}")
        for name, obstacle in lacking.items():
            if obstacle:
                print(f"# No {name} row: {obstacle}")
        for codec, reason in refusals.items():
            print(f"# No {PROCESS_GROUP} row for {codec}: {reason}")
        print("# Time: the median of the slowest rank. IQR: the interquartile range, in % of that.")
        print("# Error: relative, against a float64 sum.")
        counts = [name for name in _speed_report.COUNTS if any(getattr(flags, name))]
        table = _speed_report.SpeedTable(
            flags.codec, flags.transport, compared, flags.counters, counts
        )

    settings = Settings(flags.collective, flags.iters, flags.warmup_iters, flags.counters, memory)
    rows: list[Row] = []
    for size in sizes:
        finished = Measurement(job, inputs, mine[: size // dtype.itemsize], settings).run(cases)
        rows += finished
        if job.rank == 0:
            table.print(finished)

    with job.preparing():  # a rank that failed sooner would have the launcher end rank 0
        if job.rank == 0:
            description = {
                "ranks": job.size,
                "hosts": hosts,
                "dtype": dtype.name,
                "input": flags.input,
                "link": flags.link,
            }
            _conclude(rows, flags, title, description | {"gpus": gpus, "peers": versions})
    return rows


def _conclude(
    rows: list[Row], flags: argparse.Namespace, title: str, description: dict[str, object]
) -> None:
    if len(flags.transport) > 1:
        _speed_report.print_transports(rows, flags.transport)
    wrong = sum(row.fault is not None for row in rows)
    summary = f"{wrong} of {len(rows)} rows WRONG" if wrong else "Every result passed its check."
    print(f"# {summary}", flush=True)
    if flags.json:
        _output.save_json(flags.json, {"collective": flags.collective} | description, rows)
    if flags.plot:
        _speed_report.plot(flags.plot, rows, f"{title}, {flags.dtype.name}")


def _sizes(job: Job, flags: argparse.Namespace, inputs: Inputs) -> list[int]:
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
        for case in cases:  # the core names what it cannot run
            case.bind(flags.collective, nothing, slice(0))(nothing)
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
        if codec not in refusals and algorithm in _GROUP_ALGORITHMS
    ]
    return cases, refusals


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
