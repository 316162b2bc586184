"""Each form of torch.distributed's calls on two ranks: the lpcoll backend's speed over Gloo's.

A size is that of the call's larger tensor, or list. Small calls are timed several in a row.
`collective_sweep.py --backend` times single calls, in the forms that other libraries have too.

It needs PyTorch. Started alone, it runs on emulated hosts, which need root and Open MPI; under
torchrun, on that job's two ranks. The times go to standard error.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import scenario
import torch
import torch.distributed as dist
import torch_job
from collective_sweep import marked
from torch import Tensor

from lpcoll.bench._flags import Parser, UsageError, format_size, list_of, parse_size, whole_number

BYTES_IN_A_TURN, MOST_CALLS_IN_A_TURN = 8 << 20, 32
BYTES_IN_ALL_TURNS, FEWEST_TURNS = 256 << 20, 3

# Their former names warn in later releases.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Form(NamedTuple):
    """One way to call. `start` takes the group, and returns its works unless it `blocks`."""

    name: str
    blocks: bool
    start: Callable[..., Any]


def forms_for(x: Tensor, out: Tensor) -> list[Form]:
    """Return all forms, on two flat tensors of one size."""
    rank, count = dist.get_rank(), len(x)
    peer, few = 1 - rank, count // 4
    halves, out_halves = ([half.clone() for half in each.chunk(2)] for each in (x, out))
    splits = [few, count - few] if rank == 0 else [count - few, few]  # to send and to receive
    collectives: dict[str, tuple[Any, ...]] = {
        "all_reduce": (dist.all_reduce, x),
        "reduce_scatter_tensor": (REDUCE_SCATTER, out_halves[0], x),
        "reduce_scatter": (dist.reduce_scatter, out_halves[0], halves),
        "all_gather_into_tensor": (ALL_GATHER, out, halves[0]),
        "all_gather": (dist.all_gather, out_halves, halves[0]),
        "all_to_all_single": (dist.all_to_all_single, out, x),
        "all_to_all_single, splits": (dist.all_to_all_single, out, x, splits, splits),
        "broadcast": (dist.broadcast, x, 0),
    }

    def exchange(group: dist.ProcessGroup) -> Any:
        return [dist.irecv(out, peer, group), dist.isend(x, peer, group)]

    def batch(group: dist.ProcessGroup) -> Any:
        both = [dist.P2POp(dist.irecv, out, peer, group), dist.P2POp(dist.isend, x, peer, group)]
        return dist.batch_isend_irecv(both)

    return [
        *(
            Form(name, blocks, functools.partial(function, *arguments, async_op=not blocks))
            for name, (function, *arguments) in collectives.items()
            for blocks in (True, False)
        ),
        Form("send, recv", True, functools.partial(dist.recv if rank else dist.send, x, peer)),
        Form("isend, irecv", False, exchange),
        Form("batch_isend_irecv", False, batch),
    ]


def repeat(form: Form, group: dist.ProcessGroup, calls: int) -> None:
    """Make calls, each to its end."""
    for _ in range(calls):
        works = form.start(group=group)
        if not form.blocks:
            for work in works if isinstance(works, list) else [works]:
                work.wait()


def speeds_at(size: int, groups: list[Any], flags: argparse.Namespace) -> dict[str, float]:
    """Return the speed of the second group over the first, for each form's title."""
    x, out = torch.zeros(size // 4), torch.zeros(size // 4)
    calls = max(1, min(MOST_CALLS_IN_A_TURN, BYTES_IN_A_TURN // size))
    turns = max(FEWEST_TURNS, min(flags.turns, BYTES_IN_ALL_TURNS // size))
    speeds = {}
    for form in forms_for(x, out):
        title = f"`{form.name}`, {'blocking' if form.blocks else 'async'}"
        if flags.only in title:
            cases = [functools.partial(repeat, form, group, calls) for group in groups]
            seconds = torch_job.take_turns(cases, 1, turns)
            gloo, ours = (statistics.median(each) / calls for each in seconds)
            speeds[title] = gloo / ours
            if dist.get_rank() == 0:
                times = f"Gloo {gloo * 1e6:,.1f} µs, lpcoll {ours * 1e6:,.1f} µs"
                print(f"{format_size(size)}, {title}: {times}", file=sys.stderr)
    return speeds


def run_rank(flags: argparse.Namespace) -> None:
    """Time all forms, and print the table on rank 0."""
    # Ranks leave a barrier of Gloo's further apart than a small call is long.
    setting = torch_job.init_process_group(flags, "lpcoll", 2 // flags.hosts)
    if dist.get_world_size() != 2:
        sys.exit(f"this needs 2 ranks, not {dist.get_world_size()}")
    groups = [dist.new_group(backend=backend) for backend in ("gloo", "lpcoll")]
    columns = [speeds_at(size, groups, flags) for size in flags.sizes]
    if dist.get_rank() == 0:
        lines = [[title, *(marked(each[title]) for each in columns)] for title in columns[0]]
        table = scenario.markdown(["Speed vs Gloo", *map(format_size, flags.sizes)], lines)
        print(
            table, f"{setting}. {scenario.measured_on([f'torch {torch.__version__}'])}", sep="\n\n"
        )
    dist.destroy_process_group()


def main() -> None:
    """Read the flags, and run."""
    parser = Parser("python bench/backend_forms.py", __doc__)
    add = parser.add_argument
    add("--hosts", type=int, choices=(1, 2), default=1, help="shared memory, or TCP (%(default)s)")
    add("--sizes", type=list_of(parse_size), default="64,4K,64K,1M,4M,32M,256M")
    add("--only", default="", metavar="TEXT", help="only the rows whose title has this")
    add("--turns", type=whole_number(FEWEST_TURNS), default=9, help="at most (%(default)s)")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(rate="none")
    try:
        flags = parser.parse_args()
        if any(size % 16 or not size for size in flags.sizes):
            raise UsageError("each size must be a multiple of 16: four equal parts of float32")
    except UsageError as error:
        parser.exit(2, f"{error}\n")
    torch_job.run(flags, run_rank, 2 // flags.hosts)


if __name__ == "__main__":
    main()
