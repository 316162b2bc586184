"""The `accuracy` subcommand: error against bits and against ranks, with no network."""

import argparse
import itertools
from collections.abc import Sequence

import numpy as np

import lpcoll
from lpcoll.bench import _output
from lpcoll.bench._flags import (
    Parser,
    UsageError,
    launched_rank,
    list_of,
    whole_number,
    word,
)
from lpcoll.bench._gradients import files_of
from lpcoll.bench._inputs import Gaussian, Inputs, Recorded, read_tensors
from lpcoll.bench._simulation import Accuracy, Simulation

_CODECS = "bf16,e4m3,mxfp4,int8,int6,int4,adaptive:bits=8,adaptive:bits=6,adaptive:bits=4"
_ALGORITHMS = ["direct", "ring", "tree", "doubling"]
_RANKS = [2, 4, 8, 16]
_GAUSSIAN_COUNT = 1 << 18
_MOST_USUAL_RANKS = 64
_MOST_RANKS = 1024


def main(arguments: list[str]) -> int:
    """Run the subcommand, and return the exit status."""
    flags = _parser().parse_args(arguments)
    if launched_rank() != 0:
        return 0  # one process does it all
    files = files_of(flags.input or [])
    _output.check_destinations(flags.json, flags.plot, [*files, flags.tensors])
    if flags.tensors and not flags.input:
        raise UsageError("--tensors describes the rows of --input: give that too")
    if flags.stacked is not None and not flags.input:
        raise UsageError("--stacked and --no-stacked describe --input: give that too")

    inputs: Inputs = Gaussian()
    count, rank_counts, tensors = _GAUSSIAN_COUNT, sorted(flags.ranks or _RANKS), []
    if flags.input:
        inputs = recorded = Recorded(flags.input, stacked=flags.stacked)
        count, tensors = recorded.count, recorded.tensors
        rank_counts = sorted(flags.ranks or _usual_ranks(recorded.rows))
    if tensors and flags.tensors:
        raise UsageError(f"{inputs.name} has tensors of its own: leave --tensors out")
    separate = flags.separate or bool(tensors)
    if flags.tensors:
        tensors = read_tensors(flags.tensors, count)
    if separate and not tensors:
        raise UsageError("--separate needs --tensors, to know where each tensor ends")
    algorithms = flags.algorithm or _ALGORITHMS + ["hierarchical"] * (flags.ranks_per_host > 1)
    _check_combinations(flags.codec, algorithms)

    rows: list[Accuracy] = []
    table = None
    for ranks in rank_counts:
        simulation = Simulation(inputs, ranks, count, tensors, separate)
        if table is None:
            _print_header(inputs, count, rank_counts[-1], simulation)
            table = _start_table(flags.codec, [name for name, _ in tensors])
        hosts = [rank // flags.ranks_per_host for rank in range(ranks)]
        for algorithm, codec in itertools.product(algorithms, flags.codec):
            rows.append(simulation.measure(codec, algorithm, hosts=hosts))
            table.print(_cells(rows[-1], bool(tensors)))

    if flags.json:
        description = {"input": flags.input and inputs.name, "count": count, "separate": separate}
        _output.save_json(flags.json, description | {"ranks_per_host": flags.ranks_per_host}, rows)
    if flags.plot:
        plot(flags.plot, rows, f"Error of all-reduce, input: {inputs.name}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        "python -m lpcoll.bench accuracy",
        "Simulate all-reduce in one process, and measure its error against a float64 sum.",
    )
    add = parser.add_argument
    add(
        "--input",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="gradients as .npy, .npz, .pt or .safetensors: a file for each rank, their folder, "
        "or one file for all ranks (Gaussian)",
    )
    add(
        "--stacked",
        action=argparse.BooleanOptionalAction,
        help="whether a file holds several ranks, if its shapes leave that open",
    )
    add("--tensors", metavar="FILE", help="JSON that divides a flat row into named tensors")
    add("--separate", action="store_true", help="reduce those as a list, not as one flat array")
    parser.add_codec_flag(_CODECS)
    add(
        "--algorithm",
        type=list_of(word),
        metavar="LIST",
        help=f"algorithms ({','.join(_ALGORITHMS)}, and hierarchical if ranks share hosts)",
    )
    add(
        "--ranks",
        type=list_of(whole_number(2, _MOST_RANKS)),
        metavar="LIST",
        help=f"numbers of ranks ({','.join(map(str, _RANKS))}, up to and with the input's own)",
    )
    add(
        "--ranks-per-host",
        type=whole_number(1),
        default=1,
        metavar="N",
        help="the host layout, for hierarchical and auto (%(default)s)",
    )
    parser.add_output_flags()
    return parser


def _usual_ranks(rows: int) -> set[int]:
    own = [rows] if 2 <= rows <= _MOST_USUAL_RANKS else []
    return {*own, *(ranks for ranks in _RANKS if ranks <= max(2, rows))}


def _check_combinations(codecs: Sequence[str], algorithms: Sequence[str]) -> None:
    for codec, algorithm in itertools.product(codecs, algorithms):
        try:
            lpcoll.simulate([np.zeros(1, np.float32)] * 2, codec=codec, algorithm=algorithm)
        except ValueError as error:
            raise UsageError(str(error)) from None


def _print_header(inputs: Inputs, count: int, most_ranks: int, first: Simulation) -> None:
    print(f"# lpcoll {lpcoll.__version__}. Simulated all-reduce of {count} values: {inputs.name}")
    print("# Error: relative, against a float64 sum. Estimate: what stats() says of it.")
    print("# Added: the squared error, over the variance that sampling already puts in the sum.")
    if not isinstance(inputs, Recorded):
        return
    tensors = f"{len(inputs.tensors)} tensors, reduced as a list" if inputs.tensors else "one array"
    print(f"# The input has {inputs.rows} rank{'s' * (inputs.rows > 1)}, with {tensors}.")
    for note in inputs.notes:
        print(f"# {note}")
    if most_ranks > inputs.rows:
        print(f"# Beyond rank {inputs.rows - 1} the rows repeat, and so do their rounding errors.")
        print("# Added variance needs each rank's own gradients, so it is left out there.")
    if len(first.rows) <= inputs.rows and not any(first.noises):
        print(
            f"# The first {len(first.rows)} ranks are identical, so added variance is unknown. "
            "Under DDP, save the gradients of a backward pass within no_sync()."
        )


def _start_table(codecs: Sequence[str], names: Sequence[str]) -> _output.Table:
    name = f"<{max(map(len, names), default=0)}"
    worst = [("worst", ">8"), ("tensor", name), ("most added", ">0"), ("tensor", "<0")]
    return _output.Table(
        [
            ("ranks", ">0"),
            ("algorithm", "<12"),
            ("codec", f"<{max(map(len, codecs))}"),
            ("bits", ">5"),
            ("error", ">8"),
            ("estimate", ">8"),
            ("added", ">9"),
            *(worst if names else []),
        ]
    )


def _cells(row: Accuracy, tensors: bool) -> list[object]:
    cells: list[object] = [row.ranks, row.algorithm, row.codec, f"{row.bits_per_value:.2f}"]
    cells += [f"{row.error:.2e}", f"{row.estimate:.2e}", _percent(row.added_variance)]
    if tensors:
        cells += [row.worst_tensor and f"{row.worst_tensor_error:.2e}", row.worst_tensor]
        cells += [_percent(row.worst_added_variance), row.worst_variance_tensor]
    return cells


def _percent(share: float | None) -> str | None:
    if share is None:
        return None
    return f"{share:.0%}" if share >= 1 else f"{100 * share:.3g}%"


def plot(path: str, rows: Sequence[Accuracy], title: str) -> None:
    """Draw, for each algorithm, error against bits at the most ranks and error against ranks."""
    from matplotlib.figure import Figure

    algorithms = list(dict.fromkeys(row.algorithm for row in rows))
    codecs = list(dict.fromkeys(row.codec for row in rows))
    rank_counts = sorted({row.ranks for row in rows})
    figure = Figure(figsize=(3 + 3 * len(algorithms), 6), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(2, len(algorithms), sharey=True, squeeze=False)
    for algorithm, (by_bits, by_ranks) in zip(algorithms, grid.T, strict=True):
        for index, codec in enumerate(codecs):
            line = [r for r in rows if (r.algorithm, r.codec) == (algorithm, codec) and r.error > 0]
            style = {"color": f"C{index}", "marker": "os^Dv"[index % 5], "markersize": 5}
            by_bits.plot(
                [r.bits_per_value for r in line[-1:]], [r.error for r in line[-1:]], **style
            )
            by_ranks.plot([r.ranks for r in line], [r.error for r in line], label=codec, **style)
        by_bits.set(title=algorithm, xlabel=f"bits per value, at {rank_counts[-1]} ranks")
        by_ranks.set(xlabel="ranks", xlim=(rank_counts[0] / 1.2, rank_counts[-1] * 1.2))
        by_ranks.set(xscale="log", yscale="log" if any(r.error > 0 for r in rows) else "linear")
        by_ranks.set_xticks(rank_counts, map(str, rank_counts))
        by_ranks.set_xticks([], minor=True)
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    for axes in grid[:, 0]:
        axes.set_ylabel("relative error")
    figure.legend(*grid[1, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)
