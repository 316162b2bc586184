"""What `LPCOLL_TRACE` adds to a DDP training step.

It needs PyTorch. Started alone, it runs on emulated hosts, which need root and Open MPI; under
torchrun, on that job's ranks. Models with and without a trace take turns, so that noise hits all
alike. A second model without one shows how large that noise is.
"""

import argparse
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import ddp_step
import scenario
import torch_job

from lpcoll.bench._flags import Parser, UsageError, list_of, parse_codec, whole_number, word

VARIABLE = "LPCOLL_TRACE"


def make_step(codec: str, batch_size: int, directory: Path | None) -> Callable[[], None]:
    """The variable is read when the model's communicator is made."""
    import torch

    if directory:
        os.environ[VARIABLE] = str(directory)
    try:
        case = ddp_step.Case(codec, codec, "auto")
        return ddp_step.make_step(case, batch_size, torch.device("cpu"))
    finally:
        os.environ.pop(VARIABLE, None)


def measure(codec: str, flags: argparse.Namespace, directory: Path) -> list[str]:
    """Return a codec's row."""
    steps = [make_step(codec, flags.batch, each) for each in (None, directory, None)]
    seconds: list[list[float]] = [[] for _ in steps]
    torch_job.take_turns(steps, ddp_step.WARMUP_STEPS, 0)
    shuffler = random.Random(0)  # a model's time depends a little on which came before it
    for _ in range(flags.steps):
        order = shuffler.sample(range(len(steps)), len(steps))
        times = torch_job.take_turns([steps[index] for index in order], 0, 1)
        for index, (time,) in zip(order, times, strict=True):
            seconds[index].append(time)
    plain, traced, control = seconds

    def excess(times: list[float]) -> str:
        return f"{statistics.median(a / b for a, b in zip(times, plain, strict=True)) - 1:+.1%}"

    medians = (f"{statistics.median(times) * 1e3:.1f}" for times in (plain, traced))
    return [f"`{codec}`", *medians, excess(traced), excess(control)]


def run_rank(flags: argparse.Namespace) -> None:
    """Time all cases, and print the table on rank 0."""
    import torch
    import torch.distributed as dist

    os.environ.pop(VARIABLE, None)
    setting = torch_job.init_process_group(flags, "gloo")
    rows = []
    for codec in flags.codecs:
        with tempfile.TemporaryDirectory() as directory:
            rows.append(measure(codec, flags, Path(directory)))
            if not any(Path(directory).iterdir()):
                raise SystemExit(f"{VARIABLE} left no file, so there is no cost to report")
    if dist.get_rank() == 0:
        titles = ["Codec", "Step (ms)", "Traced (ms)", "Cost", "Noise"]
        print(
            scenario.markdown(titles, rows),
            f"{setting}; medians of {flags.steps} turns. Cost compares the traced step with the "
            "plain one of the same turn, and noise a second plain one. "
            f"{scenario.measured_on([f'torch {torch.__version__}'])}",
            sep="\n\n",
        )
    dist.destroy_process_group()


def main() -> None:
    """Read the flags, and run."""
    parser = Parser("python bench/trace_cost.py", __doc__)
    add = parser.add_argument
    add("--hosts", type=whole_number(1), default=2)
    add("--rate", type=word, default="10gbit", help="as tc spells it (%(default)s)")
    add("--codecs", type=list_of(parse_codec), default="exact,adaptive:bits=8")
    add("--batch", type=whole_number(1), default=16, help="samples per rank (%(default)s)")
    add("--steps", type=whole_number(1), default=150, help="timed steps (%(default)s)")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    try:
        flags = parser.parse_args()
    except UsageError as error:
        parser.exit(2, f"{error}\n")
    torch_job.run(flags, run_rank)


if __name__ == "__main__":
    main()
