"""A communication-bound FSDP2 training step on the CPU, with and without lpcoll.

Every case has the same model, data and mixed precision: float32 shards, and bfloat16 for computing,
gathering and reducing. The script fails if their last losses differ by over 1%.

It needs PyTorch. Started alone, it runs on emulated hosts, which need root and Open MPI; under
torchrun, on that job's ranks. The cases take turns, so that noise hits all alike.
"""

import argparse
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import scenario
import torch
import torch.distributed as dist
import torch_job
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lpcoll.torch
from lpcoll.bench import _output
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

WIDTH, LAYERS = 1024, 8  # 16 MiB of bfloat16 weights
WARMUP_STEPS = 2  # lpcoll prefetches from the second on
LOSS_TOLERANCE = 0.01  # of the baseline's


class Case(NamedTuple):
    """A `codec` is for `compress`. `prefetches` turns on all the overlap that FSDP2 itself has."""

    name: str
    backend: str = "gloo"
    codec: str | None = None
    prefetches: bool = False


@dataclass(frozen=True)
class Row:
    """A case's medians, and its last loss. The fields are the keys of the JSON file."""

    name: str
    seconds_q1: float
    seconds: float
    seconds_q3: float
    computing_seconds: float
    communication_seconds: float
    loss: float


class Block(torch.nn.Linear):  # type: ignore[misc]
    """One of FSDP2's units."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x).tanh()


class NoCommunication:
    """Stands in for both of FSDP2's collectives, and copies this rank's values."""

    def allocate(self, size: Sequence[int], **options: Any) -> Tensor:
        return torch.empty(*size, **options)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        count = min(output_tensor.numel(), input_tensor.numel())
        for row in output_tensor.view(-1, count):
            row.copy_(input_tensor[:count])


class Trainer:
    """A model of its own, which learns to halve its input."""

    def __init__(self, group: dist.ProcessGroup, batch_size: int) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(Block(WIDTH, WIDTH) for _ in range(LAYERS)))
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in (*self.model, self.model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        self.losses: list[float] = []
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        data = torch.Generator().manual_seed(dist.get_rank())
        self._batch = torch.randn(batch_size, WIDTH, generator=data)

    def step(self) -> None:
        """Forward, backward and SGD."""
        self._optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(self.model(self._batch).float(), self._batch / 2)
        loss.backward()
        self._optimizer.step()
        self.losses.append(loss.item())


def cases_of(flags: argparse.Namespace) -> list[Case]:
    """Return the baseline first."""
    return [
        Case("Gloo"),
        Case("Gloo, prefetching", prefetches=True),
        Case("lpcoll backend, prefetching", "lpcoll", prefetches=True),
        *(Case(f"`compress`, {codec}", codec=codec) for codec in flags.codecs),
    ]


def new_group(backend: str, flags: argparse.Namespace, codec: str | None = None) -> Any:
    """Return a group of all ranks. With a codec, it is lpcoll's."""
    if backend == "gloo" and codec is None:
        return dist.group.WORLD
    lossy = {"codec": codec or "exact", "lossy": ["all_gather", "reduce_scatter"]}
    return dist.new_group(backend="lpcoll", pg_options={"transport": flags.transport, **lossy})


def trainer_for(case: Case, flags: argparse.Namespace) -> Trainer:
    """Set a model up as the case says."""
    trainer = Trainer(new_group(case.backend, flags), flags.batch)
    model = trainer.model
    if case.prefetches:
        model._set_unshard_async_op(True)
        for block, following in itertools.pairwise(model):
            block.set_modules_to_forward_prefetch([following])
    if case.codec:
        lpcoll.torch.compress(model, case.codec, weight_codec=case.codec, transport=flags.transport)
    return trainer


def trainer_without_communication(flags: argparse.Namespace) -> Trainer:
    """Return one that does all but the collectives. Its loss means nothing."""
    trainer = Trainer(dist.group.WORLD, flags.batch)
    for block in trainer.model:
        block.set_custom_all_gather(NoCommunication())
        block.set_custom_reduce_scatter(NoCommunication())
    return trainer


def communicate(group: dist.ProcessGroup, whole: Tensor, shard: Tensor) -> None:
    """Make a step's collectives, one after the other, with nothing to compute."""
    options = dist.ReduceScatterOptions()
    options.reduceOp = dist.ReduceOp.AVG
    for _ in range(LAYERS):
        group._reduce_scatter_base(shard, whole, options).wait()
        for _ in ("forward", "backward"):
            group._allgather_base(whole, shard).wait()


def table(rows: Sequence[Row]) -> str:
    """Return each case's step beside its two parts, and its speed against the baseline."""
    lines = [
        [
            row.name,
            f"{row.seconds * 1e3:.0f}",
            f"{row.seconds_q1 * 1e3:.0f} to {row.seconds_q3 * 1e3:.0f}",
            f"{row.computing_seconds * 1e3:.0f}",
            f"{row.communication_seconds * 1e3:.0f}",
            f"{row.loss:.4f}",
            f"{rows[0].seconds / row.seconds:.2f}",
        ]
        for row in rows
    ]
    times = ["Step", "Quartiles", "Computing alone", "Communication alone"]
    titles = ["FSDP2 in bf16", *(f"{title} (ms)" for title in times), "Last loss", "Speed vs Gloo"]
    return scenario.markdown(titles, lines)


def run_rank(flags: argparse.Namespace) -> None:
    """Time all cases, and print the table on rank 0."""
    setting = torch_job.init_process_group(flags, "gloo")
    cases = cases_of(flags)
    trainers = [trainer_for(case, flags) for case in cases]
    width = -(-WIDTH // dist.get_world_size()) * (WIDTH + 1)
    whole = torch.randn(dist.get_world_size() * width).bfloat16()
    groups = [new_group(case.backend, flags, case.codec) for case in cases]
    timed: list[Callable[[], None]] = [
        trainer_without_communication(flags).step,
        *(trainer.step for trainer in trainers),
        *(functools.partial(communicate, g, whole, whole.new_empty(width)) for g in groups),
    ]
    computing, *seconds = torch_job.take_turns(timed, WARMUP_STEPS, flags.steps)
    steps = [quartiles(each) for each in seconds[: len(cases)]]
    rows = [
        Row(
            case.name,
            q1,
            median,
            q3,
            statistics.median(computing),
            statistics.median(alone),
            trainer.losses[-1],
        )
        for case, trainer, (q1, median, q3), alone in zip(
            cases, trainers, steps, seconds[len(cases) :], strict=True
        )
    ]
    if dist.get_rank() == 0:
        first_loss = trainers[0].losses[0]
        summary = (
            f"{setting}; the median of {flags.steps} steps. The first loss was {first_loss:.4f}. "
            f"{scenario.measured_on([f'torch {torch.__version__}'])}"
        )
        print(table(rows), summary, sep="\n\n")
        if flags.json:
            _output.save_json(flags.json, {"setting": summary}, rows)
    dist.destroy_process_group()
    for row in rows:
        if not abs(row.loss - rows[0].loss) <= LOSS_TOLERANCE * rows[0].loss:
            sys.exit(f"{row.name} ends with a loss of {row.loss:g}, and Gloo with {rows[0].loss:g}")


def main() -> None:
    """Read the flags, and run."""
    parser = Parser("python bench/fsdp_step.py", __doc__)
    add = parser.add_argument
    add("--hosts", type=whole_number(2), default=2)
    add("--rate", type=word, default="1gbit", help="as tc spells it (%(default)s)")
    add(
        "--codecs",
        type=list_of(parse_codec),
        default="exact,int8,adaptive:bits=8",
        help="each for both gradients and weights (%(default)s)",
    )
    add("--transport", type=word, choices=("tcp", "shm", "ipoib", "verbs"), default="tcp")
    add("--batch", type=whole_number(1), default=256, help="samples per rank (%(default)s)")
    add("--steps", type=whole_number(1), default=15, help="timed steps (%(default)s)")
    add("--json", metavar="FILE", help="save the rows as JSON")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    try:
        flags = parser.parse_args()
        if launched_rank() == 0:
            _output.check_destinations(flags.json, None, [])
    except UsageError as error:
        parser.exit(2, f"{error}\n")
    torch_job.run(flags, run_rank)


if __name__ == "__main__":
    main()
