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
from lpcoll.bench._inputs import Gaussian, Inputs, Recorded, read_tensors
from lpcoll.bench._simulation import Accuracy, Simulation

_CODECS = "bf16,e4m3,mxfp4,int8,int6,int4,adaptive:bits=8,adaptive:bits=6,adaptive:bits=4"
_ALGORITHMS = ["direct", "ring", "tree", "doubling"]
_RANKS = [2, 4, 8, 16]
_GAUSSIAN_COUNT = 1 << 18
_MOST_RANKS = 1024


def main(arguments: list[str]) -> int:
    """Run the subcommand, and return the exit status."""
    flags = _parser().parse_args(arguments)
    if launched_rank() != 0:
        return 0  # one process does it all
    _output.check_destinations(flags.json, flags.plot, [flags.input, flags.tensors])
    if flags.tensors and not flags.input:
        raise UsageError("--tensors describes the rows of --input: give that too")
    if flags.separate and not flags.tensors:
        raise UsageError("--separate needs --tensors, to know where each tensor ends")

    inputs: Inputs = Gaussian()
    count, rank_counts = _GAUSSIAN_COUNT, sorted(flags.ranks or _RANKS)
    if flags.input is not None:
        inputs = recorded = Recorded(flags.input)
        count = recorded.count
        if flags.ranks is None:
            rank_counts = [ranks for ranks in _RANKS if ranks <= max(2, recorded.rows)]
    tensors = read_tensors(flags.tensors, count) if flags.tensors else []
    algorithms = flags.algorithm or _ALGORITHMS + ["hierarchical"] * (flags.ranks_per_host > 1)
    _check_combinations(flags.codec, algorithms)

    rows: list[Accuracy] = []
    table = None
    for ranks in rank_counts:
        simulation = Simulation(inputs, ranks, count, tensors, flags.separate)
        if table is None:
            table = _start_table(inputs, count, rank_counts[-1], flags.codec, bool(tensors))
        hosts = [rank // flags.ranks_per_host for rank in range(ranks)]
        for algorithm, codec in itertools.product(algorithms, flags.codec):
            rows.append(simulation.measure(codec, algorithm, hosts=hosts))
            table.print(_cells(rows[-1], bool(tensors)))

    if flags.json:
        description = {"input": flags.input, "count": count, "separate": flags.separate}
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
    add("--input", metavar="FILE", help="a .npy file of shape [ranks, n] (Gaussian)")
    add("--tensors", metavar="FILE", help="JSON with the tensors in a row, to show the worst one")
    add("--separate", action="store_true", help="reduce the tensors as a list, not one flat array")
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
        help=f"numbers of ranks ({','.join(map(str, _RANKS))}, as far as the input has rows)",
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


def _check_combinations(codecs: Sequence[str], algorithms: Sequence[str]) -> None:
    for codec, algorithm in itertools.product(codecs, algorithms):
        try:
            lpcoll.simulate([np.zeros(1, np.float32)] * 2, codec=codec, algorithm=algorithm)
        except ValueError as error:
            raise UsageError(str(error)) from None


def _start_table(
    inputs: Inputs, count: int, ranks: int, codecs: Sequence[str], tensors: bool
) -> _output.Table:
    print(f"# lpcoll {lpcoll.__version__}. Simulated all-reduce of {count} values: {inputs.name}")
    print("# Error: relative, against a float64 sum. Estimate: what stats() says of it.")
    if isinstance(inputs, Recorded) and ranks > inputs.rows:
        print(f"# Beyond rank {inputs.rows - 1} the rows repeat, and so do their rounding errors.")
    return _output.Table(
        [
            ("ranks", ">0"),
            ("algorithm", "<12"),
            ("codec", f"<{max(map(len, codecs))}"),
            ("bits", ">5"),
            ("error", ">8"),
            ("estimate", ">8"),
            *([("worst", ">8"), ("tensor", "<0")] if tensors else []),
        ]
    )


def _cells(row: Accuracy, tensors: bool) -> list[object]:
    cells: list[object] = [row.ranks, row.algorithm, row.codec, f"{row.bits_per_value:.2f}"]
    cells += [f"{row.error:.2e}", f"{row.estimate:.2e}"]
    if tensors:
        cells += [row.worst_tensor and f"{row.worst_tensor_error:.2e}", row.worst_tensor]
    return cells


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
