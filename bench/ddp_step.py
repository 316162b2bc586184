"""A communication-bound DDP training step with and without lpcoll's hook, on both of its paths.

It needs PyTorch. Started alone, it runs on emulated hosts, which need root and Open MPI; under
torchrun, on that job's ranks. The cases take turns, so that noise hits all alike.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import scenario
import torch_job

from lpcoll.bench import _output
from lpcoll.bench._cases import PROCESS_GROUP
from lpcoll.bench._flags import (
    Parser,
    UsageError,
    launched_rank,
    list_of,
    parse_codec,
    whole_number,
    word,
)
from lpcoll.bench._timing import quartiles

WIDTH, LAYERS = 1024, 8  # 32 MiB of float32 gradients
WARMUP_STEPS = 2  # DDP rebuilds its buckets in the second
BACKENDS = {"gloo": "Gloo", "nccl": "NCCL"}


class Case(NamedTuple):
    """With a `transport` it is lpcoll's. A `codec` of None sends nothing."""

    name: str
    codec: str | None
    transport: str | None = None


@dataclass(frozen=True)
class Row:
    """A case's median step, between its quartiles. The fields are the keys of the JSON file."""

    name: str
    codec: str | None
    transport: str | None
    seconds_q1: float
    seconds: float
    seconds_q3: float


def cases_of(flags: argparse.Namespace) -> list[Case]:
    """Return the two baselines first."""
    backend = BACKENDS[flags.backend]
    cases = [Case(f"{backend}, float32", "exact"), Case(f"{backend}, bf16 hook", "bf16")]
    for codec in flags.codecs:
        cases.append(Case(f"lpcoll {codec}", codec, flags.transport))
        cases.append(Case(f"lpcoll {codec}, {PROCESS_GROUP}", codec, PROCESS_GROUP))
    return [*cases, Case("No communication", None)]


def make_step(case: Case, batch_size: int, device: Any) -> Callable[[], None]:
    """Return one step of a model of its own: forward, backward and SGD, until they are done."""
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks

    import lpcoll.torch

    torch.manual_seed(0)
    layers = [m for _ in range(LAYERS) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    if case.codec is None:
        model.register_comm_hook(None, debugging_hooks.noop_hook)
    elif case.transport:
        lpcoll.torch.compress(model, case.codec, transport=case.transport)
    elif case.codec == "bf16":  # under its own name, DDP refuses the hook on the CPU
        model.register_comm_hook(
            None, lambda _, bucket: default_hooks.bf16_compress_hook(_, bucket)
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.Generator(device).manual_seed(torch.distributed.get_rank())

    def step() -> None:
        batch = torch.randn(batch_size, WIDTH, generator=data, device=device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        torch.get_device_module(device).synchronize()

    return step


def table(rows: Sequence[Row], own_transport: str) -> str:
    """Return each case's step, its speed against both baselines, and the two paths' ratio."""
    own = {row.codec: row.seconds for row in rows if row.transport == own_transport}
    decimals = 0 if min(row.seconds for row in rows) >= 0.01 else 2
    lines = [
        [
            row.name,
            f"{row.seconds * 1e3:.{decimals}f}",
            f"{row.seconds_q1 * 1e3:.{decimals}f} to {row.seconds_q3 * 1e3:.{decimals}f}",
            *(f"{baseline.seconds / row.seconds:.2f}" for baseline in rows[:2]),
            f"{row.seconds / own[row.codec]:.2f}" if row.transport == PROCESS_GROUP else "",
        ]
        for row in rows
    ]
    titles = ["Gradients", "Step (ms)", "Quartiles (ms)", "Speed vs float32", "Speed vs bf16"]
    return scenario.markdown([*titles, f"Time vs `{own_transport}`"], lines)


def run_rank(flags: argparse.Namespace) -> None:
    """Time all cases, and print the table on rank 0."""
    import torch
    import torch.distributed as dist

    device, versions = torch.device("cpu"), [f"torch {torch.__version__}"]
    if flags.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"--device cuda needs a GPU that torch {torch.__version__} can use")
        turn = int(os.environ.get("LOCAL_RANK", launched_rank()))
        device = torch.device("cuda", turn % torch.cuda.device_count())
        torch.cuda.set_device(device)
        versions.insert(0, torch.cuda.get_device_name(device))
    setting = torch_job.init_process_group(flags, flags.backend)
    cases = cases_of(flags)
    steps = [make_step(case, flags.batch, device) for case in cases]
    seconds = torch_job.take_turns(steps, WARMUP_STEPS, flags.steps, device)

    if dist.get_rank() == 0:
        rows = [Row(*case, *quartiles(times)) for case, times in zip(cases, seconds, strict=True)]
        summary = f"{setting}; the median of {flags.steps} steps. {scenario.measured_on(versions)}"
        print(table(rows, flags.transport), summary, sep="\n\n")
        if flags.json:
            _output.save_json(flags.json, {"setting": summary}, rows)
    dist.destroy_process_group()


def main() -> None:
    """Read the flags, and run."""
    parser = Parser("python bench/ddp_step.py", __doc__)
    add = parser.add_argument
    add("--hosts", type=whole_number(1), default=2)
    add("--rate", type=word, default="1gbit", help="as tc spells it (%(default)s)")
    add("--codecs", type=list_of(parse_codec), default="exact,int8,adaptive:bits=8,adaptive:bits=4")
    add("--transport", type=word, choices=("tcp", "shm", "ipoib", "verbs"), default="tcp")
    add("--device", type=word, choices=("cpu", "cuda"), default="cpu")
    add("--backend", type=word, choices=BACKENDS, default="gloo")
    add("--batch", type=whole_number(1), default=16, help="samples per rank (%(default)s)")
    add("--steps", type=whole_number(1), default=15, help="timed steps (%(default)s)")
    add("--json", metavar="FILE", help="save the rows as JSON")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    try:
        flags = parser.parse_args()
        if (flags.backend, flags.device) == ("nccl", "cpu"):
            raise UsageError("--backend nccl is for --device cuda")
        if launched_rank() == 0:
            _output.check_destinations(flags.json, None, [])
    except UsageError as error:
        parser.exit(2, f"{error}\n")
    torch_job.run(flags, run_rank)


if __name__ == "__main__":
    main()
