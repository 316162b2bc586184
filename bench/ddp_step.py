"""A communication-bound DDP training step on emulated hosts, against Gloo and its bf16 hook.

Needs root, Open MPI and PyTorch. The cases take turns, so that noise hits all alike.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable

import scenario

from lpcoll.bench._flags import Parser, UsageError, list_of, parse_codec, whole_number, word
from lpcoll.bench._timing import quartiles

WIDTH, LAYERS = 1024, 8  # 32 MiB of float32 gradients
WARMUP_STEPS = 2  # DDP rebuilds its buckets in the second
STOCK, BF16_HOOK, NO_COMMUNICATION = "Gloo, float32", "Gloo, bf16 hook", "No communication"


def make_step(case: str, batch_size: int) -> Callable[[], None]:
    """Return one step of a model of its own: forward, backward and SGD."""
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks

    import lpcoll.torch

    torch.manual_seed(0)
    layers = [m for _ in range(LAYERS) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    if case == BF16_HOOK:  # under its own name, DDP refuses it on the CPU
        model.register_comm_hook(
            None, lambda _, bucket: default_hooks.bf16_compress_hook(_, bucket)
        )
    elif case == NO_COMMUNICATION:
        model.register_comm_hook(None, debugging_hooks.noop_hook)
    elif case != STOCK:
        lpcoll.torch.compress(model, case.removeprefix("lpcoll "))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(torch.distributed.get_rank())

    def step() -> None:
        batch = torch.randn(batch_size, WIDTH, generator=data)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()

    return step


def table(seconds: dict[str, list[float]]) -> str:
    """Return each case's median step, its spread, and its speed against both of Gloo's."""
    spreads = {name: quartiles(times) for name, times in seconds.items()}
    rows = [
        [
            name,
            f"{median * 1e3:.0f}",
            f"{q1 * 1e3:.0f} to {q3 * 1e3:.0f}",
            *(f"{spreads[baseline][1] / median:.2f}" for baseline in (STOCK, BF16_HOOK)),
        ]
        for name, (q1, median, q3) in spreads.items()
    ]
    titles = ["Gradients", "Step (ms)", "Quartiles (ms)", "Speed vs float32", "Speed vs bf16"]
    return scenario.markdown(titles, rows)


def run_rank(flags: argparse.Namespace) -> None:
    """Time all cases, and print the table on rank 0."""
    import torch
    import torch.distributed as dist

    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=flags.hosts)
    names = [STOCK, BF16_HOOK, *(f"lpcoll {codec}" for codec in flags.codecs), NO_COMMUNICATION]
    steps = [make_step(name, flags.batch) for name in names]
    seconds = torch.zeros(len(names), WARMUP_STEPS + flags.steps)
    for turn in range(seconds.shape[1]):
        for index, step in enumerate(steps):
            dist.barrier()
            start = time.perf_counter()
            step()
            seconds[index, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)  # a step takes as long as its slowest rank

    if rank == 0:
        timed = dict(zip(names, seconds[:, WARMUP_STEPS:].tolist(), strict=True))
        link = scenario.link_in_words(flags.rate)
        setting = f"{flags.hosts} emulated hosts at {link}; the median of {flags.steps} steps."
        machine = scenario.measured_on([f"torch {torch.__version__}"])
        print(table(timed), f"{setting} {machine}", sep="\n\n")
    dist.destroy_process_group()


def main() -> None:
    """Start this script again on each host."""
    parser = Parser("python bench/ddp_step.py", __doc__)
    add = parser.add_argument
    add("--hosts", type=whole_number(1), default=2)
    add("--rate", type=word, default="1gbit", help="as tc spells it (%(default)s)")
    add("--codecs", type=list_of(parse_codec), default="exact,int8,adaptive:bits=8,adaptive:bits=4")
    add("--batch", type=whole_number(1), default=16, help="samples per rank (%(default)s)")
    add("--steps", type=whole_number(1), default=15, help="timed steps (%(default)s)")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    try:
        flags = parser.parse_args()
    except UsageError as error:
        parser.exit(2, f"{error}\n")
    if flags.as_rank:
        run_rank(flags)
    else:
        again = [sys.executable, __file__, "--as-rank", *sys.argv[1:]]
        sys.exit(subprocess.call([*scenario.netlab(flags.hosts, flags.rate), *again]))


if __name__ == "__main__":
    main()
