"""The main command's flags, and the combinations of them that it refuses."""

import argparse
from collections.abc import Callable, Collection

from lpcoll.bench import _timing
from lpcoll.bench._baselines import BASELINES
from lpcoll.bench._cases import PROCESS_GROUP
from lpcoll.bench._collectives import COLLECTIVES, Collective
from lpcoll.bench._dtypes import add_dtype_flag
from lpcoll.bench._flags import (
    Parser,
    UsageError,
    count_or_auto,
    format_size,
    list_of,
    parse_codec,
    parse_size,
    whole_number,
    word,
)

GROUP_ALGORITHMS = ("auto", "direct")
_CODECS = "exact,bf16,int8,adaptive:bits=8,adaptive:bits=4"


def read_flags(arguments: list[str]) -> argparse.Namespace:
    """Return the flags, with the defaults that depend on other flags filled in."""
    flags: argparse.Namespace = _parser().parse_args(arguments)
    if flags.sizes and (flags.minbytes, flags.maxbytes) != (None, None):
        raise UsageError("--sizes lists all the sizes: give it without -b and -e")
    if None not in (flags.minbytes, flags.maxbytes) and flags.minbytes > flags.maxbytes:
        smallest, largest = format_size(flags.minbytes), format_size(flags.maxbytes)
        raise UsageError(f"-b {smallest} is above -e {largest}: the sizes run from -b up to -e")
    flags.collective = [COLLECTIVES[name] for name in flags.collective]
    for collective in flags.collective:
        _check_collective(collective, flags)
    for name in flags.compare:
        if BASELINES[name].device != flags.device:
            raise UsageError(f"--compare {name} is for --device {BASELINES[name].device}")
    flags.codec = flags.codec or _CODECS.split(",")
    flags.transport = _transports(flags)
    return flags


def _check_collective(collective: Collective, flags: argparse.Namespace) -> None:
    name = collective.name
    if not collective.takes_algorithm and flags.algorithm != ["auto"]:
        those = ", ".join(each.name for each in COLLECTIVES.values() if each.takes_algorithm)
        raise UsageError(f"--algorithm is for {those}: {name} chooses its own")
    for codec in flags.codec or []:
        if not collective.is_run_with(codec):
            raise UsageError(f"{name} is always exact: leave {codec} out of --codec")
    for baseline in flags.compare:
        if name != "allreduce" and BASELINES[baseline].codec == "bf16":
            others = "nccl" if flags.device == "cuda" else "mpi or gloo"
            raise UsageError(f"{baseline} is an allreduce: compare {name} with {others}")


def _transports(flags: argparse.Namespace) -> list[str]:
    """Beside NCCL, the default is both of lpcoll's paths."""
    obstacle = None
    if lacking := [each.name for each in flags.collective if not each.by_process_group]:
        obstacle = f"has no {lacking[0]}: choose allreduce, reduce_scatter or allgather"
    elif not set(flags.algorithm) & set(GROUP_ALGORITHMS):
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
        type=list_of(_one_of(COLLECTIVES, "collective")),
        default="allreduce",
        metavar="LIST",
        help=f"of {', '.join(COLLECTIVES)} (%(default)s). In sendrecv each rank sends to the next "
        "while it receives from the previous one; in send each even rank sends to the next",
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
    add("--sizes", type=list_of(parse_size), metavar="LIST", help="sizes, in place of -b and -e")
    add(
        "--single-calls",
        action="store_true",
        help="time each call alone, after a barrier (short calls are timed in batches)",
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
    add(
        "--codec",
        type=list_of(parse_codec),
        metavar="LIST",
        help=f"codecs, with commas ({_CODECS}; exact for a call that takes no codec)",
    )
    add(
        "--algorithm",
        type=list_of(word),
        default="auto",
        metavar="LIST",
        help="of auto (the default), ring, tree, direct, doubling, hierarchical; "
        "reduce_scatter and allgather have only direct and hierarchical",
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
        type=list_of(_one_of(BASELINES, "baseline")),
        default=[],
        metavar="LIST",
        help=f"baselines to time in the same run, of {', '.join(BASELINES)}",
    )
    add(
        "--input",
        metavar="FILE",
        help="saved gradients, as for `accuracy`, which set the default size (Gaussian)",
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


def _one_of(names: Collection[str], kind: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if word(text) not in names:
            raise argparse.ArgumentTypeError(
                f"unknown {kind} {text!r}: choose of {', '.join(names)}"
            )
        return word(text)

    return parse
