"""The `predict` subcommand: what the cost model expects of a training job."""

import argparse
import math
import os
import re
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from _lpcoll import lib

import lpcoll
from lpcoll.bench import _gpu_model, _output
from lpcoll.bench._cases import PROCESS_GROUP
from lpcoll.bench._dtypes import FLOAT32, add_dtype_flag
from lpcoll.bench._flags import (
    Parser,
    UsageError,
    launched_rank,
    list_of,
    whole_number,
    word,
)
from lpcoll.bench._job import Job
from lpcoll.bench._model import FASTEST, Estimate, Hardware, Link, Model, format_rate, pays_below
from lpcoll.bench._probe import measure_link

_CODECS = "exact,bf16,int8,adaptive:bits=8,adaptive:bits=4"
_RANKS = "2,8,64,512,4096"
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_BANDWIDTHS = {"mb": 1e6, "gb": 1e9, "tb": 1e12}
_TIMES = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6}


@dataclass(frozen=True)
class Prediction:
    """One case on so many ranks. The fields are the keys of the JSON file."""

    ranks: int
    hosts: int
    codec: str
    algorithm: str | None
    seconds: float
    step_seconds: float
    efficiency: float
    speedup: float
    pays_below: float | None
    library: str
    transport: str
    speedup_bf16: float | None  # against NCCL's, on GPUs
    limit: str | None  # the resource that needs the most time, on CPUs


class _Case(NamedTuple):
    library: str
    codec: str
    transport: str
    estimate: Estimate


def main(arguments: list[str]) -> int:
    """Run the subcommand, and return the exit status."""
    flags = _parser().parse_args(arguments)
    if flags.device == "cuda" and flags.dtype != FLOAT32:
        raise UsageError("the model of GPUs is for float32 gradients: leave out --dtype")
    link = flags.link or _measured_link(flags)
    if launched_rank() != 0:
        return 0  # one process does the rest
    _output.check_destinations(flags.json, flags.plot, [])
    try:
        rows = [row for ranks in sorted(flags.ranks) for row in _predict(flags, link, ranks)]
    except ValueError as error:
        raise UsageError(str(error)) from None

    _print(flags, link, rows)
    if flags.json:
        keys = ("parameters", "step", "overlap", "transport", "ranks_per_host", "device")
        description = {"predicted": True, "link_measured": not flags.link, **link._asdict()}
        description |= _hardware(flags)._asdict() | {"dtype": flags.dtype.name}
        if flags.device == "cuda":
            description["assumed"] = _gpu_model.ASSUMED._asdict()
        _output.save_json(flags.json, description | {k: getattr(flags, k) for k in keys}, rows)
    if flags.plot:
        _plot(flags.plot, rows, f"Predicted: {flags.parameters:,} parameters, link {link}")
    return 0


def _measured_link(flags: argparse.Namespace) -> Link:
    with ExitStack() as cleanup:
        job = Job(cleanup)
        with job.preparing():
            if job.rank == 0:
                _output.check_destinations(flags.json, flags.plot, [])
        return measure_link(job)


def _hardware(flags: argparse.Namespace) -> Hardware:
    return Hardware(flags.threads, flags.rails, flags.memory_bandwidth)


def _predict(flags: argparse.Namespace, link: Link, ranks: int) -> list[Prediction]:
    job = ranks, flags.ranks_per_host, flags.parameters, flags.algorithm, flags.transport == "verbs"
    hosts = math.ceil(ranks / flags.ranks_per_host)
    model = None
    if flags.device == "cuda":
        cases = _gpu_cases(flags, _gpu_model.GpuModel(*job, _hardware(flags)))
        exact, bf16 = (case.estimate for case in cases[-2:])
    else:
        model = Model(*job, _hardware(flags), flags.dtype.name)
        cases = [
            _Case("lpcoll", codec, flags.transport, partial(model.predict, codec=codec))
            for codec in flags.codec
        ]
        exact, bf16 = partial(model.predict, codec="exact"), None

    def step_with(estimate: Estimate) -> float:
        return float(flags.step + max(0, estimate(link)[0] - flags.overlap * flags.step))

    def row_of(case: _Case) -> Prediction:
        seconds, algorithm = case.estimate(link)
        step = step_with(case.estimate)
        compresses = case.library == "lpcoll" and lpcoll.Codec(case.codec) != lpcoll.Codec("exact")
        has_limit = hosts > 1 and compresses
        limit = pays_below(link.round_trip, case.estimate, bf16 or exact) if has_limit else None
        needs = model.limits(link, case.codec) if model else {}
        return Prediction(
            ranks=ranks,
            hosts=hosts,
            codec=case.codec,
            algorithm=algorithm,
            seconds=seconds,
            step_seconds=step,
            efficiency=flags.step / step,
            speedup=step_with(exact) / step,
            pays_below=limit,
            library=case.library,
            transport=case.transport,
            speedup_bf16=step_with(bf16) / step if bf16 else None,
            limit=max(needs, key=needs.__getitem__, default=None),
        )

    return [*map(row_of, cases)]


def _gpu_cases(flags: argparse.Namespace, model: _gpu_model.GpuModel) -> list[_Case]:
    """Return each codec on each path that takes it, and then NCCL in float32 and in bf16."""
    cases = []
    for codec in flags.codec:
        if _gpu_model.codec_cost(codec).has_kernel:
            estimate = partial(model.process_group, codec=codec)
            cases.append(_Case("lpcoll", codec, PROCESS_GROUP, estimate))
        estimate = partial(model.own_transport, codec=codec)
        cases.append(_Case("lpcoll", codec, flags.transport, estimate))
    return [
        *cases,
        _Case("nccl", "exact", flags.transport, model.nccl),
        _Case("nccl-bf16", "bf16", flags.transport, model.nccl_bf16),
    ]


def _quantity(text: str, units: dict[str, float]) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d{1,2})?)([a-z]*)", text.strip().lower())
    return float(match[1]) * units.get(match[2], math.nan) if match else math.nan


def _parse_parameters(text: str) -> int:
    count = _quantity(text, _COUNTS)
    if not 1 <= count <= 1e15:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 25000000, 124M or 7B")
    return round(count)


def _parse_seconds(text: str) -> float:
    seconds = _quantity(text, _TIMES)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 0.25, 2s or 250ms")
    return seconds


def _parse_share(text: str) -> float:
    share = _quantity(text, {"": 1})
    if not share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.6")
    return share


def _parse_bandwidth(text: str) -> float:
    bandwidth = _quantity(text.replace(" ", "").lower().removesuffix("/s"), _BANDWIDTHS)
    if not 0 < bandwidth < math.inf or re.search("[MGT]b", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a bandwidth in bytes, such as 200GB/s")
    return bandwidth


def _parse_link(text: str) -> Link:
    try:
        return Link.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        "python -m lpcoll.bench predict",
        "Predict the step time and parallel efficiency of data-parallel training, from the cost "
        "model that drives `auto`.",
    )
    add = parser.add_argument
    add(
        "--parameters",
        type=_parse_parameters,
        required=True,
        metavar="N",
        help="the model's size, such as 124M or 7B",
    )
    add_dtype_flag(parser, "gradients")
    add(
        "--step",
        type=_parse_seconds,
        required=True,
        metavar="TIME",
        help="a step on one rank, with no communication, such as 250ms",
    )
    add(
        "--link",
        type=_parse_link,
        default=os.environ.get("LPCOLL_LINK") or None,
        metavar="RATE[:ROUND_TRIP]",
        help="such as 200mbit:100ms (LPCOLL_LINK, or else measured between the hosts of this job)",
    )
    add(
        "--device",
        type=word,
        choices=("cpu", "cuda"),
        default="cpu",
        help="where the gradients are; cuda predicts both of lpcoll's paths and NCCL (%(default)s)",
    )
    parser.add_codec_flag(_CODECS)
    add(
        "--ranks",
        type=list_of(whole_number(2, lib.LPCOLL_MAX_RANKS)),
        default=_RANKS,
        metavar="LIST",
        help="numbers of ranks (%(default)s)",
    )
    add(
        "--ranks-per-host",
        type=whole_number(1),
        default=1,
        metavar="N",
        help="ranks that share a host's links (%(default)s)",
    )
    add(
        "--threads",
        type=whole_number(1, 1024),
        default=1,
        metavar="N",
        help="of each rank, with a core for each (%(default)s)",
    )
    add(
        "--rails",
        type=whole_number(1, 16),
        default=1,
        metavar="N",
        help="links of each host, each as --link says (%(default)s)",
    )
    add(
        "--memory-bandwidth",
        type=_parse_bandwidth,
        default=Hardware().memory_bandwidth,
        metavar="RATE",
        help=f"of a host ({Hardware().memory_bandwidth / 1e9:g}GB/s)",
    )
    add(
        "--overlap",
        type=_parse_share,
        default=0.0,
        metavar="SHARE",
        help="of the step, during which the all-reduce can run; about 0.6 under DDP (0)",
    )
    add("--algorithm", default="auto", help="in place of %(default)s")
    add("--transport", choices=["tcp", "verbs"], default="tcp", help="between hosts (%(default)s)")
    parser.add_output_flags()
    return parser


def _print(flags: argparse.Namespace, link: Link, rows: Sequence[Prediction]) -> None:
    on_gpus = flags.device == "cuda"
    print(
        f"# lpcoll {lpcoll.__version__}. PREDICTED, not measured: {flags.parameters:,} parameters, "
        f"{flags.step * 1e3:g} ms of work a step, overlap {flags.overlap:g}\n"
        f"# Link: {link} ({'declared' if flags.link else 'measured'}), over {flags.transport}\n"
        f"# Rails for each host: {flags.rails}. Threads for each rank: {flags.threads}. "
        f"Memory: {flags.memory_bandwidth / 1e9:g} GB/s. Gradients: {flags.dtype.name}"
    )
    if on_gpus:
        print(
            "# No GPU has checked this model: expect errors of a factor of 2.\n"
            f"{textwrap.fill(f'# It assumes {_gpu_model.ASSUMED}.', 100, subsequent_indent='# ')}"
        )
    else:
        print(
            "# The model has been checked only on up to 8 emulated hosts over tcp.\n"
            "# It gives each thread a core, and knows no congestion or stragglers."
        )
    baselines = ["nccl", "nccl-bf16"] if on_gpus else ["exact"]
    table = _output.Table(
        [
            ("ranks", ">0"),
            ("hosts", ">0"),
            ("codec", f"<{max(len(_name(row)) for row in rows)}"),
            *([("transport", "<13")] if on_gpus else []),
            ("algorithm", "<12"),
            ("all-reduce (ms)", ">0"),
            ("step (ms)", ">11"),
            ("efficiency", ">0"),
            *((f"vs {baseline}", ">0") for baseline in baselines),
            ("pays below", ">0"),
            *([] if on_gpus else [("limit", "<0")]),
        ]
    )
    for row in rows:
        case = _name(row), *([row.transport] if on_gpus else []), row.algorithm
        times = f"{row.seconds * 1e3:,.2f}", f"{row.step_seconds * 1e3:,.1f}"
        speedups = (f"{each:.2f}x" for each in (row.speedup, row.speedup_bf16) if each is not None)
        gains = f"{row.efficiency:.1%}", *speedups, _limit(row.pays_below)
        table.print(
            [row.ranks, row.hosts, *case, *times, *gains, *([] if on_gpus else [row.limit])]
        )


def _name(row: Prediction) -> str:
    return row.codec if row.library == "lpcoll" else row.library


def _limit(rate: float | None) -> str | None:
    if rate is None:
        return None
    return {0.0: "no rate", FASTEST: "any rate"}.get(rate) or format_rate(rate)


def _plot(path: str, rows: Sequence[Prediction], title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    lines: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        label = _name(row) + f", {PROCESS_GROUP}" * (row.transport == PROCESS_GROUP)
        lines.setdefault(label, []).append((row.ranks, 100 * row.efficiency))
    for label, line in lines.items():
        axes.plot(*zip(*line, strict=True), "o--", label=label)
    ranks = sorted({row.ranks for row in rows})
    axes.set(title=title, xlabel="ranks", ylabel="parallel efficiency (%)", xscale="log")
    axes.set_ylim(0, 100)
    axes.set_xticks(ranks, map(str, ranks))
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)
