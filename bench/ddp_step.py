"""A communication-bound DDP training step on emulated hosts, against Gloo and its bf16 hook.

Needs root, Open MPI and PyTorch. The contenders take turns, so that all meet the same noise.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import scenario

WIDTH, LAYERS = 1024, 8  # 32 MiB of float32 gradients
WARMUP_STEPS = 2  # DDP rebuilds its buckets in the second
STOCK, BF16_HOOK, NO_COMMUNICATION = "DDP on Gloo", "DDP on Gloo, bf16 hook", "No communication"


def make_step(contender: str, batch_size: int) -> Callable[[], None]:
    """Return one step of a model of its own: forward, backward and SGD."""
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks

    import lpcoll.torch

    torch.manual_seed(0)
    layers = [m for _ in range(LAYERS) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    if contender == BF16_HOOK:  # under its own name, DDP refuses it on the CPU
        model.register_comm_hook(
            None, lambda _, bucket: default_hooks.bf16_compress_hook(_, bucket)
        )
    elif contender == NO_COMMUNICATION:
        model.register_comm_hook(None, debugging_hooks.noop_hook)
    elif contender != STOCK:
        lpcoll.torch.compress(model, contender.removeprefix("lpcoll "))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(torch.distributed.get_rank())

    def step() -> None:
        batch = torch.randn(batch_size, WIDTH, generator=data)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()

    return step


def run_rank(flags: argparse.Namespace) -> None:
    """Time all contenders, and print the table on rank 0."""
    import torch
    import torch.distributed as dist

    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=flags.hosts)
    ours = [f"lpcoll {codec}" for codec in flags.codecs.split(",")]
    names = [STOCK, BF16_HOOK, *ours, NO_COMMUNICATION]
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
        medians = [statistics.median(row[WARMUP_STEPS:]) for row in seconds.tolist()]
        rows = [
            [name, f"{median * 1e3:.0f}", *(f"{peer / median:.2f}" for peer in medians[:2])]
            for name, median in zip(names, medians, strict=True)
        ]
        titles = ["Contender", "Step (ms)", "Speed vs Gloo", "Speed vs the bf16 hook"]
        machine = scenario.machine({"peers": {"gloo": f"torch {torch.__version__}"}})
        print(scenario.markdown(titles, rows), machine, sep="\n\n")
    dist.destroy_process_group()


def main() -> None:
    """Start this script again on each host."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--rate", default="1gbit", help="as tc spells it (%(default)s)")
    parser.add_argument("--codecs", default="exact,int8,adaptive:bits=8,adaptive:bits=4")
    parser.add_argument("--batch", type=int, default=16, help="samples per rank (%(default)s)")
    parser.add_argument("--steps", type=int, default=15, help="timed steps (%(default)s)")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_rank:
        run_rank(flags)
    else:
        again = [sys.executable, __file__, "--as-rank", *sys.argv[1:]]
        sys.exit(subprocess.call([*scenario.netlab(flags.hosts, flags.rate), *again]))


if __name__ == "__main__":
    main()
